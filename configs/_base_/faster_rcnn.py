_base_ = "two_stage.py"

model = dict(
    type="FewShotRCNN",
    pretrained="imagenet",
    backbone=dict(type="NamedResNet", architecture="$task.backbone"),
    neck=dict(type="FPN", num_outs=5),
    roi_head=dict(
        bbox_roi_extractor=dict(
            type="Float32RoIExtractor",
            roi_layer=dict(type="RoIAlign", output_size=7, sampling_ratio=0),
            out_channels="$pyramid_channels",
            featmap_strides=[4, 8, 16, 32],
        ),
        bbox_head=dict(
            type="Shared2FCBBoxHead",
            in_channels="$pyramid_channels",
            fc_out_channels=1024,
            loss_bbox=dict(type="L1Loss"),
        ),
    ),
    # As in detectron2, a box's best anchor is positive at any IoU.
    train_cfg=dict(rpn=dict(assigner=dict(min_pos_iou=0.0))),
)
