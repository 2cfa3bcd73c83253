_base_ = "../_base_/arl/flower.py"

task = dict(shots=5, supervised=False)
model = dict(learner="relation")
