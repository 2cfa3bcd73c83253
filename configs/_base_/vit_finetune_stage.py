_base_ = "vit_base_stage.py"

task = dict(stage="finetune", seed=0)
model = dict(pretrained=None, train_cfg=dict(rpn_proposal=dict(max_per_img=2048)))
frozen = ["backbone"]
# imTED reinitializes the regressor. A single-scale model can load a base model with a modulator.
head_growth = dict(keep_regressor=False, discard=["roi_head.bbox_roi_extractor.modulator."])

train_cfg = dict(max_epochs=108)
param_scheduler = [
    # 500 steps, or half of the steps before the first milestone if that is fewer.
    dict(
        type="LinearLR", start_factor=0.001, by_epoch=False, end=dict(steps=500, max_fraction=0.5)
    ),
    dict(type="MultiStepLR", milestones=[81, 99], gamma=0.1),
]
optim_wrapper = dict(paramwise_cfg=dict(module="roi_head.bbox_head", decay=0.8))
auto_scale_lr = dict(base_batch_size=8)
default_hooks = dict(checkpoint=dict(interval=12))
