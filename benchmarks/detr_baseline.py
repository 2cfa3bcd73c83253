"""A baseline for `mmsmile fit`: fine-tunes a COCO-trained DETR within a time budget.

Needs `pip install transformers scipy`. Like `fit`, it uses bfloat16, flips, several scales and,
with a frozen backbone, cached features.
"""

import json
import math
import random
import time
from argparse import ArgumentParser
from functools import cache
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torchvision.ops import box_convert
from torchvision.transforms.functional import normalize, to_tensor
from transformers import DetrForObjectDetection

from mmsmile.datasets.formats.dispatch import read_annotations
from mmsmile.evaluation.functional.scores import evaluate_detections
from mmsmile.structures.annotations import Annotations, Record
from mmsmile.structures.detections import Detections

LONG_SIDES = (800, 704, 608)
IMAGES_PER_STEP = 2


@cache
def load_image(path: str, long_side: int, flip: bool) -> torch.Tensor:
    """Load a resized and normalized (1, 3, H, W) image."""
    image = Image.open(path).convert("RGB")
    image = image.resize([round(side * long_side / max(image.size)) for side in image.size])
    scaled = normalize(to_tensor(image), [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])[None]
    return (scaled.flip(3) if flip else scaled).contiguous(memory_format=torch.channels_last)


def build_targets(record: Record, classes: list[str], flip: bool) -> dict[str, torch.Tensor]:
    record = record.select_boxes(record.get_trainable_indices(classes))
    normalized_boxes = (
        torch.tensor(record.boxes / ([record.width, record.height] * 2)).float().clamp(0, 1)
    )
    boxes = box_convert(normalized_boxes, "xyxy", "cxcywh")
    if flip:
        boxes[:, 0] = 1 - boxes[:, 0]
    labels = torch.tensor([classes.index(name) for name in record.names], dtype=torch.long)
    return {"class_labels": labels, "boxes": boxes}


def freeze_and_cache(backbone: torch.nn.Module) -> None:
    """Freeze a backbone and cache its outputs by identity: `load_image` caches each view."""
    forward = backbone.requires_grad_(False).forward
    outputs = {}

    def forward_cached(images: torch.Tensor, mask: torch.Tensor) -> object:
        if id(images) not in outputs:
            outputs[id(images)] = forward(images, mask)[-1:]
        return outputs[id(images)]

    backbone.forward = forward_cached


def train_detr(
    data: Annotations, seconds: float, learning_rate: float, frozen: bool
) -> torch.nn.Module:
    classes = list(data.classes)
    model = DetrForObjectDetection.from_pretrained(
        "facebook/detr-resnet-50",
        num_labels=len(classes),
        ignore_mismatched_sizes=True,
        auxiliary_loss=True,
        dropout=0.0,
    ).train()
    if frozen:
        freeze_and_cache(model.model.backbone)
    factors = {"backbone": 0.1, "class_labels": 30.0, "": 1.0}
    groups = {keyword: [] for keyword in factors}
    for name, parameter in model.named_parameters():
        groups[next(keyword for keyword in factors if keyword in name)].append(parameter)
    optimizer = torch.optim.AdamW(
        [{"params": g} for g in groups.values()], learning_rate, fused=True
    )
    start = time.monotonic()
    step_count = 0
    while time.monotonic() - start < seconds:
        progress = (time.monotonic() - start) / seconds
        for group, factor in zip(optimizer.param_groups, factors.values(), strict=True):
            group["lr"] = (
                learning_rate
                * factor
                * min(progress / 0.03, (1 + math.cos(math.pi * progress)) / 2)
            )
        for record in random.sample(data.records, IMAGES_PER_STEP):
            flip = random.random() < 0.5
            image = load_image(record.path, random.choice(LONG_SIDES), flip)
            with torch.autocast("cpu"):
                model(image, labels=[build_targets(record, classes, flip)]).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        step_count += 1
    print(f"{step_count} steps")
    return model.eval()


@torch.no_grad()
def detect_objects(
    model: torch.nn.Module, classes: tuple[str, ...], data: Annotations
) -> Detections:
    """Return the 100 top-scoring pairs of query and class in each image."""
    shared_labels = [label for label, name in enumerate(classes) if name in data.classes]
    labels = np.array([data.classes.index(classes[label]) for label in shared_labels])
    arrays = []
    for image_index, record in enumerate(data.records):
        with torch.autocast("cpu"):
            output = model(load_image(record.path, LONG_SIDES[0], False))
        scores, pairs = (
            output.logits[0].float().softmax(dim=1)[:, shared_labels].flatten().topk(100)
        )
        boxes = box_convert(output.pred_boxes[0].float(), "cxcywh", "xyxy")[
            pairs // len(shared_labels)
        ]
        boxes = boxes.numpy() * ([record.width, record.height] * 2)
        arrays.append(
            np.column_stack(
                [[image_index] * 100, labels[pairs % len(shared_labels)], boxes, scores]
            )
        )
    return Detections.from_array(np.vstack(arrays))


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("--seconds", type=float, required=True)
    parser.add_argument("--lr", type=float, default=3e-4)
    parser.add_argument("--train-backbone", action="store_true")
    args = parser.parse_args()
    random.seed(0)
    torch.manual_seed(0)
    data = read_annotations(args.train, "train")
    test = read_annotations(args.test, "test")
    model = train_detr(data, args.seconds, args.lr, not args.train_backbone)
    print(
        json.dumps(
            evaluate_detections(test, detect_objects(model, data.classes, test)).compute_summary()
        )
    )


if __name__ == "__main__":
    main()
