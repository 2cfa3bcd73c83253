_base_ = ["../pdc/vit_b_coco_30shot.py", "../_base_/smile.py"]

model = _base_.pop("smile")
