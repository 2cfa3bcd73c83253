_base_ = "dinov2_s_voc_base.py"

task = dict(shots=10, base_config="digeo/dinov2_s_voc_base.py")
frozen = ["neck"]
model = dict(
    pretrained=None,
    roi_head=dict(teacher=dict(type="Teacher", share=0.5), classifier=dict(learn_frame=True)),
)
schedule = dict(steps=1000)
optim_wrapper = dict(optimizer=dict(lr=1e-3))
