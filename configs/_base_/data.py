# "$task" and "$image_size" are resolved after --cfg-options: see docs/user_guides/configs.md.
train_dataloader = dict(
    num_workers=2,
    sampler=dict(type="DefaultSampler"),
    dataset=dict(type="TaskDataset", task="$task"),
)
test_dataloader = dict(
    # Only images of one padded size are batched, so batching does not change detections.
    batch_size=4,
    num_workers=2,
    sampler=dict(type="DefaultSampler", shuffle=False),
    dataset=dict(
        type="TaskDataset",
        task="$task",
        test_mode=True,
        pipeline=[
            dict(type="LoadLabelledImage"),
            dict(type="ResizeToFit", image_size="$image_size"),
            dict(type="PackDetInputs"),
        ],
    ),
)
test_evaluator = dict(type="TaskMetric", task="$task")
test_cfg = dict(type="TestLoop")
