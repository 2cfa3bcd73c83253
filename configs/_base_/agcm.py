_base_ = "fsce.py"

model = dict(roi_head=dict(classifier=dict(type="CosineMarginClassifier", margin=0.2, fusion=0.2)))
schedule = dict(steps=6000, drops=[3200, 5200])
head_growth = dict(new=["roi_head.bbox_head.fc_cls.scale_factor"])
