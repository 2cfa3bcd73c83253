# The same run as this config's, in the same folder.
_base_ = "../fsce/r101_coco_base.py"
