_base_ = "../_base_/rcnn_base_stage.py"

task = dict(benchmark="coco")
augment = dict(smallest_scale=0.8)
schedule = dict(steps=110000, drops=[85000, 100000], warmup=1000)
