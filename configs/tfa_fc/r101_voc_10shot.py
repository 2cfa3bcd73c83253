_base_ = "../tfa/r101_voc_10shot.py"

model = dict(roi_head=dict(classifier=None))
schedule = dict(drops="$split2_drops", warmup=0)
