"""A training step's operators and host synchronizations, which bound its speed on a GPU."""

import pytest
import torch
from graph_emulation import OperatorLog, is_synchronizing
from helpers import FEW_SHOT_CONFIG, SMALL_DINOV2, build_quick_options, build_rcnn_options
from mmengine.hooks import Hook
from model_helpers import build_model, compute_losses, make_batch
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.overrides import TorchFunctionMode

from mmsmile.config.loading import load_config
from mmsmile.config.resolve import resolve_config
from mmsmile.engine.training import build_training_runner


class HostReadCounter(TorchFunctionMode):
    """Counts `tolist` and `numpy` calls, which dispatch no operator on a CPU."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += getattr(function, "__name__", "") in ("tolist", "numpy")
        return function(*args, **(kwargs or {}))


class StepCounter(Hook):
    """Records the operators and the host reads of the last step, including its hooks."""

    priority = "HIGHEST"

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        if runner.iter == runner.max_iters - 1:
            self.log = OperatorLog().__enter__()
            self.reads = HostReadCounter().__enter__()

    def after_train_epoch(self, runner):
        if runner.iter == runner.max_iters:
            self.reads.__exit__(None, None, None)
            self.log.__exit__(None, None, None)


def count_step_operations(config, options, work_dir):
    """Return the numbers of synchronizations and of operators."""
    cfg = resolve_config(load_config(config, options))
    cfg.update(load_from=None, work_dir=str(work_dir), log_level="WARNING")
    cfg.default_hooks.checkpoint = None
    runner = build_training_runner(cfg)
    counter = StepCounter()
    runner.register_hook(counter)
    runner.train()
    calls = [(operator, arguments) for operator, arguments, _, _ in counter.log.calls]
    sync_count = counter.reads.count + sum(is_synchronizing(*call) for call in calls)
    return sync_count, sum(not operator.is_view for operator, _ in calls)


@pytest.mark.parametrize(
    ("name", "max_sync_count", "max_operator_count"),
    [("pdc", 2, 1300), ("fsce", 2, 850), ("fit", 6, 1200)],
)
def test_sync_and_operator_counts_are_bounded_and_independent_of_batch_size(
    name, max_sync_count, max_operator_count, scenes, tmp_path
):
    # Few images, so that the last step finds all its features in the cache.
    rcnn = build_rcnn_options(scenes, tmp_path) | {"task.shots": 1, "schedule.steps": 10}
    task = {key: value for key, value in rcnn.items() if key.startswith("task.")}
    task |= {"task.backbone": "dinov2_s", "task.stage": "finetune"}
    config, options = {
        "pdc": (FEW_SHOT_CONFIG, build_quick_options(scenes, tmp_path, epochs=2)),
        "fsce": ("fsce_smile/r101_voc_10shot.py", rcnn),
        "fit": ("fit/new_model.py", task | SMALL_DINOV2 | {"schedule.steps": 10}),
    }[name]
    sync_counts = {}
    operator_counts = {}
    for batch_size in (4, 8):
        batch_options = options | {"train_dataloader.batch_size": batch_size}
        counts = count_step_operations(config, batch_options, tmp_path / str(batch_size))
        sync_counts[batch_size], operator_counts[batch_size] = counts
    assert sync_counts[8] <= sync_counts[4] <= max_sync_count
    assert operator_counts[8] <= operator_counts[4] <= max_operator_count


def test_training_step_reads_no_tensor_values():
    """Fake tensors have shapes only."""
    model = build_model()
    batch = make_batch([(7, (5, 5, 60, 70))], [])
    with FakeTensorMode(allow_non_fake_inputs=True):
        total, losses = model.parse_losses(compute_losses(model, batch))
        gradients = torch.autograd.grad(total, list(model.parameters()))
    assert all(isinstance(item, FakeTensor) for item in (losses["extra_loss_inter"], *gradients))
