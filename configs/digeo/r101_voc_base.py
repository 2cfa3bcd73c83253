# DiGeo's first stage learns from all base boxes and the novel shots, so it depends on the shots.
_base_ = "../tfa/r101_voc_base.py"

task = dict(stage="joint", shots=10, seed=0)
train_dataloader = dict(
    batch_sampler=dict(repeat_threshold=dict(per_shots=dict(k2=0.05, default=0.01)))
)
background_count = dict(
    per_split=dict(
        voc_split1=dict(per_shots=dict(k1=10000, k2=5000, k3=5000, default=7000)),
        voc_split2=dict(per_shots=dict(k1=10000, k2=3000, k3=5000, default=1000)),
        voc_split3=dict(per_shots=dict(k1=10000, k2=5000, k3=5000, k5=5000, default=7000)),
        default=None,
    )
)
model = dict(
    roi_head=dict(classifier=dict(type="ETFClassifier", background_count="$background_count"))
)
schedule = dict(steps=20000, warmup=200)
