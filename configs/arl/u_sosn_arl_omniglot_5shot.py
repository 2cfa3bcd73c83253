_base_ = "../_base_/arl/omniglot.py"

task = dict(shots=5, supervised=False)
model = dict(learner="sosn", arl=_base_.pop("arl"))
