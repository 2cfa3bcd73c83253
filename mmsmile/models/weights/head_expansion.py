"""Remapping of a box head's per-class weights to another list of classes, by class name.

With C classes, the classifier's weight has C + 1 rows, the last for the background. The regressor's
has four for each class, or four in total if it is class-agnostic.
"""

from collections.abc import Mapping, Sequence

from torch import Tensor

CLASSIFIER_KEYS = tuple(
    f"roi_head.bbox_head.fc_cls.{name}" for name in ("weight", "bias", "frame", "margin")
)
PROBE_KEYS = ("roi_head.bbox_head.fc_probe.weight", "roi_head.bbox_head.fc_probe.bias")
MEMORY_KEYS = ("roi_head.memory.rows", "roi_head.memory.writes")
PROTOTYPE_KEYS = ("roi_head.bbox_head.prototypes.class_sums",)
REGRESSOR_KEYS = ("roi_head.bbox_head.fc_reg.weight", "roi_head.bbox_head.fc_reg.bias")


def expand_box_head(
    weights: Mapping[str, Tensor],
    classes: Sequence[str],
    new_weights: Mapping[str, Tensor],
    new_classes: Sequence[str],
    keep_regressor: bool = True,
    keep_classifier: bool = True,
) -> dict[str, Tensor]:
    """Rebuild the per-class tensors of a state dict for a new list of classes.

    A tensor whose shape does not match the class lists is unchanged, for strict loading to report.

    Args:
        weights: The checkpoint's state dict.
        classes: The checkpoint's class names, in label order.
        new_weights: The new model's state dict, which provides the rows of new classes.
        new_classes: The new model's class names, in label order.
        keep_regressor: False reinitializes a per-class regressor entirely, as imTED does.
        keep_classifier: False reinitializes the classifier, including its background row.

    Returns:
        A shallow copy of `weights`, with per-class tensors for `new_classes`.
    """
    old_labels = {name: label for label, name in enumerate(classes)}
    class_pairs = [
        (old_labels[name], new_label)
        for new_label, name in enumerate(new_classes)
        if name in old_labels
    ]
    class_and_background_pairs = [*class_pairs, (len(classes), len(new_classes))]
    # Keys, rows per label, number of background labels, and the (old, new) labels to copy.
    layouts = [
        (CLASSIFIER_KEYS, 1, 1, class_and_background_pairs if keep_classifier else []),
        (PROBE_KEYS, 1, 1, class_and_background_pairs),
        (MEMORY_KEYS, 1, 0, class_pairs),
        (PROTOTYPE_KEYS, 1, 0, class_pairs),
        (REGRESSOR_KEYS, 4, 0, class_pairs if keep_regressor else []),
    ]

    expanded = dict(weights)
    for keys, rows_per_label, background_count, label_pairs in layouts:
        old_row_count = rows_per_label * (len(classes) + background_count)
        new_row_count = rows_per_label * (len(new_classes) + background_count)
        for key in keys:
            if key not in weights or key not in new_weights:
                continue
            source = weights[key]
            target = new_weights[key].cpu().clone()
            is_per_class = len(source) == old_row_count and len(target) == new_row_count
            if is_per_class and source.shape[1:] == target.shape[1:]:
                source_rows = source.split(rows_per_label)
                for old_label, new_label in label_pairs:
                    start = rows_per_label * new_label
                    target[start : start + rows_per_label] = source_rows[old_label]
                expanded[key] = target
    return expanded
