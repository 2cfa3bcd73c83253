_base_ = "common.py"

task = dict(
    dataset="mini_imagenet", data_root="data/mini_imagenet", val_classes="val", word_vectors=True
)
# An ArL config merges these into its task.
table = dict(vectors="vectors.csv")
