_base_ = "../tfa/r101_voc_base.py"

# The same run, in the same folder.
task = dict(name="tfa/r101_voc_base")
