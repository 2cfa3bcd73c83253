_base_ = "../_base_/arl/cub.py"

task = dict(shots=5, **_base_.pop("table"))
model = dict(learner="relation", arl=_base_.pop("arl"))
