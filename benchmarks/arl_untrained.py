"""Measures the nearest-class accuracy of a random encoder on a config's test episodes.

An untrained relation head is at chance level, so descriptors are compared by cosine similarity.
"""

from argparse import ArgumentParser

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mmsmile.config.loading import load_config
from mmsmile.config.options import parse_options
from mmsmile.datasets.episode_dataset import EpisodeDataset
from mmsmile.evaluation.functional.accuracy import Accuracy
from mmsmile.models.classification.classifier import RelationClassifier
from mmsmile.models.classification.encoder import pool_second_order
from mmsmile.models.classification.views import build_center_masks

BATCH_NORM_IMAGE_COUNT = 300
CENTER_RADIUS = 0.5


def pool_center(maps: Tensor) -> Tensor:
    """Pool (N, K, h, h) maps to (N, 1, K, K), with the center prior of `model.centred`."""
    return pool_second_order(
        maps * build_center_masks(maps.shape[2], torch.tensor([CENTER_RADIUS]))
    )


DESCRIPTORS = {
    "Maps": nn.Identity(),
    "SoSN's pooling": pool_second_order,
    "SoSN's pooling of the center": pool_center,
}


def build_untrained_model(images: Tensor) -> RelationClassifier:
    """Build a random model, with BatchNorm statistics from (N, C, S, S) uint8 images."""
    torch.manual_seed(0)
    model = RelationClassifier("sosn", images.shape[2], images.shape[1])
    for block in model.encoder:
        block.norm.momentum = 1.0
    model.encode_images(images[torch.randperm(len(images))[:BATCH_NORM_IMAGE_COUNT]] / 255)
    return model.eval()


def compute_nearest_class_accuracy(descriptors: Tensor, shots: int) -> float:
    """Compute the accuracy in percent from (ways, shots + queries, D) descriptors."""
    normalized = F.normalize(descriptors, dim=2)
    nearest = (normalized[:, shots:] @ F.normalize(normalized[:, :shots].mean(dim=1)).T).argmax(
        dim=2
    )
    return 100 * (nearest == torch.arange(len(normalized))[:, None]).double().mean().item()


@torch.no_grad()
def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("--cfg-options", nargs="+", default=[])
    args = parser.parse_args()
    cfg = load_config(args.config, parse_options(args.cfg_options))
    train_set, test_set = (
        EpisodeDataset(cfg.task, split, cfg.image_size, cfg.channels)
        for split in ("train", cfg.task.get("part", "test"))
    )
    model = build_untrained_model(train_set.images)
    scores = {name: [] for name in DESCRIPTORS}
    for episode_index in range(len(test_set)):
        images = test_set[episode_index]["images"]
        maps = model.encode_images(images.flatten(0, 1) / 255)
        for name, compute_descriptors in DESCRIPTORS.items():
            descriptors = compute_descriptors(maps).reshape(*images.shape[:2], -1)
            scores[name].append(compute_nearest_class_accuracy(descriptors, test_set.task.shots))
    for name, accuracies in scores.items():
        print(f"{name}: {Accuracy(accuracies).format_table()}")


if __name__ == "__main__":
    main()
