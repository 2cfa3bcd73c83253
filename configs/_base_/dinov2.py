# Small heads on a frozen DINOv2, which train on a CPU. See docs/advanced_guides/recipe.md.
stride = 14
channels = 128
token_width = dict(per_backbone=dict(dinov2_s=384, dinov2_b=768, dinov2_l=1024))

model = dict(
    type="FrozenEncoderRCNN",
    pretrained="dinov2",
    backbone=dict(type="FrozenDINOv2", architecture="$task.backbone"),
    windows=dict(type="FeatureWindows", stride="$stride", side=28, pastes=0),
    neck=dict(type="DilatedNeck", out_channels="$channels"),
    rpn_head=dict(type="CentreRPN", channels="$channels", stride="$stride"),
    jitter=dict(type="BoxJitter", stds=[0.11, 0.11, 0.21, 0.21], count=48),
    jittered=48,
    roi_head=dict(
        type="FewShotRoIHead",
        bbox_roi_extractor=dict(type="AreaRoIExtractor", stride="$stride", size=5),
        bbox_head=dict(
            type="ProbedBBoxHead",
            grid_channels="$channels",
            grid_size=5,
            probe_channels="$token_width",
            width=256,
            num_classes="$task.num_classes",
            bbox_coder=dict(type="DeltaXYWHBBoxCoder", target_stds=[0.1, 0.1, 0.2, 0.2]),
            reg_decoded_bbox=True,
            loss_cls=dict(type="CrossEntropyLoss"),
            loss_bbox=dict(type="GIoULoss", loss_weight=6.0),
        ),
        classifier=dict(type="CosineClassifier", scale=20),
        memory=dict(type="RoIMemory", num_classes="$task.num_classes"),
    ),
    train_cfg=dict(
        rpn=None,
        rcnn=dict(
            assigner=dict(
                type="MaxIoUAssigner", pos_iou_thr=0.5, neg_iou_thr=0.5, match_low_quality=False
            ),
            sampler=dict(
                type="RandomSampler", num=96, pos_fraction=0.33, add_gt_as_proposals=False
            ),
            pos_weight=-1,
        ),
    ),
    test_cfg=dict(
        rpn=dict(nms_pre=1000, iou_threshold=0.7, max_per_img=200),
        rcnn=dict(score_thr=0.005, iou_threshold=0.5, max_per_img=100),
    ),
)
