_base_ = "../_base_/arl/flower.py"

task = dict(shots=5, **_base_.pop("table"))
model = dict(learner="sosn", arl=_base_.pop("arl"))
