_base_ = "common.py"

task = dict(
    dataset="omniglot",
    data_root="data/omniglot",
    train_classes="images_background",
    test_classes="images_evaluation",
    rotations=True,
)
image_size = 28
channels = 1
# Sized for a CPU.
episode = dict(ways=20, queries=2)
schedule = dict(steps=12_000, halve_every=2500)
