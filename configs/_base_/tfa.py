_base_ = "rcnn_finetune_stage.py"

frozen = ["backbone", "neck", "rpn_head", "roi_head.bbox_head.shared_fcs"]
schedule = dict(warmup=10)
optim_wrapper = dict(optimizer=dict(lr=0.001))
