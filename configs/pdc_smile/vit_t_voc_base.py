# An alias: it shares its base config's run and work directory.
_base_ = "../pdc/vit_t_voc_base.py"
