_base_ = ["vit_b_voc_10shot.py", "../_base_/vit_t.py"]

task = dict(base_config="pdc/vit_t_voc_base.py")
model = _base_.pop("vit_t")
pyramid_channels = 48
image_size = (320, 256)

train_dataloader = dict(batch_size=4, num_workers=0)
train_cfg = dict(max_epochs=12)
param_scheduler = [
    dict(type="LinearLR", start_factor=0.001, by_epoch=False, end=dict(steps=50, max_fraction=0.5)),
    dict(type="MultiStepLR", milestones=[9, 11], gamma=0.2),
]
optim_wrapper = dict(optimizer=dict(lr=3e-4))
auto_scale_lr = dict(base_batch_size=4)
