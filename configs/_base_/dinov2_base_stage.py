_base_ = ["dinov2.py", "data.py", "runtime.py"]

task = dict(stage="base", data_root="data", backbone="dinov2_s")
image_size = (518, 518)
# The encoder runs once for each view of each image.
augment = dict(views=2, flip=True)
feature_cache = dict(memory_gb=1, disk_gb=20, folder=None, gpu_share=0.4)
schedule = dict(steps=4000, warmup=50)
amp = "native"

train_dataloader = dict(
    total_batch_size=4,
    # Workers would each decode the same views, and compete with training for cores.
    num_workers=0,
    batch_sampler=dict(type="StreamBatchSampler", by_orientation=False),
    dataset=dict(
        pipeline=[
            dict(
                type="RandomView",
                image_size="$image_size",
                views="$augment.views",
                flip="$augment.flip",
            ),
            dict(type="PackDetInputs"),
        ]
    ),
)
test_dataloader = dict(
    num_workers=0,
    dataset=dict(
        pipeline=[
            dict(type="LoadLabelledImage"),
            dict(type="PlainView", image_size="$image_size"),
            dict(type="PackDetInputs"),
        ]
    ),
)

train_cfg = dict(type="StreamTrainLoop", max_iters="$schedule.steps", val_interval=None)
param_scheduler = [
    dict(type="LinearLR", start_factor=0.02, by_epoch=False, end="$schedule.warmup"),
    dict(type="CosineAnnealingLR", by_epoch=False, T_max="$schedule.steps"),
]
optim_wrapper = dict(
    optimizer=dict(type="AdamW", lr=1.5e-3, betas=(0.9, 0.99), weight_decay=0.05, fused=True),
    clip_grad=dict(max_norm=5.0, foreach=True),
    constructor="RateFactorsConstructor",
    paramwise_cfg=dict(fc_cls=3),
)
default_hooks = dict(checkpoint=dict(by_epoch=False, interval=1000))
log_processor = dict(by_epoch=False)
