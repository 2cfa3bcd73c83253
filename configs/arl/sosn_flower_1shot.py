_base_ = "../_base_/arl/flower.py"

task = dict(shots=1)
model = dict(learner="sosn")
