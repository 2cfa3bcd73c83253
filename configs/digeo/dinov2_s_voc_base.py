# DiGeo's first stage learns from all base boxes and the novel shots, so it depends on the shots.
_base_ = "../tfa/dinov2_s_voc_base.py"

task = dict(stage="joint", shots=10, seed=0)
train_dataloader = dict(batch_sampler=dict(repeat_threshold=0.05))
model = dict(roi_head=dict(classifier=dict(_delete_=True, type="ETFClassifier")))
