_base_ = "../_base_/vit_finetune_stage.py"

task = dict(benchmark="coco", shots=30, base_config="imted/vit_b_coco_base.py")
image_size = (1333, 764)
