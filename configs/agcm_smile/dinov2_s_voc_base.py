# An alias: it shares its base config's run and work directory.
_base_ = "../tfa/dinov2_s_voc_base.py"
