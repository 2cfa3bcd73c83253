_base_ = "r101_voc_10shot.py"

task = dict(shots=1)
