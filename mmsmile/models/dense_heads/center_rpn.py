"""An anchor-free proposal head with dense supervision, which suits small training sets.

Shapes: B images with G ground-truth boxes each. An h×w feature map gives P = 4hw points, at half
its stride.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from mmdet.registry import MODELS
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import nms

from mmsmile.models.dense_heads.proposals import suppress_boxes
from mmsmile.models.task_modules.batch_random_sampler import gather_rows
from mmsmile.models.task_modules.padding import GroundTruth, Proposals
from mmsmile.ops.boxes import clip_batched_boxes, clip_boxes, compute_giou_loss

# The side of a predicted box at initialization.
INITIAL_BOX_SIZE_IN_STRIDES = 4
# The sum of the target over an object about three strides wide. Larger objects are down-weighted.
SMALL_OBJECT_TARGET_SUM = 6.0
# Added to the logits of local maxima when candidates are ranked. Without it, a few large objects
# with high scores would supply every candidate.
LOCAL_MAXIMUM_BONUS = 3.0


class DenseBoxes(NamedTuple):
    """The predictions of `CentreRPN` at every point.

    Attributes:
        logits: (B, P) objectness logits.
        priorities: (B, P) scores by which NMS candidates are selected, −∞ on padding.
        boxes: (B, P, 4) corners in pixels.
        points: (P, 2) x and y in pixels.
    """

    logits: Tensor
    priorities: Tensor
    boxes: Tensor
    points: Tensor


@MODELS.register_module()
class CentreRPN(nn.Module):
    """A proposal head that predicts a Gaussian heatmap of object centers, and a box at each point.

    Args:
        channels: The number of input channels.
        stride: The stride of the input feature map in pixels.
        test_cfg: `nms_pre`, `iou_threshold` and `max_per_img`. They apply in training too.
        **kwargs: Ignored. `TwoStageDetector` passes further arguments to every proposal head.
    """

    def __init__(
        self, channels: int, stride: int, test_cfg: Mapping[str, Any], **kwargs: Any
    ) -> None:
        super().__init__()
        self.stride = stride
        self.test_cfg = test_cfg
        self.conv = nn.Conv2d(channels, channels, 3, padding=1)
        # 5 values for each of a position's 2×2 points. The first 4 channels are the logits.
        self.out = nn.Conv2d(channels, 20, 1)
        self.to(memory_format=torch.channels_last)
        nn.init.normal_(self.out.weight, std=0.01)
        with torch.no_grad():
            self.out.get_parameter("bias").zero_()[:4] = -4

    def forward(self, feature_map: Tensor, mask: Tensor | None = None) -> DenseBoxes:
        """Predict objectness and a box at every point.

        Args:
            feature_map: (B, h, w, channels) features.
            mask: (B, h, w) mask that is False on padding.

        Returns:
            The decoded predictions.
        """
        outputs = self.compute_output_maps(feature_map.permute(0, 3, 1, 2))
        ys = torch.arange(outputs.shape[2], device=feature_map.device) + 0.5
        xs = torch.arange(outputs.shape[3], device=feature_map.device) + 0.5
        points = torch.stack(torch.meshgrid(xs, ys, indexing="xy"), dim=2).flatten(0, 1)
        points = points * (self.stride / 2)
        logits, offsets, log_sizes = outputs.flatten(2).mT.split([1, 2, 2], dim=2)
        sizes = log_sizes.clamp(max=4).exp() * (INITIAL_BOX_SIZE_IN_STRIDES * self.stride)
        centers = points + offsets * sizes.detach() / 4
        boxes = torch.cat([centers - sizes / 2, centers + sizes / 2], dim=2)
        heatmap = outputs[:, :1].detach().contiguous()
        if mask is not None:
            mask = mask.repeat_interleave(2, dim=1).repeat_interleave(2, dim=2)
            heatmap = heatmap.where(mask[:, None], -torch.inf)
        is_local_maximum = heatmap >= F.max_pool2d(heatmap, 3, stride=1, padding=1)
        priorities = heatmap + LOCAL_MAXIMUM_BONUS * is_local_maximum
        return DenseBoxes(logits.squeeze(2), priorities.flatten(1), boxes, points)

    def compute_output_maps(self, feature_map: Tensor) -> Tensor:
        """Run the convolutions, without decoding.

        Args:
            feature_map: (B, channels, h, w) features.

        Returns:
            (B, 5, 2h, 2w) float32 maps: the logit, the center's x and y offsets, and the log
                width and height.
        """
        return F.pixel_shuffle(self.out(self.conv(feature_map).relu()), 2).float()

    def generate_proposals(self, predictions: DenseBoxes, image_sizes: Tensor) -> Proposals:
        """Select the proposals of a training batch, with static shapes.

        Args:
            predictions: The result of `forward`.
            image_sizes: (B, 2) widths and heights in pixels, to which boxes are clipped.

        Returns:
            The highest-scoring boxes of each image after NMS.
        """
        indices = self._select_candidates(predictions)
        logits = predictions.logits.detach().gather(1, indices)
        logits, order = logits.sort(dim=1, descending=True)
        indices = indices.gather(1, order)
        boxes = clip_batched_boxes(gather_rows(predictions.boxes.detach(), indices), image_sizes)
        valid = predictions.priorities.gather(1, indices) > -torch.inf
        keep_indices, valid = suppress_boxes(
            boxes,
            logits,
            valid,
            segment_lengths=[boxes.shape[1]],
            iou_threshold=self.test_cfg["iou_threshold"],
            max_count=self.test_cfg["max_per_img"],
        )
        return Proposals(gather_rows(boxes, keep_indices), valid)

    def generate_image_proposals(
        self, predictions: DenseBoxes, image_shape: Sequence[int]
    ) -> tuple[Tensor, Tensor]:
        """Select the proposals of one image, with operators that export to ONNX.

        Args:
            predictions: The result of `forward` for a batch of one image.
            image_shape: The height and width in pixels, to which boxes are clipped.

        Returns:
            (R, 4) boxes and their (R,) objectness scores.
        """
        indices = self._select_candidates(predictions)[0]
        logits = predictions.logits[0, indices]
        boxes = clip_boxes(predictions.boxes[0, indices], image_shape)
        keep_indices = nms(boxes, logits, self.test_cfg["iou_threshold"])
        keep_indices = keep_indices[: self.test_cfg["max_per_img"]]
        return boxes[keep_indices], logits[keep_indices].sigmoid()

    def compute_losses(
        self, predictions: DenseBoxes, gt: GroundTruth, ignored: Tensor | None = None
    ) -> dict[str, Tensor]:
        """Compute the objectness loss and the GIoU loss.

        Args:
            predictions: The result of `forward`.
            gt: The ground truth.
            ignored: (B, P) mask of the points that contribute no loss.

        Returns:
            The scalars `loss_rpn_cls` and `loss_rpn_bbox`.
        """
        valid = predictions.priorities != -torch.inf
        if ignored is not None:
            valid = valid & ~ignored
        targets, gt_indices, target_sums = compute_center_targets(
            predictions.points, valid, gt, min_std=0.6 * self.stride
        )
        size_weights = (SMALL_OBJECT_TARGET_SUM / target_sums).sqrt().clamp(max=1)
        cls_weights = torch.where(targets > 0.05, size_weights, valid)
        # The quality focal loss down-weights points whose prediction is close to the target.
        logits = predictions.logits
        cls_losses = F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
        cls_losses = cls_losses * (logits.sigmoid() - targets).square()
        bbox_weights = (targets / target_sums).where(targets > 0.2, 0)
        bbox_losses = compute_giou_loss(predictions.boxes, gather_rows(gt.boxes, gt_indices))
        loss_cls = 2 * (cls_weights * cls_losses).sum() / (cls_weights * targets).sum().clamp(min=1)
        loss_bbox = 2 * (bbox_weights * bbox_losses).sum() / bbox_weights.sum().clamp(min=0.5)
        return {"loss_rpn_cls": loss_cls, "loss_rpn_bbox": loss_bbox}

    def _select_candidates(self, predictions: DenseBoxes) -> Tensor:
        candidate_count = torch.sym_min(self.test_cfg["nms_pre"], predictions.priorities.shape[1])
        return predictions.priorities.topk(candidate_count).indices


def compute_center_targets(
    points: Tensor, valid: Tensor, gt: GroundTruth, min_std: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Compute the heatmap targets, with one Gaussian per ground-truth box.

    A Gaussian's standard deviations are a sixth of the box's width and height. It is 1 at the
    point nearest to the box's center, and 0 on padding.

    Args:
        points: (P, 2) x and y in pixels.
        valid: (B, P) mask that is False on padding.
        gt: The ground truth.
        min_std: The minimum standard deviation in pixels.

    Returns:
        Three (B, P) tensors. They hold the value of the highest Gaussian at each point, the index
            of its ground-truth box, and that Gaussian's sum over all points.
    """
    boxes = gt.boxes[:, :, None]
    centers = (boxes[..., :2] + boxes[..., 2:]) / 2
    stds = ((boxes[..., 2:] - boxes[..., :2]) / 6).clamp(min=min_std)
    x_offsets = (points[:, 0] - centers[..., 0]) / stds[..., 0]
    y_offsets = (points[:, 1] - centers[..., 1]) / stds[..., 1]
    squared_distances = (x_offsets.square() + y_offsets.square()).where(valid[:, None], torch.inf)
    squared_distances = squared_distances - squared_distances.amin(dim=2, keepdim=True)
    # Clamped, because exp is slow where its result is a denormal number.
    gaussians = (-0.5 * squared_distances.clamp(max=60)).exp()
    targets, gt_indices = (gaussians * gt.valid[..., None]).max(dim=1)
    return targets * valid, gt_indices, gaussians.sum(dim=2).gather(1, gt_indices)
