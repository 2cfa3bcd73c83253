# DiGeo's first stage learns from all base boxes and the novel shots, so it depends on the shots.
_base_ = "../tfa/r101_coco_base.py"

task = dict(stage="joint", shots=30, seed=0, records="image")
train_dataloader = dict(batch_sampler=dict(repeat_threshold=0.025))
background_count = dict(
    per_split=dict(coco=dict(per_shots=dict(k30=20000, default=10000)), default=None)
)
model = dict(
    roi_head=dict(classifier=dict(type="ETFClassifier", background_count="$background_count"))
)
