"""Times ViT-B inference, from image files to detections on the host."""

import torch
from torch.utils.data import DataLoader

from mmsmile.config.loading import load_config
from mmsmile.config.options import parse_options
from mmsmile.config.resolve import resolve_config
from mmsmile.engine.presets import apply_preset
from mmsmile.engine.runner.runner import FewShotRunner
from mmsmile.utils.devices import allow_tf32
from speed_rows.clock import BenchmarkContext, RoundClock
from speed_rows.stock import make_stock


def time_vit_inference(context: BenchmarkContext, config: str, preset: str | None = None) -> dict:
    """Return the `seconds` per image. The preset does not apply to the baseline."""
    options = {
        "task.data_root": str(context.data_root),
        "device": context.device,
        **parse_options(context.options),
    }
    cfg = resolve_config(load_config(config, options | {"work_dir": str(context.work_dir)}))
    cfg.update(log_level="WARNING")
    cfg.model.roi_head.update(comb_head=None)
    runner = FewShotRunner.from_cfg(cfg)
    runner.detector.init_weights()
    model = (
        make_stock(runner.detector)
        if context.is_baseline
        else apply_preset(runner.detector, preset)
    )
    on_gpu = context.device == "cuda"
    loader = runner.test_dataloader
    # With stock modules, batch padding would change the detections.
    batch_size = loader.batch_size if on_gpu and not context.is_baseline else 1
    batches = torch.arange(48 if on_gpu else 2).view(-1, batch_size).tolist()
    clock = RoundClock(context, len(batches))
    loader = DataLoader(
        loader.dataset,
        batch_sampler=batches * clock.round_count,
        num_workers=loader.num_workers * on_gpu,
        collate_fn=loader.collate_fn,
    )
    clock.start_round()
    with torch.no_grad(), allow_tf32():
        model.eval()
        for batch in loader:
            for sample in model.test_step(batch):
                sample.pred_instances.cpu()
            clock.end_step()
    return {"seconds": clock.seconds[-1] / batch_size}
