_base_ = "../_base_/tfa.py"

task = dict(benchmark="voc", split=1, shots=10, base_config="tfa/r101_voc_base.py")
image_size = (800, 600)
split2_drops = dict(per_shots=dict(k1=[3500], k2=[7000], k3=[10500], k5=[17500], default=[35000]))
schedule = dict(
    steps=dict(per_shots=dict(k1=4000, k2=8000, k3=12000, k5=20000, default=40000)),
    drops=dict(
        per_split=dict(
            voc_split2="$split2_drops",
            default=dict(
                per_shots=dict(k1=[3000], k2=[7000], k3=[11000], k5=[18000], default=[36000])
            ),
        )
    ),
    warmup=dict(
        _delete_=True,
        per_split=dict(voc_split2=0, default=dict(per_shots=dict(k1=0, k2=0, default=10))),
    ),
)
optim_wrapper = dict(
    optimizer=dict(lr=dict(_delete_=True, per_split=dict(voc_split2=0.005, default=0.001)))
)
