"""The classifiers as their papers state them: the benchmark's baseline, and the tests' oracle."""

import numpy as np
import torch
from torch.nn import functional as F

from mmsmile.datasets.episode_dataset import EpisodeDataset
from mmsmile.models.classification.classifier import RelationClassifier
from mmsmile.models.classification.encoder import ConvBlock, FusedInputBlock
from mmsmile.models.classification.pairs import PairTrunk
from mmsmile.utils.image_io import read_image, resize_to_square


class PlainBlock(ConvBlock):
    def apply_norm_and_activation(self, convolved):
        active = F.relu(self.norm(convolved))
        return F.max_pool2d(active, 2) if self.pool else active


class StackingTrunk(PairTrunk):
    def forward(self, left, right, *feedback):
        *blocks, last = self.blocks
        maps = stack_pairs(left, right)
        weight = last.conv.weight
        for block in blocks:
            maps = block(maps)
        if self.feedback is not None:
            tiles = stack_pairs(*feedback)[..., None, None].expand(-1, -1, *maps.shape[2:])
            maps = torch.cat([maps, tiles], 1)
            weight = torch.cat([weight, self.feedback.weight], 1)
        maps = last.apply_norm_and_activation(F.conv2d(maps, weight, padding=last.padding))
        return maps.reshape(*left.shape[:2], right.shape[1], -1)


def stack_pairs(left, right):
    return torch.cat(torch.broadcast_tensors(left[:, :, None], right[:, None]), dim=3).flatten(0, 2)


class PlainClassifier(RelationClassifier):
    """Defined outside mmsmile, so it never runs as a CUDA graph."""

    def encode_images(self, images):
        return self.encoder((4 * images - 2).contiguous())


class DecodingDataset(EpisodeDataset):
    def get_images(self, image_indices):
        channels, side, _ = self.images.shape[1:]
        squares = [
            resize_to_square(read_image(self.paths[index]), side, channels)
            for index in image_indices.flat
        ]
        return torch.from_numpy(np.stack(squares)).unflatten(0, image_indices.shape)


def make_plain(model):
    """Replace the classes of the model's modules, in place."""
    plain = {ConvBlock: PlainBlock, PairTrunk: StackingTrunk, RelationClassifier: PlainClassifier}
    plain[FusedInputBlock] = PlainBlock
    for module in model.modules():
        module.__class__ = plain.get(type(module), type(module))
    return model
