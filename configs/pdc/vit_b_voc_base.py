_base_ = "../imted/vit_b_voc_base.py"

model = dict(roi_head=dict(bbox_roi_extractor=dict(modulator_channels=None)))
