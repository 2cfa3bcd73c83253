# The config of `mmsmile fit`, which sets the task, image_size, augment.views and schedule.steps.
_base_ = ["../_base_/dinov2_base_stage.py", "../_base_/smile.py"]

task = dict(stage="joint")
model = dict(
    # These heads have seen the boxes of all VOC classes, so no benchmark config may load them.
    pretrained_heads="packaged",
    partial_annotations=False,
    windows=dict(pastes=10),
    jitter=dict(stds=[0.07, 0.07, 0.14, 0.14]),
    jittered=24,
    neck=dict(dropout=0.5),
    roi_head=dict(_base_.pop("smile")["roi_head"], bbox_head=dict(type="PrototypeBBoxHead")),
    train_cfg=dict(rcnn=dict(sampler=dict(num=80, pos_fraction=0.5))),
    test_cfg=dict(rpn=dict(max_per_img=100), rcnn=dict(score_thr=0.02, containment_penalty=0.5)),
)
# Pretrained heads, which the package has for dinov2_s, need a lower learning rate than random ones.
lr = dict(per_backbone=dict(dinov2_s=7e-4, dinov2_b=1.5e-3, dinov2_l=1.5e-3))
optim_wrapper = dict(optimizer=dict(lr="$lr"), paramwise_cfg=dict(fc_probe=2))
train_dataloader = dict(total_batch_size=3)
# For up to 66 images. `fit` increases it for larger datasets.
schedule = dict(steps=500)
default_hooks = dict(checkpoint=None)
log_level = "WARNING"
