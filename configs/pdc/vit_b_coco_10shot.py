_base_ = "vit_b_coco_30shot.py"

task = dict(shots=10)
