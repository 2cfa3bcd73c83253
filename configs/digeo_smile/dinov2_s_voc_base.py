# An alias: it shares its base config's run and work directory.
_base_ = "../digeo/dinov2_s_voc_base.py"
