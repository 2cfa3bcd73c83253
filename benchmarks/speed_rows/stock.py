"""mmsmile's detectors from stock modules: the benchmark's baseline, and the tests' oracle.

Only the modules that define a method are mmsmile's: classifier, projection, loss and box jitter.
"""

import torch
from mmengine.config import Config
from mmengine.structures import InstanceData
from timm.layers import Attention
from torch import nn
from torch.nn import functional as F

from mmsmile import models
from mmsmile.models.layers.attention import CpuAwareAttention
from mmsmile.models.layers.linear import CpuAwareLinear
from mmsmile.models.roi_heads.cls_predictors.margins import apply_training_margins
from mmsmile.models.roi_heads.roi_extractors.extractors import FeatureModulator
from mmsmile.models.task_modules.padding import collect_ground_truth

# isort: split
from mmdet import models as stock
from mmdet.models.task_modules import RandomSampler
from mmdet.structures.bbox import bbox2roi


class RoIHead(stock.StandardRoIHead):
    def loss(self, x, rpn_results_list, samples):
        losses = self.compute_proposal_losses(
            x, [result.bboxes for result in rpn_results_list], samples
        )
        if self.extra_proposals is not None:
            jittered = self.extra_proposals(collect_ground_truth(samples, x[0].device))
            proposals = [boxes[valid] for boxes, valid in zip(*jittered, strict=True)]
            for name, value in self.compute_proposal_losses(x, proposals, samples).items():
                losses[f"extra_{name}"] = value * (self.extra_weight if "loss" in name else 1)
        return losses

    def compute_proposal_losses(self, x, proposals, samples):
        head = self.bbox_head
        sampling_results = []
        ious = []
        features = []
        for boxes, sample in zip(proposals, samples, strict=True):
            candidates = InstanceData(priors=boxes)
            assigned = self.bbox_assigner.assign(candidates, sample.gt_instances)
            sampled = self.bbox_sampler.sample(assigned, candidates, sample.gt_instances)
            sampling_results.append(sampled)
            ious.append(assigned.max_overlaps[torch.cat([sampled.pos_inds, sampled.neg_inds])])
        rois = bbox2roi([result.priors for result in sampling_results])
        with head.fc_cls.register_forward_pre_hook(lambda _, inputs: features.extend(inputs)):
            outputs = self._bbox_forward(x, rois)
        labels, *targets = head.get_targets(sampling_results, self.train_cfg)
        logits = apply_training_margins(head.fc_cls, outputs["cls_score"].float(), labels)
        losses = head.loss(logits, outputs["bbox_pred"].float(), rois, labels, *targets)
        if self.comb_head is not None:
            losses |= self.compute_comb_losses(features[0], labels, torch.cat(ious))
        return losses

    def compute_comb_losses(self, features, labels, ious):
        """Select the RoIs by boolean indexing, where mmsmile masks them."""
        head = self.comb_head
        is_accurate = ious >= head.iou_threshold
        if head.contrast_all:
            inputs = head(features), labels, is_accurate
        else:
            keep = is_accurate & (labels != self.bbox_head.num_classes)
            if head.skip_single_label:
                keep &= (labels != labels[:1]).any()
            inputs = head(features[keep]), labels[keep]
        if hasattr(head.loss_comb, "terms"):
            terms = head.loss_comb.terms(*inputs)
        else:
            terms = {"comb": head.loss_comb(*inputs)}
        head.update_schedule()
        return {f"loss_{name}": head.weight_factor * value for name, value in terms.items()}


class RPNHead(stock.RPNHead):
    def forward(self, maps):
        logits, deltas = super().forward(maps[: self.prior_generator.num_levels])
        return [level.float() for level in logits], [level.float() for level in deltas]


class RoIExtractor(stock.SingleRoIExtractor):
    def forward(self, maps, rois):
        with torch.autocast(rois.device.type, enabled=False):
            return super().forward([level.to(rois.dtype) for level in maps], rois)


class Modulator(FeatureModulator):
    def forward(self, maps, rois):
        return self.factor[:, None, None] * self.pool([self.project(m) for m in maps[:4]], rois)


def resize_positions(table, height, width):
    grid = table[:, 1:].unflatten(1, (14, 14)).permute(0, 3, 1, 2)
    if (height, width) != (14, 14):
        factors = (height + 0.1) / 14, (width + 0.1) / 14
        grid = F.interpolate(grid, scale_factor=factors, mode="bicubic")
    return grid.flatten(2).mT


class ViT(models.PyramidViT):
    def forward(self, images):
        patches = self.patch_embed(images)
        tokens = patches.flatten(2).mT + resize_positions(self.pos_embed, *patches.shape[2:])
        class_token = (self.cls_token + self.pos_embed[:, :1]).expand(len(images), -1, -1)
        tokens = torch.cat([class_token, tokens], dim=1)
        for block in self.blocks:
            tokens = block(tokens)
        grid = tokens[:, 1:].contiguous().unflatten(1, patches.shape[2:])
        return self.build_pyramid(grid.permute(0, 3, 1, 2))


class DecoderHead(models.DecoderBBoxHead):
    def forward(self, features):
        tokens = self.decoder_embed(self.norm(features.flatten(2).transpose(1, 2)))
        tokens = tokens + resize_positions(self.decoder_pos_embed, *features.shape[2:])
        for block in self.decoder_blocks:
            tokens = block(tokens)
        return stock.BBoxHead.forward(self, self.decoder_box_norm(tokens.mean(dim=1)))


# Each mmsmile class has the attributes and the weights of its counterpart.
COUNTERPARTS = {
    models.FewShotRCNN: stock.FasterRCNN,
    models.ImTED: stock.FasterRCNN,
    models.PyramidViT: ViT,
    models.LazyPreprocessor: stock.DetDataPreprocessor,
    models.NamedResNet: stock.ResNet,
    models.PyramidRPNHead: RPNHead,
    models.FewShotRoIHead: RoIHead,
    models.Float32RoIExtractor: RoIExtractor,
    models.DecoderBBoxHead: DecoderHead,
    models.BatchRandomSampler: RandomSampler,
    FeatureModulator: Modulator,
    CpuAwareLinear: nn.Linear,
    CpuAwareAttention: Attention,
}


def make_stock(detector: nn.Module) -> nn.Module:
    """Replace the classes of the detector's modules, in place."""
    for module in (*detector.modules(), detector.rpn_head.sampler, detector.roi_head.bbox_sampler):
        module.__class__ = COUNTERPARTS.get(type(module), type(module))
        if hasattr(module, "use_torchvision"):
            module.use_torchvision = True
    return detector


def remove_fast_paths(cfg: Config) -> None:
    """Remove, in place, the caches and the asynchronous logging."""
    cfg.default_hooks.runtime_info = dict(type="mmengine.RuntimeInfoHook")
    cfg.pop("feature_cache", None)
    cfg.train_dataloader.dataset.pop("recur", None)
