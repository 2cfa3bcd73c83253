# Shared settings of the few-shot classifiers. See docs/user_guides/classification.md.
_base_ = "../runtime.py"

task = dict(kind="classification", ways=5, queries=15, episodes=600, supervised=True)
randomness = dict(seed="$task.seed")
image_size = 84
channels = 3
# A training episode. In unsupervised training, `ways` is the number of image pairs.
episode = dict(ways=5, queries=15)
schedule = dict(steps=500_000, halve_every=50_000)
# An ArL config uses these as `model.arl`.
arl = dict(alpha=0.1, beta=0.1, gamma=0.1, absolute_feedback=True, relative_feedback=True)

model = dict(
    type="RelationClassifier",
    image_size="$image_size",
    channels="$channels",
    shots="$task.shots",
    num_classes="$task.num_classes",
    vector_size="$task.vector_size",
    word_vectors="$task.word_vectors",
    views=4,
    jitter=(0.4, 0.1),
    centred=False,
    batch_statistics=False,
)

train_dataloader = dict(
    batch_size=1,
    sampler=dict(type="DefaultSampler"),
    batch_sampler=dict(type="EpisodeSampler"),
    collate_fn=dict(type="one_episode"),
    dataset=dict(
        type="EpisodeDataset",
        task="$task",
        part="train",
        image_size="$image_size",
        channels="$channels",
        ways="$episode.ways",
        queries="$episode.queries",
        training=True,
    ),
)
test_dataloader = dict(
    batch_size=1,
    sampler=dict(type="DefaultSampler", shuffle=False),
    collate_fn=dict(type="one_episode"),
    dataset=dict(
        type="EpisodeDataset",
        task="$task",
        part="$task.part",
        image_size="$image_size",
        channels="$channels",
    ),
)
test_evaluator = dict(type="EpisodeMetric")
test_cfg = dict(type="TestLoop")

train_cfg = dict(type="StreamTrainLoop", max_iters="$schedule.steps", val_interval=None)
optim_wrapper = dict(optimizer=dict(type="Adam", lr=1e-3, fused=True))
param_scheduler = [
    dict(type="StepLR", by_epoch=False, step_size="$schedule.halve_every", gamma=0.5)
]
default_hooks = dict(logger=dict(interval=200), checkpoint=dict(by_epoch=False, interval=1000))
log_processor = dict(by_epoch=False, window_size=200)
