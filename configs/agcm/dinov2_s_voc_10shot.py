_base_ = "../fsce/dinov2_s_voc_10shot.py"

model = dict(roi_head=dict(classifier=dict(type="CosineMarginClassifier", margin=0.2, fusion=0.2)))
head_growth = dict(new=["roi_head.bbox_head.fc_cls.scale_factor"])
