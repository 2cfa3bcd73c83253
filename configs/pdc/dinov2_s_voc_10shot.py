_base_ = ["../imted/dinov2_s_voc_10shot.py", "../_base_/pdc.py"]

model = _base_.pop("pdc")
# This detector has no modulator to remove.
del model["roi_head"]["bbox_roi_extractor"]
