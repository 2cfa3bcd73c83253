"""Train the class-agnostic heads that `mmsmile fit` starts from.

All boxes count as one class. The encoder runs once for each view of each image, and its tokens stay
in memory on the device as float16: 1.5 MB for a view with `dinov2_s`.
"""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from mmengine.logging import MMLogger
from safetensors.torch import save_file
from torch import Tensor
from torch.nn.utils import clip_grad_norm_

from mmsmile.config.build import build_detector
from mmsmile.config.loading import CONFIG_ROOT, load_config
from mmsmile.config.options import parse_options
from mmsmile.config.resolve import resolve_config
from mmsmile.datasets.formats.dispatch import read_annotations
from mmsmile.models.backbones.dinov2 import DINOV2_ARCHITECTURES
from mmsmile.models.task_modules.batch_random_sampler import gather_rows
from mmsmile.models.task_modules.padding import (
    GroundTruth,
    Proposals,
    pad_ground_truth,
    stack_padded,
)
from mmsmile.models.weights.pretrained_heads import select_class_agnostic_weights
from mmsmile.ops.boxes import clip_batched_boxes, decode_boxes
from mmsmile.ops.resize import resize_to_fit
from mmsmile.structures.annotations import Record
from mmsmile.utils.devices import choose_device
from mmsmile.utils.image_io import read_image

LEARNING_RATE = 1.5e-3
WARMUP_STEP_COUNT = 50
# The learning rate falls linearly to 0 over this final fraction of the steps.
DECAY_FRACTION = 0.6
MAX_GRADIENT_NORM = 5.0
JITTERED_BOX_COUNT = 20
# Each jittered box has a noise level from this range, in units of the box coder's deviations.
JITTER_SCALE_RANGE = (0.3, 1.8)
LOG_INTERVAL = 200
MODEL_OPTIONS = {
    "model.pretrained_heads": None,
    "model.neck.dropout": 0.2,
    "model.roi_head.bbox_head.ignore_similarity": 1,
    "model.test_cfg.rpn.nms_pre": 300,
    "model.test_cfg.rpn.max_per_img": 28,
}


class EncodedView(NamedTuple):
    """The (h, w, D) float16 tokens of a view, and its (G, 4) boxes in pixels."""

    tokens: Tensor
    boxes: Tensor


def parse_arguments(argv: Sequence[str] | None) -> Namespace:
    """Parse the command line."""
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="+", help="fully annotated datasets")
    parser.add_argument("--out", type=Path, required=True, help="the .safetensors file to write")
    parser.add_argument("--encoder", choices=DINOV2_ARCHITECTURES, default="dinov2_s")
    parser.add_argument("--sizes", type=int, nargs="+", default=[308, 364, 392, 336])
    parser.add_argument("--views", type=int, default=1, help="views of each image")
    parser.add_argument("--steps", type=int, default=3400)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", help="cpu or cuda; by default, a GPU if there is one")
    parser.add_argument("--cfg-options", nargs="+", default=[], metavar="K=V")
    return parser.parse_args(argv)


def build_model(encoder: str, options: dict[str, Any]) -> Any:
    """Build the detector of `fit` for one class, with random heads."""
    cfg = load_config(CONFIG_ROOT / "fit/new_model.py", MODEL_OPTIONS | options)
    cfg.task.update(base_classes=[], novel_classes=["object"], backbone=encoder, train_data="none")
    model: Any = build_detector(resolve_config(cfg).model)
    model.init_weights()
    return model


@torch.no_grad()
def encode_view(model: Any, record: Record, long_side: int, is_flipped: bool) -> EncodedView:
    """Resize an image to `long_side` pixels, flip it if requested, and encode it."""
    image = torch.from_numpy(read_image(record.path, (record.width, record.height)))
    image = resize_to_fit(image.permute(2, 0, 1), (long_side, long_side))
    height, width = image.shape[1:]
    scales = torch.tensor([width / record.width, height / record.height] * 2)
    boxes = torch.tensor(record.boxes).float() * scales
    if is_flipped:
        image = image.flip(2)
        boxes[:, [0, 2]] = width - boxes[:, [2, 0]]
    return EncodedView(model.encode_images([image])[0].half(), boxes)


def iterate_batches(
    views: Sequence[EncodedView], batch_size: int, generator: np.random.Generator
) -> Iterator[list[EncodedView]]:
    """Yield batches endlessly. The views of a batch have similar shapes, to limit padding."""
    heights, widths = np.array([view.tokens.shape[:2] for view in views]).T
    while True:
        order = np.lexsort((heights + 2 * generator.random(len(views)), widths))
        for start in generator.permutation(range(0, len(views), batch_size)):
            yield [views[index] for index in order[start : start + batch_size]]


