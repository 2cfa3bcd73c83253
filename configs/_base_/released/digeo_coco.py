_base_ = "../../digeo/r101_coco_30shot.py"

frozen = ["backbone", "neck", "rpn_head"]
image_size = (1333, 800)
model = dict(train_cfg=dict(rpn_proposal=dict(max_per_img=1000)))
train_dataloader = dict(total_batch_size=16)
auto_scale_lr = dict(base_batch_size=16)
augment = dict(smallest_scale=0.8)
schedule = dict(steps=110000, drops=[85000, 100000], warmup=1000)
optim_wrapper = dict(optimizer=dict(lr=0.02))
