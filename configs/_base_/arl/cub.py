_base_ = "common.py"

task = dict(
    dataset="cub",
    data_root="data/CUB_200_2011",
    images="images",
    train_classes="0::2",
    val_classes="1::4",
    test_classes="3::4",
)
# An ArL config merges these into its task.
table = dict(vectors="attributes/class_attribute_labels_continuous.txt", vector_names="classes.txt")
