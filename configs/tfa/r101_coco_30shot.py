_base_ = "../_base_/tfa.py"

task = dict(
    benchmark="coco",
    shots=30,
    base_config="tfa/r101_coco_base.py",
    novel_config="tfa/r101_coco_novel.py",
)
image_size = (1333, 764)
schedule = dict(
    steps=dict(per_shots=dict(k1=16000, k10=160000, k30=240000)),
    drops=dict(per_shots=dict(k1=[14400], k10=[144000], k30=[216000])),
)
