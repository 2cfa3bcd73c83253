default_scope = "mmdet"
# The training seed. Shot sampling uses `task.seed`.
randomness = dict(seed=0)
env_cfg = dict(
    mp_cfg=dict(mp_start_method="fork", opencv_num_threads=0), dist_cfg=dict(backend="nccl")
)
default_hooks = dict(
    logger=dict(type="LoggerHook", interval=50),
    checkpoint=dict(type="CheckpointHook", interval=1, max_keep_ckpts=2),
    step_seed=dict(type="StepSeedHook"),
    finite_loss=dict(type="FiniteLossHook"),
    class_counts=dict(type="ClassCountsHook"),
    shared_buffers=dict(type="SharedBuffersHook"),
)
log_processor = dict(window_size=50)
log_level = "INFO"
