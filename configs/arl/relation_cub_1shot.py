_base_ = "../_base_/arl/cub.py"

task = dict(shots=1)
model = dict(learner="relation")
