_base_ = "../../tfa/r101_voc_10shot.py"

image_size = (1333, 800)
augment = dict(smallest_scale=0.6)
