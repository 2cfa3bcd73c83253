_base_ = ["digeo_voc.py", "../smile.py"]

model = dict(_base_.pop("smile"), train_cfg=dict(rcnn=dict(sampler=dict(num=256))))
rate = 0.04
