_base_ = "../_base_/dinov2_finetune_stage.py"

task = dict(benchmark="voc", split=1, shots=10, base_config="tfa/dinov2_s_voc_base.py")
frozen = ["neck", "rpn_head", "roi_head.bbox_head.shared_fcs"]
