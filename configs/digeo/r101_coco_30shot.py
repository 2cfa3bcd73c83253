_base_ = ["r101_coco_base.py", "../_base_/digeo_distill.py"]

globals().update(_base_.pop("distill"))
task = dict(shots=30, base_config="digeo/r101_coco_base.py")
image_size = (1333, 764)
