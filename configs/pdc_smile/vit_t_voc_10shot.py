_base_ = ["../pdc/vit_t_voc_10shot.py", "../_base_/smile.py"]

model = _base_.pop("smile")
