_base_ = ["r101_voc_base.py", "../_base_/digeo_distill.py"]

globals().update(_base_.pop("distill"))
task = dict(shots=10, base_config="digeo/r101_voc_base.py")
image_size = (800, 600)
