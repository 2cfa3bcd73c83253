# FSCE's stronger baseline, with the SMILe paper's schedule for it.
_base_ = "rcnn_finetune_stage.py"

frozen = ["backbone"]
model = dict(train_cfg=dict(rpn_proposal=dict(max_per_img=2048), rcnn=dict(sampler=dict(num=256))))
schedule = dict(steps=12000, drops=[6400, 10400], gamma=0.5, warmup=200)
optim_wrapper = dict(optimizer=dict(lr=0.01))
