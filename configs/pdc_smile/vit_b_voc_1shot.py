_base_ = "vit_b_voc_10shot.py"

task = dict(shots=1)
