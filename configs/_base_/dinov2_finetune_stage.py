_base_ = "dinov2_base_stage.py"

task = dict(stage="finetune", seed=0)
# The RoI memory stores this neck's outputs.
frozen = ["neck"]
model = dict(
    pretrained=None, roi_head=dict(replay=dict(type="Replay", novel_labels="$task.novel_labels"))
)
custom_hooks = [dict(type="BaseModelLabelsHook")]
augment = dict(views=4)
schedule = dict(steps=300, warmup=15)
optim_wrapper = dict(optimizer=dict(lr=1e-3))
