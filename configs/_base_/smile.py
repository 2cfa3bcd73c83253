# Adds SMILe to a model, replacing any contrastive loss: `model = _base_.pop("smile")`.
smile = dict(
    roi_head=dict(
        type="FewShotRoIHead",
        comb_head=dict(
            _delete_=True,
            type="CombHead",
            embed_channels=128,
            iou_threshold=0.5,
            loss=dict(
                type="SMILeLoss",
                novel_labels="$task.novel_labels",
                intra="fl",
                inter="flmi",
                kernel="cosine",
                eta=0.5,
                lam=1.0,
                # The paper does not specify these three.
                temperature=0.2,
                reduction="mean",
                loss_weight=0.5,
            ),
        ),
    )
)
