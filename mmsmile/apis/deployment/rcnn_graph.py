"""The ONNX graph of a Faster R-CNN with a feature pyramid.

The detector's own inference has custom operators and caches its anchors, so it cannot be traced.
The modules here run its layers with operators that export.

An image is resized to h×w pixels, and padded to a×b blocks of s×s pixels, where s is the
preprocessor's `pad_size_divisor`. It has R proposals and M detections.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx
import torch
from onnx import compose
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import nms, roi_align

from mmsmile.apis.deployment.pillow_resize import resize_like_pillow
from mmsmile.apis.deployment.tracing import trace_module
from mmsmile.models import FewShotRCNN
from mmsmile.models.roi_heads.detections import supports_detections
from mmsmile.models.roi_heads.roi_extractors.extractors import Float32RoIExtractor
from mmsmile.ops.boxes import clip_batched_boxes, decode_boxes


class RcnnPreprocessor(nn.Module):
    """The test pipeline and the data preprocessor of a Faster R-CNN.

    Args:
        preprocessor: The detector's `data_preprocessor`.
        image_size: The maximum long side and short side in pixels, in either order.
    """

    def __init__(self, preprocessor: Any, image_size: Sequence[int]) -> None:
        super().__init__()
        self.preprocessor = preprocessor
        self.image_size = list(image_size)

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """Resize, normalize and pad one image.

        Args:
            image: (H, W, 3) uint8 in RGB order.

        Returns:
            The (3, a, s, b, s) blocks, and the (2, 2) sizes [[w, h], [W, H]].
        """
        height, width, _ = image.shape
        sides = torch.sym_min(height, width), torch.sym_max(height, width)
        resized_shape: list[Any] = []
        for length in (height, width):
            # mmcv rounds to the nearest integer.
            limits = zip(sorted(self.image_size), sides, strict=True)
            candidates = [(2 * length * limit + side) // (2 * side) for limit, side in limits]
            resized_shape.append(torch.sym_max(torch.sym_min(*candidates), 1))
        resized_height, resized_width = resized_shape
        pixels = resize_like_pillow(image, resized_shape).permute(2, 0, 1)
        if not self.preprocessor._channel_conversion:
            pixels = pixels.flip(0)
        pixels = (pixels - self.preprocessor.mean) / self.preprocessor.std
        block_size = self.preprocessor.pad_size_divisor
        row_count, column_count = ((n + block_size - 1) // block_size for n in resized_shape)
        right_padding = column_count * block_size - resized_width
        bottom_padding = row_count * block_size - resized_height
        padding = (0, right_padding, 0, bottom_padding)
        pixels = F.pad(pixels, padding, value=self.preprocessor.pad_value)
        lengths = [resized_width, resized_height, width, height]
        sizes = torch.cat([torch.ones(1) * length for length in lengths]).view(2, 2)
        return pixels.reshape(3, row_count, block_size, column_count, block_size), sizes


class RcnnDetector(nn.Module):
    """The layers and the postprocessing of a Faster R-CNN.

    Args:
        model: The `FewShotRCNN`.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, blocks: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Detect objects in one image.

        Args:
            blocks: The first output of `RcnnPreprocessor`. In this shape, tracing knows that the
                sides are multiples of s, which keeps the levels' symbolic shapes simple.
            sizes: Its second output.

        Returns:
            (M, 4) x1, y1, x2, y2 boxes in original pixels, (M,) descending scores and (M,) labels.
        """
        roi_head = self.model.roi_head
        cfg = roi_head.test_cfg
        feature_maps = self.model.extract_feat(blocks.flatten(3).flatten(1, 2)[None])
        proposals = self._generate_proposals(feature_maps, sizes[:1])
        proposals, pooled = self._pool_proposals(feature_maps, proposals)
        # A classifier that fuses RoIs needs a static count, so the last proposal is repeated.
        indices = torch.arange(self.model.rpn_head.test_cfg.max_per_img)
        valid = indices < proposals.shape[0]
        indices = indices.clamp(max=proposals.shape[0] - 1)
        proposals = proposals[indices]
        outputs = roi_head._run_box_head(pooled[indices], valid[None])
        scores = outputs.logits.softmax(dim=1)[:, :-1].where(valid[:, None], -1)
        deltas = outputs.deltas.unflatten(1, (-1, 4)).expand(-1, scores.shape[1], -1)
        proposal_indices, labels = (scores > cfg.score_thr).nonzero().unbind(dim=1)
        scores = scores[proposal_indices, labels]
        deltas = deltas[proposal_indices, labels]
        boxes = decode_boxes(roi_head.bbox_head.bbox_coder, proposals[proposal_indices], deltas)
        boxes = clip_batched_boxes(boxes[None], sizes[:1])[0]
        # With an offset per class, boxes of different classes never suppress each other.
        offset_boxes = boxes + labels[:, None] * sizes[0].sum()
        keep_indices = nms(offset_boxes, scores, cfg.nms.iou_threshold)[: cfg.max_per_img]
        scales = (sizes[1] / sizes[0]).repeat(2)
        return boxes[keep_indices] * scales, scores[keep_indices], labels[keep_indices]

    def _generate_proposals(self, feature_maps: Sequence[Tensor], image_size: Tensor) -> Tensor:
        """Return the (R, 4) proposals, clipped to the (1, 2) `image_size`."""
        rpn_head = self.model.rpn_head
        cfg = rpn_head.test_cfg
        level_logits, level_deltas = rpn_head(feature_maps)
        level_shapes = [logits.shape[2:] for logits in level_logits]
        level_anchors = rpn_head.prior_generator.grid_priors(level_shapes, device="cpu")
        kept_boxes = []
        kept_logits = []
        for anchors, logits, deltas in zip(level_anchors, level_logits, level_deltas, strict=True):
            logits = logits.permute(0, 2, 3, 1).flatten()
            deltas = deltas.permute(0, 2, 3, 1).reshape(-1, 4)
            logits, indices = logits.topk(torch.sym_min(cfg.nms_pre, logits.shape[0]))
            boxes = decode_boxes(rpn_head.bbox_coder, anchors[indices], deltas[indices])
            boxes = clip_batched_boxes(boxes[None], image_size)[0]
            short_sides = torch.minimum(boxes[:, 2] - boxes[:, 0], boxes[:, 3] - boxes[:, 1])
            indices = (short_sides > cfg.get("min_bbox_size", -1)).nonzero()[:, 0]
            indices = indices[nms(boxes[indices], logits[indices], cfg.nms.iou_threshold)]
            kept_boxes.append(boxes[indices])
            kept_logits.append(logits[indices])
        order = torch.cat(kept_logits).argsort(descending=True)
        # For a slice, tracing would assume that each level has at least two boxes.
        ranks = (torch.arange(order.shape[0]) < cfg.max_per_img).nonzero()[:, 0]
        return torch.cat(kept_boxes)[order[ranks]]

    def _pool_proposals(
        self, feature_maps: Sequence[Tensor], proposals: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the (R, 4) proposals, reordered by level, and their pooled features."""
        extractor = self.model.roi_head.bbox_roi_extractor
        rois = F.pad(proposals, (1, 0))
        level_indices = extractor.map_roi_levels(rois, extractor.num_inputs)
        level_rois = []
        level_features = []
        for index, layer in enumerate(extractor.roi_layers):
            level_rois.append(rois[(level_indices == index).nonzero()[:, 0]])
            settings = layer.output_size, layer.spatial_scale, layer.sampling_ratio, layer.aligned
            level_features.append(roi_align(feature_maps[index], level_rois[-1], *settings))
        return torch.cat(level_rois)[:, 1:], torch.cat(level_features)


