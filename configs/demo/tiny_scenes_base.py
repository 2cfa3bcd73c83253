_base_ = ["../pdc/vit_b_voc_base.py", "../_base_/tiny_scenes.py"]

task = _base_.pop("scenes_task")
train_dataloader = _base_.pop("scenes_loader")
model = _base_.pop("tiny")
pyramid_channels = 16
image_size = (128, 128)

train_cfg = dict(max_epochs=8)
param_scheduler = [
    dict(type="LinearLR", start_factor=0.01, by_epoch=False, end=50),
    dict(type="MultiStepLR", milestones=[6], gamma=0.2),
]
optim_wrapper = dict(optimizer=dict(lr=1.5e-3), paramwise_cfg=dict(decay=1.0))
default_hooks = dict(logger=dict(interval=100))
