_base_ = ["agcm_voc.py", "../smile.py"]

model = _base_.pop("smile")
