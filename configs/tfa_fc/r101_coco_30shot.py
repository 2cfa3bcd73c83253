_base_ = "../tfa/r101_coco_30shot.py"

model = dict(roi_head=dict(classifier=None))
