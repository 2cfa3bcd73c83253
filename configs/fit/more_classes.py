# The config of `mmsmile fit --base`, which copies the layers and image_size from the base model.
_base_ = ["../_base_/dinov2_finetune_stage.py", "../_base_/smile.py"]

model = dict(_base_.pop("smile"), partial_annotations=False)
lr = 1e-3
optim_wrapper = dict(optimizer=dict(lr="$lr"))
default_hooks = dict(checkpoint=None)
log_level = "WARNING"
