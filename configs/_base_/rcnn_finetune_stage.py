_base_ = "rcnn_base_stage.py"

task = dict(stage="finetune", seed=0)
augment = dict(smallest_scale=1.0)
# With flips as the only augmentation, the frozen forward pass is cached.
train_dataloader = dict(dataset=dict(recur=True))
feature_cache = dict(memory_gb=2, disk_gb=30, folder=None, gpu_share=0.4)
model = dict(
    pretrained=None,
    roi_head=dict(
        classifier=dict(type="CosineClassifier", scale=20),
        # Initializes the novel classes' weights. All others come from the base model.
        bbox_head=dict(
            init_cfg=dict(
                type="Normal", std=0.01, override=[dict(name="fc_cls"), dict(name="fc_reg")]
            )
        ),
    ),
)
# A cosine classifier has no bias.
head_growth = dict(keep_regressor=True, discard=["roi_head.bbox_head.fc_cls.bias"])
