_base_ = "common.py"

task = dict(
    dataset="flower",
    data_root="data/flower102",
    images="images",
    train_classes=":80",
    test_classes="80:",
    word_vectors=True,
)
# An ArL config merges these into its task.
table = dict(vectors="vectors.csv")
