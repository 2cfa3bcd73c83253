_base_ = "../_base_/arl/cub100.py"

task = dict(shots=1, supervised=False)
model = dict(learner="sosn")
# About as many pairs as a supervised episode has.
episode = dict(ways=6)
