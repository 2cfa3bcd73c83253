_base_ = ["../_base_/fsce.py", "../_base_/fsce_voc_table.py"]

task = dict(benchmark="voc", split=1, shots=10, base_config="tfa/r101_voc_base.py")
image_size = (800, 600)
model = dict(
    roi_head=dict(
        comb_head=dict(
            type="CombHead",
            contrast_all=True,
            iou_threshold="$fsce_voc.contrast_iou",
            halve_at="$fsce_voc.halve_at",
            loss=dict(
                type="ContrastiveLoss", temperature=0.2, loss_weight="$fsce_voc.contrast_weight"
            ),
        )
    ),
    train_cfg=dict(
        rcnn=dict(
            assigner=dict(
                pos_iou_thr="$fsce_voc.foreground_iou", neg_iou_thr="$fsce_voc.foreground_iou"
            )
        )
    ),
)
