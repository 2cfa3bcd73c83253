_base_ = ["../agcm/r101_voc_10shot.py", "../_base_/smile.py"]

model = _base_.pop("smile")
