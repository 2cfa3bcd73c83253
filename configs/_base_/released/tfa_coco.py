_base_ = "../../tfa/r101_coco_30shot.py"

task = dict(novel_config="_base_/released/tfa_coco_novel.py")
image_size = (1333, 800)
augment = dict(smallest_scale=0.8)
