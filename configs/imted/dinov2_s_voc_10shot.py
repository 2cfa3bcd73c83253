# Plain fine-tuning of both heads. The other methods on this encoder add their modules to it.
_base_ = "../_base_/dinov2_finetune_stage.py"

task = dict(benchmark="voc", split=1, shots=10, base_config="tfa/dinov2_s_voc_base.py")
