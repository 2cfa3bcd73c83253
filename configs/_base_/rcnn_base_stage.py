_base_ = ["faster_rcnn.py", "data.py", "runtime.py"]

task = dict(stage="base", data_root="data", backbone="resnet101_caffe", records="box")
image_size = (1333, 800)
# Minimum fractions of the test size and of each image side in training. 1 disables either.
augment = dict(smallest_scale=0.6, smallest_crop=1.0)
schedule = dict(gamma=0.1)

train_dataloader = dict(
    # Divided among the processes.
    total_batch_size=16,
    batch_sampler=dict(type="StreamBatchSampler"),
    dataset=dict(
        pipeline=[
            dict(type="LoadLabelledImage"),
            dict(type="LoadAnnotations"),
            dict(type="CropAroundBox", smallest="$augment.smallest_crop"),
            dict(
                type="RandomScale",
                image_size="$image_size",
                smallest="$augment.smallest_scale",
                backend="pillow",
            ),
            dict(type="RandomFlip", prob=0.5),
            dict(type="PackDetInputs"),
        ]
    ),
)
test_dataloader = dict(
    dataset=dict(
        pipeline=[
            dict(type="LoadLabelledImage"),
            dict(type="ResizeToFit", image_size="$image_size", backend="pillow"),
            dict(type="PackDetInputs"),
        ]
    )
)

train_cfg = dict(type="StreamTrainLoop", max_iters="$schedule.steps", val_interval=None)
param_scheduler = [
    dict(type="LinearLR", start_factor=0.001, by_epoch=False, end="$schedule.warmup"),
    dict(type="MultiStepLR", by_epoch=False, milestones="$schedule.drops", gamma="$schedule.gamma"),
]
optim_wrapper = dict(optimizer=dict(type="SGD", lr=0.02, momentum=0.9, weight_decay=1e-4))
amp = "cuda"
auto_scale_lr = dict(enable=True, base_batch_size=16)
default_hooks = dict(checkpoint=dict(by_epoch=False, interval=1000))
log_processor = dict(by_epoch=False)
