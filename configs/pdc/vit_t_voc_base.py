_base_ = ["vit_b_voc_base.py", "../_base_/vit_t.py"]

model = dict(
    _base_.pop("vit_t"),
    pretrained="timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k",
    random_decoder=True,
)
pyramid_channels = 48
image_size = (320, 256)

train_dataloader = dict(batch_size=4, num_workers=0)
train_cfg = dict(max_epochs=8)
param_scheduler = [
    dict(type="LinearLR", start_factor=0.001, by_epoch=False, end=200),
    dict(type="MultiStepLR", milestones=[6, 7], gamma=0.2),
]
optim_wrapper = dict(optimizer=dict(lr=3e-4), paramwise_cfg=dict(decay=0.7))
auto_scale_lr = dict(base_batch_size=4)
