_base_ = "../_base_/rcnn_base_stage.py"

task = dict(benchmark="voc", split=1)
schedule = dict(steps=18000, drops=[12000, 16000], warmup=100)
