_base_ = "../_base_/arl/omniglot.py"

task = dict(shots=1)
model = dict(learner="relation")
