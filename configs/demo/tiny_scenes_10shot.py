_base_ = ["../pdc_smile/vit_b_voc_10shot.py", "../_base_/tiny_scenes.py"]

task = dict(_base_.pop("scenes_task"), base_config="demo/tiny_scenes_base.py")
train_dataloader = _base_.pop("scenes_loader")
model = _base_.pop("tiny")
pyramid_channels = 16
image_size = (128, 128)

train_cfg = dict(max_epochs=32)
param_scheduler = [
    dict(type="LinearLR", start_factor=0.01, by_epoch=False, end=20),
    dict(type="MultiStepLR", milestones=[24], gamma=0.2),
]
optim_wrapper = dict(optimizer=dict(lr=2e-3))
default_hooks = dict(checkpoint=dict(interval=32), logger=dict(interval=100))
