_base_ = "../_base_/arl/cub100.py"

task = dict(shots=5, supervised=False)
model = dict(learner="sosn")
