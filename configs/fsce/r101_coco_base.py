_base_ = "../tfa/r101_coco_base.py"

schedule = dict(steps=90000, drops=[70000, 80000])
