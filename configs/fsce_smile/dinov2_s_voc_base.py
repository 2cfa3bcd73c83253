# The same run as this config's, in the same folder.
_base_ = "../tfa/dinov2_s_voc_base.py"
