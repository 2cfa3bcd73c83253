_base_ = "../_base_/arl/mini_imagenet.py"

task = dict(shots=1)
model = dict(learner="relation")