def is_standard_rcnn(model: Any, test_pipeline: Sequence[Mapping[str, Any]]) -> bool:
    """Check whether the modules here implement a detector.

    Args:
        model: Any detector.
        test_pipeline: The configs of its test transforms.

    Returns:
        True for a `FewShotRCNN` with the pipeline and the kinds of layers of the r101 configs.
    """
    if type(model) is not FewShotRCNN or not model._supports_proposals(model.rpn_head.test_cfg):
        return False
    roi_head = model.roi_head
    return (
        supports_detections(roi_head.bbox_head, roi_head.test_cfg)
        and type(roi_head.bbox_roi_extractor) is Float32RoIExtractor
        and not roi_head.with_shared_head
        and [transform["type"] for transform in test_pipeline[1:-1]] == ["ResizeToFit"]
        and test_pipeline[1].get("backend") == "pillow"
    )


def build_rcnn_model(model: Any, image_size: Sequence[int]) -> onnx.ModelProto:
    """Build the ONNX model of a Faster R-CNN.

    Args:
        model: The `FewShotRCNN`.
        image_size: The maximum long side and short side of its input in pixels, in either order.

    Returns:
        A model from the (H, W, 3) RGB `image` to the boxes, the scores and the labels.
    """
    preprocessor = RcnnPreprocessor(model.data_preprocessor, image_size)
    image = torch.zeros(300, 400, 3, dtype=torch.uint8)
    first_model = trace_module(preprocessor, (image,), [{0: "height", 1: "width"}])
    block_axes = {1: "row_count", 3: "column_count"}
    second_model = trace_module(RcnnDetector(model), preprocessor(image), [block_axes, {}])
    second_model = compose.add_prefix(second_model, "detect/")
    connections = zip(first_model.graph.output, second_model.graph.input, strict=True)
    name_pairs = [(source.name, target.name) for source, target in connections]
    return compose.merge_models(first_model, second_model, name_pairs)
