"""Masks of the regions that probably show an unannotated object, and so are no reliable negatives.

Such a region resembles a class prototype and is apart from every annotated box. Regions at an
annotated box stay negatives, because they teach the object's extent. An image without any box is an
explicit negative, and has no such region.

Shapes: B images, each with G ground-truth boxes, and N points or boxes.
"""

from torch import Tensor

from mmsmile.models.task_modules.assignment import compute_ious
from mmsmile.models.task_modules.padding import GroundTruth

# A box with a lower IoU with every ground-truth box is apart from the annotations.
MAX_APART_IOU = 0.05


def find_unannotated_points(
    points: Tensor, is_similar: Tensor, gt: GroundTruth, margin: float
) -> Tensor:
    """Find the points that are probably on an unannotated object.

    Args:
        points: (N, 2) x and y in pixels.
        is_similar: (B, N) mask of the points whose token resembles a prototype.
        gt: The ground truth.
        margin: The distance in pixels around a ground-truth box that belongs to it.

    Returns:
        A (B, N) mask.
    """
    boxes = gt.boxes[:, :, None]
    is_inside = (points > boxes[..., :2] - margin) & (points < boxes[..., 2:] + margin)
    is_annotated = (is_inside[..., 0] & is_inside[..., 1] & gt.valid[..., None]).any(dim=1)
    return is_similar & ~is_annotated & gt.valid.any(dim=1, keepdim=True)


def find_unannotated_boxes(boxes: Tensor, is_similar: Tensor, gt: GroundTruth) -> Tensor:
    """Find the boxes that are probably on an unannotated object.

    Args:
        boxes: (B, N, 4) corners in pixels.
        is_similar: (B, N) mask of the boxes whose mean token resembles a prototype.
        gt: The ground truth.

    Returns:
        A (B, N) mask.
    """
    ious = (compute_ious(gt.boxes, boxes) * gt.valid[..., None]).amax(dim=1)
    return is_similar & (ious < MAX_APART_IOU) & gt.valid.any(dim=1, keepdim=True)
