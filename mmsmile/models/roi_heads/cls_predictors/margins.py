"""Classifier margins, which apply in training only."""

from torch import Tensor, nn


def apply_training_margins(classifier: nn.Module, logits: Tensor, labels: Tensor) -> Tensor:
    """Apply a classifier's margins, if it has a method `apply_margins`.

    Args:
        classifier: The layer that computed `logits`.
        logits: (R, C + 1) logits.
        labels: (R,) labels, with C for background.

    Returns:
        (R, C + 1) logits for the loss.
    """
    apply_margins = getattr(classifier, "apply_margins", None)
    return logits if apply_margins is None else apply_margins(logits, labels)
