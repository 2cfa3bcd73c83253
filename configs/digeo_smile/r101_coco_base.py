# An alias: it shares its base config's run and work directory.
_base_ = "../digeo/r101_coco_base.py"
