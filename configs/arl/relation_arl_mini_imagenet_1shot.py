_base_ = "../_base_/arl/mini_imagenet.py"

task = dict(shots=1, **_base_.pop("table"))
model = dict(learner="relation", arl=_base_.pop("arl"))
