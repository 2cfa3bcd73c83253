_base_ = "../_base_/vit_finetune_stage.py"

task = dict(benchmark="voc", split=1, shots=10, base_config="imted/vit_b_voc_base.py")
image_size = (800, 600)
