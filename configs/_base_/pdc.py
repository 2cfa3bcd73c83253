# PDC's changes to imTED's model. Apply them with `model = _base_.pop("pdc")`.
pdc = dict(
    roi_head=dict(
        bbox_roi_extractor=dict(modulator_channels=None),
        extra_proposals=dict(
            type="BoxJitter",
            count=50,
            # Published for ViT-B. `mmsmile proposal-stats` measures another model's.
            stds=dict(
                per_split=dict(
                    voc_split1=[0.047011, 0.030668, 0.064949, 0.049197],
                    voc_split2=[0.036111, 0.024807, 0.050466, 0.037804],
                    voc_split3=[0.043781, 0.028429, 0.061020, 0.045307],
                    default=[0.050455, 0.050860, 0.071394, 0.073416],  # COCO's
                )
            ),
        ),
        extra_weight=0.1,
        comb_head=dict(
            type="CombHead",
            embed_channels=256,
            iou_threshold=0.0,
            skip_single_label=True,
            loss=dict(type="ContrastiveLoss", temperature=0.2, loss_weight=0.1),
        ),
    )
)
