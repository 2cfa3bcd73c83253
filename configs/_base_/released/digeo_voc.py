_base_ = "../../digeo/r101_voc_10shot.py"

frozen = ["backbone", "neck", "rpn_head"]
image_size = (1333, 800)
model = dict(train_cfg=dict(rpn_proposal=dict(max_per_img=1000)))
train_dataloader = dict(total_batch_size=16)
auto_scale_lr = dict(base_batch_size=16)
augment = dict(smallest_scale=0.6)
schedule = dict(steps=20000, drops=[12000, 16000])
rate = dict(
    per_split=dict(
        voc_split1=dict(per_shots=dict(k1=0.02, k2=0.02, k3=0.04, k5=0.01, k10=0.04)),
        voc_split2=dict(per_shots=dict(k1=0.02, k2=0.01, k3=0.04, k5=0.04, k10=0.02)),
        voc_split3=dict(per_shots=dict(k1=0.02, k2=0.02, k3=0.01, k5=0.01, k10=0.01)),
        default=0.02,
    )
)
optim_wrapper = dict(optimizer=dict(lr="$rate"))
