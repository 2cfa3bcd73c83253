_base_ = ["imted_vit_b.py", "data.py", "runtime.py"]

task = dict(stage="base", data_root="data")
image_size = (1333, 800)

train_dataloader = dict(
    batch_size=2,
    batch_sampler=dict(type="EpochBatchSampler"),
    dataset=dict(
        pipeline=[
            dict(type="LoadLabelledImage"),
            dict(type="LoadAnnotations"),
            dict(type="RandomFlip", prob=0.5),
            dict(type="RandomScaleAndCrop", image_size="$image_size"),
            dict(type="PackDetInputs"),
        ],
    ),
)

train_cfg = dict(type="EpochBasedTrainLoop", max_epochs=24, val_interval=None)
param_scheduler = [
    dict(type="LinearLR", start_factor=0.001, by_epoch=False, end=500),
    dict(type="MultiStepLR", milestones=[18, 22], gamma=0.1),
]
optim_wrapper = dict(
    constructor="LayerDecayConstructor",
    optimizer=dict(type="AdamW", lr=1e-4, weight_decay=0.05, fused=True),
    paramwise_cfg=dict(module="backbone", decay=0.75),
)
amp = "cuda"
# Off, because the papers keep this learning rate on both 4 and 8 GPUs.
auto_scale_lr = dict(enable=False, base_batch_size=16)
