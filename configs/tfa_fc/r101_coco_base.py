# The same run as this config's, in the same folder.
_base_ = "../tfa/r101_coco_base.py"
