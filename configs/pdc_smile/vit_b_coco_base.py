# An alias: it shares its base config's run and work directory.
_base_ = "../pdc/vit_b_coco_base.py"
