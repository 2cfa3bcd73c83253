_base_ = "../../fsce/r101_coco_30shot.py"

image_size = (1333, 800)
model = dict(train_cfg=dict(rpn_proposal=dict(max_per_img=2000)))
optim_wrapper = dict(optimizer=dict(lr=0.001))
augment = dict(smallest_scale=0.8)
train_dataloader = dict(total_batch_size=16)
auto_scale_lr = dict(base_batch_size=16)
schedule = dict(
    steps=dict(_delete_=True, per_shots=dict(k10=30000, k30=40000)),
    drops=dict(_delete_=True, per_shots=dict(k10=[20000], k30=[30000])),
    gamma=0.3,
)
