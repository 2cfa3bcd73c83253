"""Times training episodes at the papers' size, through the runner, on the images of cub100."""

import tarfile
from itertools import islice

from mmsmile.engine.training import build_training_runner
from speed_rows.clock import BenchmarkContext, RoundClock
from speed_rows.plain_episodes import DecodingDataset, make_plain
from speed_rows.steps import build_config, train_on_batches


def time_episode(context: BenchmarkContext, config: str) -> dict:
    with tarfile.open(context.data_root / "classification/cub100.tar.xz") as archive:
        archive.extractall(context.work_dir, filter="data")
    cfg = build_config(config, context, {"task.data_root": str(context.work_dir / "cub100")})
    if context.is_baseline:
        cfg.default_hooks.runtime_info = dict(type="mmengine.RuntimeInfoHook")
        # With a GPU, workers decode while it computes.
        cfg.train_dataloader.num_workers = 4 * (context.device == "cuda")
    runner = build_training_runner(cfg)
    if context.is_baseline:
        make_plain(runner.detector)
        runner.train_dataloader.dataset.__class__ = DecodingDataset
    episode_count = 3 if context.device == "cpu" else 200
    batches = list(islice(runner.train_dataloader.batch_sampler, episode_count))
    clock = RoundClock(context, episode_count)
    train_on_batches(runner, batches, clock)
    # Later steps drift apart by rounding, which Adam's first updates magnify.
    first_loss = runner.message_hub.get_scalar("train/loss").data[0][0]
    return {"seconds": clock.seconds[-1], "value": float(first_loss)}
