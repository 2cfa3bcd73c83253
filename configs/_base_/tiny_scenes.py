# The demo's task and data, and a model small enough to learn them from scratch on a CPU.
scenes_task = dict(
    benchmark=None,
    split=None,
    base_classes=["red ball", "red box", "green box", "green cone", "blue ball", "blue cone"],
    novel_classes=["red cone", "green ball", "blue box"],
    data_root="work_dirs/demo/scenes",
    train_data="train.json",
    test_data="test.json",
    metric="voc07",
)
scenes_loader = dict(
    batch_size=8,
    num_workers=0,
    dataset=dict(
        pipeline=[
            dict(type="LoadLabelledImage"),
            dict(type="LoadAnnotations"),
            dict(type="RandomFlip", prob=0.5),
            dict(type="ResizeToFit", image_size="$image_size"),
            dict(type="PackDetInputs"),
        ]
    ),
)
tiny = dict(
    pretrained=None,
    backbone=dict(width=64, depth=2, heads=2, drop_path=0.0, checkpointing=False),
    neck=dict(in_channels=64),
    rpn_head=dict(anchor_generator=dict(scales=[2.6], ratios=[1.0])),
    roi_head=dict(
        bbox_roi_extractor=dict(channels=64, size=3),
        bbox_head=dict(in_channels=64, width=64, depth=1, heads=2, reg_class_agnostic=True),
    ),
    train_cfg=dict(
        rpn=dict(sampler=dict(num=64)),
        rpn_proposal=dict(nms_pre=32, max_per_img=48),
        rcnn=dict(sampler=dict(num=32, pos_fraction=0.5)),
    ),
    test_cfg=dict(rpn=dict(nms_pre=50, max_per_img=50)),
)
