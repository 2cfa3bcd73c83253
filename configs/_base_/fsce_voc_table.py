# FSCE's released settings for each VOC split and number of shots. Steps are in thousands.


def build_settings(
    steps, drops, gamma, weight=0.0, halve=(), phi=0.5, iou=0.5, warmup=200, crop=0.9
):
    light = ["neck", "rpn_head", "roi_head.bbox_head.shared_fcs.0"]
    return dict(
        steps=1000 * steps,
        drops=[round(1000 * drop) for drop in drops],
        gamma=gamma,
        # The settings without a contrastive loss are the "light" ones, which train less.
        warmup=warmup if weight else 20,
        frozen=["backbone", *([] if weight else light)],
        crop=crop,
        foreground_iou=iou,
        contrast_weight=weight,
        contrast_iou=phi,
        halve_at=[step / steps for step in halve],
    )


def select_by_shots(*settings):
    return dict(per_shots=dict(zip(("k1", "k2", "k3", "k5", "default"), settings, strict=True)))


fsce_voc = dict(
    per_split=dict(
        # Split 1
        default=select_by_shots(
            build_settings(6, [3.5], 0.1, iou=0.4),
            build_settings(7, [5], 0.1, iou=0.4),
            build_settings(8, [4, 6], 0.5, 0.2, [3, 6], phi=0.6, iou=0.4),
            build_settings(9, [5, 7], 0.5, 0.5, [4, 7], phi=0.7),
            build_settings(15, [8, 13], 0.5, 0.5, [6, 10], phi=0.8),
        ),
        voc_split2=select_by_shots(
            build_settings(3, [2], 0.1, iou=0.4),
            build_settings(5, [3], 0.1, iou=0.4),
            build_settings(9, [5, 7], 0.5, 0.3, [4, 7], phi=0.5, iou=0.4),
            build_settings(9, [5, 7], 0.5, 0.5, [4, 7], phi=0.5, warmup=100),
            build_settings(12, [7, 9], 0.5, 0.5, [4, 8], phi=0.5),
        ),
        voc_split3=select_by_shots(
            build_settings(8, [6], 0.1, crop=1.0),
            build_settings(8, [6], 0.1, crop=1.0),
            build_settings(10, [6, 8], 0.5, 0.3, [4, 7], phi=0.6),
            build_settings(12, [8, 10], 0.3, 0.5, [4, 7], phi=0.6),
            build_settings(15, [8, 13], 0.5, 0.5, [6, 10], phi=0.6),
        ),
    )
)
