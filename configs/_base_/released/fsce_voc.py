_base_ = "../../fsce/r101_voc_10shot.py"

image_size = (1333, 800)
model = dict(train_cfg=dict(rpn_proposal=dict(max_per_img=2000)))
optim_wrapper = dict(optimizer=dict(lr=0.001))
augment = dict(smallest_scale=0.6, smallest_crop="$fsce_voc.crop")
frozen = "$fsce_voc.frozen"
schedule = {key: f"$fsce_voc.{key}" for key in ("steps", "drops", "gamma", "warmup")}
