# New linear output layers, trained on the novel shots only. They initialize fine-tuning.
_base_ = "../_base_/tfa.py"

task = dict(benchmark="coco", stage="novel", shots=30, base_config="tfa/r101_coco_base.py")
image_size = (1333, 764)
model = dict(roi_head=dict(classifier=None))
head_growth = dict(keep_classifier=False, keep_regressor=False)
schedule = dict(steps=dict(per_shots=dict(k30=6000, default=2000)))
param_scheduler = None
optim_wrapper = dict(optimizer=dict(lr=0.01))
