_base_ = "../_base_/arl/mini_imagenet.py"

task = dict(shots=5, supervised=False)
model = dict(learner="relation")
