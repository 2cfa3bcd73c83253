"""Detectors, classifiers and their components. Importing registers those in `__all__`."""

# ruff: noqa: E402

from mmsmile.ops import mmcv_adapter

# MMDetection imports the compiled ops of mmcv at import time, so the adapter must come first.
mmcv_adapter.install_mmcv_adapter()

from mmsmile.models.backbones.dinov2 import FrozenDINOv2
from mmsmile.models.backbones.resnet import NamedResNet
from mmsmile.models.backbones.vit import PyramidViT
from mmsmile.models.classification.classifier import RelationClassifier
from mmsmile.models.data_preprocessors.lazy_preprocessor import LazyPreprocessor
from mmsmile.models.dense_heads.center_rpn import CentreRPN
from mmsmile.models.dense_heads.rpn_head import PyramidRPNHead
from mmsmile.models.detectors.frozen_encoder import FrozenEncoderRCNN
from mmsmile.models.detectors.imted import ImTED
from mmsmile.models.detectors.rcnn import FewShotRCNN
from mmsmile.models.losses.contrastive import ContrastiveLoss
from mmsmile.models.losses.smile import SMILeLoss
from mmsmile.models.necks.dilated_neck import DilatedNeck
from mmsmile.models.necks.level_neck import LevelNeck
from mmsmile.models.roi_heads.bbox_heads.decoder_head import DecoderBBoxHead
from mmsmile.models.roi_heads.bbox_heads.probed_head import ProbedBBoxHead
from mmsmile.models.roi_heads.bbox_heads.prototype_head import PrototypeBBoxHead
from mmsmile.models.roi_heads.cls_predictors.cosine import CosineClassifier
from mmsmile.models.roi_heads.cls_predictors.cosine_margin import CosineMarginClassifier
from mmsmile.models.roi_heads.cls_predictors.etf import ETFClassifier
from mmsmile.models.roi_heads.comb_head import CombHead
from mmsmile.models.roi_heads.few_shot_roi_head import FewShotRoIHead
from mmsmile.models.roi_heads.memory import RoIMemory
from mmsmile.models.roi_heads.replay import Replay
from mmsmile.models.roi_heads.roi_extractors.area_pooling import AreaRoIExtractor
from mmsmile.models.roi_heads.roi_extractors.extractors import (
    EncoderRoIExtractor,
    Float32RoIExtractor,
)
from mmsmile.models.roi_heads.teacher import Teacher
from mmsmile.models.task_modules.batch_random_sampler import BatchRandomSampler
from mmsmile.models.task_modules.box_jitter import BoxJitter
from mmsmile.models.task_modules.feature_augmentation import FeatureWindows

__all__ = [
    "AreaRoIExtractor",
    "BatchRandomSampler",
    "BoxJitter",
    "CentreRPN",
    "CombHead",
    "ContrastiveLoss",
    "CosineClassifier",
    "CosineMarginClassifier",
    "DecoderBBoxHead",
    "DilatedNeck",
    "ETFClassifier",
    "EncoderRoIExtractor",
    "FeatureWindows",
    "FewShotRCNN",
    "FewShotRoIHead",
    "Float32RoIExtractor",
    "FrozenDINOv2",
    "FrozenEncoderRCNN",
    "ImTED",
    "LazyPreprocessor",
    "LevelNeck",
    "NamedResNet",
    "ProbedBBoxHead",
    "PrototypeBBoxHead",
    "PyramidRPNHead",
    "PyramidViT",
    "RelationClassifier",
    "Replay",
    "RoIMemory",
    "SMILeLoss",
    "Teacher",
]
