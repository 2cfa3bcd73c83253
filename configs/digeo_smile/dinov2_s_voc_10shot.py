_base_ = ["../digeo/dinov2_s_voc_10shot.py", "../_base_/smile.py"]

model = _base_.pop("smile")
