"""Tensor operators: box arithmetic, NMS, RoIAlign, attention and the mmcv adapter."""
