_base_ = "two_stage.py"

model = dict(
    type="ImTED",
    # The papers' weights, decoder included. "facebook/vit-mae-base" is MAE's visualization model.
    pretrained="https://dl.fbaipublicfiles.com/mae/pretrain/mae_pretrain_vit_base_full.pth",
    backbone=dict(
        type="PyramidViT", width=768, depth=12, heads=12, drop_path=0.2, checkpointing="auto"
    ),
    neck=dict(type="LevelNeck", in_channels=768),
    roi_head=dict(
        bbox_roi_extractor=dict(
            type="EncoderRoIExtractor", channels=768, size=7, modulator_channels="$pyramid_channels"
        ),
        bbox_head=dict(
            type="DecoderBBoxHead",
            in_channels=768,
            width=512,
            depth=8,
            heads=16,
            reg_decoded_bbox=True,
            loss_bbox=dict(type="GIoULoss", loss_weight=10.0),
        ),
    ),
)
