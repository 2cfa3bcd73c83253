_base_ = "dinov2_s_voc_10shot.py"

task = dict(shots=5)
