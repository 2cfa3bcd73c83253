_base_ = "../_base_/dinov2_base_stage.py"

task = dict(benchmark="voc", split=1)
