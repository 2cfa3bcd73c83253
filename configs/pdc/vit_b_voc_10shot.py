_base_ = ["../imted/vit_b_voc_10shot.py", "../_base_/pdc.py"]

task = dict(base_config="pdc/vit_b_voc_base.py")
model = _base_.pop("pdc")
