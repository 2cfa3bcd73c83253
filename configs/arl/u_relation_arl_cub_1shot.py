_base_ = "../_base_/arl/cub.py"

task = dict(shots=1, supervised=False)
model = dict(learner="relation", arl=_base_.pop("arl"))
