_base_ = "../_base_/agcm.py"

task = dict(benchmark="voc", split=1, shots=10, base_config="tfa/r101_voc_base.py")
image_size = (800, 600)
frozen = ["backbone", "neck"]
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
