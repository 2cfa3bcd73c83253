# DiGeo's second stage, as changes to its first: `globals().update(_base_.pop("distill"))`.
distill = dict(
    frozen=["backbone", "neck"],
    model=dict(
        pretrained=None,
        roi_head=dict(
            teacher=dict(type="Teacher", share=0.5),
            # As the released code runs, although the margins are meant to be learned.
            classifier=dict(learn_frame=True, learn_margin=False),
        ),
        train_cfg=dict(rpn_proposal=dict(max_per_img=2048)),
    ),
    augment=dict(smallest_scale=1.0),
    train_dataloader=dict(total_batch_size=8),
    schedule=dict(steps=15000, drops=[9000, 12000], warmup=200),
    optim_wrapper=dict(optimizer=dict(lr=0.05)),
    auto_scale_lr=dict(base_batch_size=8),
)
