_base_ = "../_base_/agcm.py"

task = dict(benchmark="coco", shots=30, base_config="fsce/r101_coco_base.py")
image_size = (1333, 764)
train_dataloader = dict(total_batch_size=8)
auto_scale_lr = dict(base_batch_size=8)
