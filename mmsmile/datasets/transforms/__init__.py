"""Data transforms in MMDetection's `TRANSFORMS` registry."""

from mmsmile.ops.mmcv_adapter import install_mmcv_adapter

# MMDetection's datasets import mmcv's compiled operators as they load.
install_mmcv_adapter()
