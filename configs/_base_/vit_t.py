# imTED's model, scaled down for a CPU and small images: `model = _base_.pop("vit_t")`.
vit_t = dict(
    # As in the pretraining of timm's AugReg weights.
    data_preprocessor=dict(mean=[127.5] * 3, std=[127.5] * 3),
    backbone=dict(width=192, heads=3, drop_path=0.0, checkpointing=False),
    neck=dict(in_channels=192),
    rpn_head=dict(anchor_generator=dict(scales=[4])),
    roi_head=dict(
        bbox_roi_extractor=dict(channels=192, size=5),
        bbox_head=dict(in_channels=192, width=128, depth=2, heads=4, reg_class_agnostic=True),
    ),
    train_cfg=dict(
        rpn_proposal=dict(nms_pre=200, max_per_img=200),
        rcnn=dict(sampler=dict(num=48)),
    ),
    test_cfg=dict(rpn=dict(nms_pre=200, max_per_img=100)),
)
