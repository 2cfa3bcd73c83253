_base_ = "r101_coco_30shot.py"

task = dict(shots=10)
