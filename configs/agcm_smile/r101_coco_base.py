_base_ = "../fsce/r101_coco_base.py"

# The same run, in the same folder.
task = dict(name="fsce/r101_coco_base")