def sample_jittered_boxes(gt: GroundTruth, coder: Any) -> Tensor:
    """Return (B, `JITTERED_BOX_COUNT`, 4) boxes around the ground truth, of mixed accuracy."""
    indices = torch.multinomial(gt.valid.float(), JITTERED_BOX_COUNT, replacement=True)
    boxes = gather_rows(gt.boxes, indices)
    scales = torch.empty_like(boxes[..., :1]).uniform_(*JITTER_SCALE_RANGE)
    return decode_boxes(coder, boxes, scales * torch.randn_like(boxes))


def compute_losses(model: Any, batch: Sequence[EncodedView]) -> dict[str, Tensor]:
    """Compute the class-agnostic losses on whole views."""
    device = batch[0].tokens.device
    head = model.roi_head.bbox_head
    shapes = np.array([view.tokens.shape for view in batch])
    tokens = stack_padded([view.tokens for view in batch], shapes.max(axis=0).tolist()).float()
    mask = tokens[..., :8].any(dim=3)
    sizes = torch.tensor(model.rpn_head.stride * shapes[:, [1, 0]], device=device).float()
    labels = [torch.zeros(len(view.boxes), dtype=torch.long) for view in batch]
    gt = pad_ground_truth([view.boxes for view in batch], labels, device)

    feature_map = model.neck(tokens, mask)
    predictions = model.rpn_head(feature_map, mask)
    proposals = model.rpn_head.generate_proposals(predictions, sizes)
    jittered_boxes = clip_batched_boxes(sample_jittered_boxes(gt, head.bbox_coder), sizes)
    rois = Proposals(
        torch.cat([proposals.boxes, jittered_boxes], dim=1),
        torch.cat([proposals.valid, proposals.valid.new_ones(jittered_boxes.shape[:2])], dim=1),
    )
    last_layer_tokens = tokens[..., -head.fc_probe.in_features :]
    pooled = model.roi_head.bbox_roi_extractor.pool_boxes(
        feature_map, last_layer_tokens, rois.boxes
    )
    regression = head.regress_boxes(pooled).unflatten(0, rois.valid.shape)
    pooled = pooled.unflatten(0, rois.valid.shape)
    losses = model.rpn_head.compute_losses(predictions, gt)
    return losses | head.compute_localization_losses(rois, pooled, regression, gt)


def train_heads(model: Any, batches: Iterator[list[EncodedView]], step_count: int) -> None:
    """Train the class-agnostic layers in place, and print their mean losses."""
    keys = select_class_agnostic_weights(model)
    parameters = [parameter for key, parameter in model.named_parameters() if key in keys]
    optimizer = torch.optim.AdamW(parameters, betas=(0.9, 0.99), weight_decay=0.05, fused=True)
    history = []
    model.train()
    for step in range(step_count):
        decay = (step_count - step) / (DECAY_FRACTION * step_count)
        factor = min((step + 1) / WARMUP_STEP_COUNT, 1, decay)
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * factor
        losses = compute_losses(model, next(batches))
        values = torch.stack(list(losses.values()))
        optimizer.zero_grad()
        values.sum().backward()
        clip_grad_norm_(parameters, MAX_GRADIENT_NORM)
        optimizer.step()
        history.append(values.detach())
        if len(history) == LOG_INTERVAL or step + 1 == step_count:
            means = zip(losses, torch.stack(history).mean(dim=0).tolist(), strict=True)
            print(f"Step {step + 1}:", *(f"{name} {mean:.3f}" for name, mean in means), flush=True)
            history.clear()


def main(argv: Sequence[str] | None = None) -> None:
    """Encode the datasets, train the heads and write them."""
    args = parse_arguments(argv)
    MMLogger.get_current_instance().setLevel("WARNING")
    torch.manual_seed(args.seed)
    model = build_model(args.encoder, parse_options(args.cfg_options))
    model.to(choose_device(args.device))
    records = [
        record.select_boxes(record.get_trainable_indices(record.names))
        for path in args.data
        for record in read_annotations(path, "train").records
    ]
    records = [record for record in records if record.names]
    print(f"Encoding {args.views} views of {len(records)} images", flush=True)
    views = []
    for image_index, record in enumerate(records):
        for view_index in range(args.views):
            long_side = args.sizes[(image_index + view_index) % len(args.sizes)]
            is_flipped = (image_index // len(args.sizes) + view_index) % 2 == 1
            views.append(encode_view(model, record, long_side, is_flipped))
    batches = iterate_batches(views, args.batch_size, np.random.default_rng(args.seed))
    train_heads(model, batches, args.steps)
    weights = select_class_agnostic_weights(model)
    args.out.parent.mkdir(parents=True, exist_ok=True)
    save_file({key: value.half().cpu().contiguous() for key, value in weights.items()}, args.out)


if __name__ == "__main__":
    main()
