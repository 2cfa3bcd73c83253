_base_ = "../imted/dinov2_s_voc_10shot.py"

model = dict(
    roi_head=dict(
        comb_head=dict(
            type="CombHead",
            contrast_all=True,
            iou_threshold=0.7,
            loss=dict(type="ContrastiveLoss", temperature=0.2, loss_weight=0.5),
        )
    )
)
