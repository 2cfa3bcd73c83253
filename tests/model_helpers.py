"""Builders and utilities for the tests that import torch."""

import torch
from helpers import FEW_SHOT_CONFIG
from mmengine.registry import MODELS, init_default_scope
from mmengine.structures import InstanceData

from mmsmile.config.loading import load_config
from mmsmile.config.resolve import resolve_config
from mmsmile.models.roi_heads.comb_head import LabeledRoIs


def build_model(config=FEW_SHOT_CONFIG, options=None):
    init_default_scope("mmdet")
    torch.manual_seed(0)
    return MODELS.build(resolve_config(load_config(config, options)).model)


def make_batch(*images, size=96):
    """Make a batch with random pixels. Each of `images` is a list of (label, box) pairs."""
    from mmdet.structures import DetDataSample

    generator = torch.Generator().manual_seed(0)
    shape = (size, size)
    metainfo = {"img_shape": shape, "ori_shape": shape, "scale_factor": (1.0, 1.0)}
    samples = []
    for objects in images:
        gt_instances = InstanceData(
            labels=torch.tensor([label for label, _ in objects], dtype=torch.long),
            bboxes=torch.tensor([box for _, box in objects], dtype=torch.float32).view(-1, 4),
        )
        samples.append(DetDataSample(metainfo=metainfo, gt_instances=gt_instances))
    inputs = [torch.randint(256, (3, *shape), generator=generator).byte() for _ in images]
    return {"inputs": inputs, "data_samples": samples}


def compute_losses(model, data):
    return model(**model.data_preprocessor(data, training=True), mode="loss")


def read_state_dict(path):
    return torch.load(path, weights_only=True)["state_dict"]


def find_changed_keys(before, after):
    return {key for key in after if key not in before or not torch.equal(before[key], after[key])}


def compute_comb_losses(head, features, labels, ious, background_label):
    """Compute a `CombHead`'s losses on one image without padding."""
    valid = torch.ones_like(labels, dtype=torch.bool)
    rois = LabeledRoIs(features[None], labels[None], ious[None], valid[None])
    return head.compute_losses(rois, background_label, max_positive_count=len(labels))
