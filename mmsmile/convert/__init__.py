"""Conversion of detectron2 and MMDetection checkpoints."""

from mmsmile.convert.importer import convert_checkpoint

__all__ = ["convert_checkpoint"]
