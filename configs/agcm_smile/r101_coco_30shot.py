_base_ = ["../agcm/r101_coco_30shot.py", "../_base_/smile.py"]

model = _base_.pop("smile")
