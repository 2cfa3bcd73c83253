# Half of CUB's species, sized for a CPU.
_base_ = "cub.py"

task = dict(dataset="cub100", data_root="data/cub100")
image_size = 48
episode = dict(queries=3)
schedule = dict(steps=6000, halve_every=2000)
# For unsupervised training. Color separates the species, so color jitter is weak.
model = dict(views=2, jitter=(0.3, 0.02), centred=True)
amp = "native"
