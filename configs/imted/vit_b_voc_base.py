_base_ = "../_base_/vit_base_stage.py"

task = dict(benchmark="voc", split=1)
