"""MMEngine's runner, with frozen modules, safe and strict checkpoints, and exact resuming."""

import copy
import itertools
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.dist import master_only
from mmengine.logging import MMLogger
from mmengine.model import is_model_wrapper
from mmengine.optim import OptimWrapper
from mmengine.runner import BaseLoop, Runner
from torch import nn

from mmsmile.config.build import build_detector, report_build_errors
from mmsmile.config.standard_settings import get_type_name, require_supported_settings
from mmsmile.config.warmup import resolve_warmup
from mmsmile.datasets.tasks.parsing import parse_task
from mmsmile.engine.checkpoint import Checkpoint, save_checkpoint
from mmsmile.engine.hooks.checkpoint_hook import AtomicCheckpointHook
from mmsmile.engine.hooks.gpu_setup_hook import GpuSetupHook
from mmsmile.engine.hooks.loss_hooks import AsyncRuntimeInfoHook
from mmsmile.engine.optimizers.parameter_groups import check_paramwise_cfg
from mmsmile.engine.runner.checkpoint_state import collect_training_state
from mmsmile.engine.runner.dataloaders import build_dataloader, stop_persistent_workers
from mmsmile.engine.runner.distributed import configure_distributed
from mmsmile.engine.runner.initial_weights import load_initial_weights
from mmsmile.engine.runner.log_filters import is_relevant_record, is_warning_or_error
from mmsmile.engine.runner.resume import can_resume, restore_training_state
from mmsmile.models import FewShotRCNN
from mmsmile.models.feature_cache.cache import FeatureCache
from mmsmile.models.weights.loading import force_weights_only_load
from mmsmile.models.weights.pretrained import record_pretrained_files
from mmsmile.utils.devices import choose_device
from mmsmile.utils.errors import UserError, build_unknown_name_error, format_items
from mmsmile.utils.filenames import get_last_checkpoint
from mmsmile.utils.hashing import digest_file
from mmsmile.utils.setup_env import register_all_modules

_RUN_NUMBERS = itertools.count(1)


class FewShotRunner(Runner):
    """The runner for detectors and classifiers. Build it with `from_cfg`.

    Args:
        **kwargs: Passed to `Runner`.

    Attributes:
        task: The parsed `cfg.task`.
        base_model: The `path`, `sha256` and provenance of `load_from`, or None.
        pretrained: The `source` and `sha256` of the first stage's pretrained weights, or None.
        stage_identity: The digests of the inputs that determine this stage's weights, from
            `StageInputs.get_identity`.
        extra_meta: Additional entries for each checkpoint's `meta`, such as the method's name.
        curve: The step and the metrics of each validation so far.
        training_images: The digests of the training images of this stage and the earlier ones.
    """

    build_dataloader = staticmethod(build_dataloader)

    def __init__(self, **kwargs: Any) -> None:
        # MMEngine names a run by its start time in seconds, and equal names share a log file.
        name = kwargs.pop("experiment_name", None) or f"run{next(_RUN_NUMBERS)}"
        super().__init__(**kwargs, experiment_name=name)
        self.task = parse_task(self.cfg.task)
        self.base_model: dict[str, str] | None = None
        self.pretrained: dict[str, str | None] | None = None
        self.stage_identity: dict[str, str] = {}
        self.extra_meta: dict[str, str] = {}
        self.curve: list[dict[str, float]] = []
        self.training_images: set[str] = set()
        self._tested_checkpoint: Checkpoint | None = None
        self.register_hook(GpuSetupHook())
        self._console_handler.removeFilter(is_warning_or_error)

    @classmethod
    def from_cfg(cls, cfg: Config) -> "FewShotRunner":
        """Build a runner.

        Args:
            cfg: The resolved config, which is not modified.

        Returns:
            The runner, with its model built but its weights not yet initialized.
        """
        register_all_modules()
        require_supported_settings(cfg)
        cfg = copy.deepcopy(cfg)
        # MMEngine formats the config three times for the log, which takes half a second.
        vars(cfg)["_format_python_code"] = False
        configure_distributed(cfg)
        if cfg.get("intensity_scale"):
            for split in ("train", "val", "test"):
                dataset_cfg = (cfg.get(f"{split}_dataloader") or {}).get("dataset", {})
                if "task" in dataset_cfg:
                    dataset_cfg["intensity_scale"] = cfg.intensity_scale
        return super().from_cfg(cfg)

    @property
    def detector(self) -> nn.Module:
        """The detector or the classifier, without its distributed wrapper."""
        return self.model.module if is_model_wrapper(self.model) else self.model

    @property
    def device(self) -> str:
        """The device type: "cpu" or "cuda"."""
        return choose_device(self.cfg.get("device"))

    def wrap_model(self, model_wrapper_cfg: Any, model: nn.Module) -> nn.Module:
        """Move the model to the config's `device`. MMEngine would use any visible GPU."""
        if self.distributed:
            return super().wrap_model(model_wrapper_cfg, model)
        return model.to(self.device)

    def build_logger(self, *args: Any, **kwargs: Any) -> MMLogger:
        """Build the logger. Until `__init__` returns, `INFO` records go only to the log file."""
        logger = super().build_logger(*args, **kwargs)
        logger.addFilter(is_relevant_record)
        self._console_handler = logger.handlers[0]
        self._console_handler.addFilter(is_warning_or_error)
        return logger

    def register_hook(self, hook: Any, priority: Any = None) -> None:
        """Register a hook, replacing `CheckpointHook` and `RuntimeInfoHook` with subclasses."""
        if isinstance(hook, dict) and get_type_name(hook) == "CheckpointHook":
            hook = {**hook, "type": AtomicCheckpointHook}
        elif hook == {"type": "RuntimeInfoHook"}:
            hook = AsyncRuntimeInfoHook()
        with report_build_errors("hooks"):
            super().register_hook(hook, priority)

    def dump_config(self) -> None:
        """Write nothing. `WorkDirHook` saves the unresolved config, which accepts task options."""

    def build_model(self, model: Any) -> nn.Module:
        """Build the model with its feature cache, and freeze the modules in `cfg.frozen`.

        Frozen modules get no gradients, but stay in training mode.
        """
        detector = build_detector(model)
        modules = dict(detector.named_modules())
        frozen_names = self.cfg.get("frozen") or []
        if isinstance(frozen_names, str):
            frozen_names = [frozen_names]
        for name in frozen_names:
            if name not in modules:
                raise build_unknown_name_error("module in `frozen`", name, modules)
            modules[name].requires_grad_(False)
        cache_cfg = self.cfg.get("feature_cache") or {}
        # A test processes each image once, so only a directory shared with other runs saves work.
        if cache_cfg and ("train_dataloader" in self.cfg or cache_cfg.get("folder")):
            if not isinstance(detector, FewShotRCNN):
                raise UserError("feature_cache is for the dinov2_s and the Faster R-CNN configs.")
            with report_build_errors("feature_cache"):
                detector.feature_cache = FeatureCache(
                    **cache_cfg, spill_directory=self.work_dir, use_gpu=self.device == "cuda"
                )
        return detector

    def build_train_loop(self, loop: Any) -> BaseLoop:
        """Build the training loop, reporting an invalid config as a `UserError`."""
        with report_build_errors("train_cfg or train_dataloader"):
            return super().build_train_loop(loop)

    def build_test_loop(self, loop: Any) -> BaseLoop:
        """Build the test loop, reporting an invalid config as a `UserError`."""
        with report_build_errors("test_cfg, test_dataloader or test_evaluator"):
            return super().build_test_loop(loop)

    def build_optim_wrapper(self, optim_wrapper: Any) -> Any:
        """Build the optimizer wrapper, rejecting `paramwise_cfg` keys that have no effect."""
        with report_build_errors("optim_wrapper"):
            if isinstance(optim_wrapper, dict) and "optimizer" in optim_wrapper:
                constructor = optim_wrapper.get("constructor", "Default")
                if constructor in ("Default", "DefaultOptimWrapperConstructor"):
                    paramwise_cfg = optim_wrapper.get("paramwise_cfg") or {}
                    check_paramwise_cfg(paramwise_cfg, optim_wrapper["optimizer"], self.detector)
            return super().build_optim_wrapper(optim_wrapper)

    def build_param_scheduler(self, scheduler: Any) -> Any:
        """Build the schedulers, after resolving the warmup length against the run's length."""
        with report_build_errors("param_scheduler"):
            if isinstance(scheduler, list):
                epoch_length = len(self.train_dataloader)
                scheduler = resolve_warmup(scheduler, epoch_length, self.max_iters)
            return super().build_param_scheduler(scheduler)

    def scale_lr(self, optim_wrapper: OptimWrapper, auto_scale_lr: Any = None) -> None:
        """Scale the learning rate by the batch size, including gradient accumulation."""
        if auto_scale_lr and "base_batch_size" in auto_scale_lr:
            base_batch_size = auto_scale_lr["base_batch_size"] / optim_wrapper._accumulative_counts
            auto_scale_lr = {**auto_scale_lr, "base_batch_size": base_batch_size}
        elif auto_scale_lr and auto_scale_lr.get("enable"):
            raise UserError("--auto-scale-lr needs auto_scale_lr.base_batch_size in the config.")
        super().scale_lr(optim_wrapper, auto_scale_lr)

    def train(self) -> nn.Module:
        """Train, then close the feature cache and stop the loader workers, even after an error."""
        try:
            return super().train()
        finally:
            cache = getattr(self.detector, "feature_cache", None)
            if cache:
                cache.close()
            for loop in (self._train_loop, self._val_loop):
                if isinstance(loop, BaseLoop):
                    stop_persistent_workers(loop)

    def test_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Run the test loop.

        Args:
            checkpoint: The checkpoint whose weights the caller has loaded. It is passed to the
                `after_load_checkpoint` hooks, after `before_run`.
        """
        self._tested_checkpoint = checkpoint
        self.test()

    @master_only
    def save_checkpoint(
        self,
        out_dir: str,
        filename: str,
        file_client_args: Any = None,
        save_optimizer: bool = True,
        meta: dict[str, Any] | None = None,
        **_: Any,
    ) -> None:
        """Save a checkpoint atomically in mmsmile's format, unless a parameter is not finite."""
        non_finite_names = [
            name
            for name, parameter in self.detector.named_parameters()
            if not parameter.isfinite().all()
        ]
        if non_finite_names:
            raise UserError(
                f"A gradient was not finite, so {filename} was not saved. Non-finite parameters: "
                f"{format_items(non_finite_names, 3)}. Lower the learning rate."
            )
        checkpoint = collect_training_state(self, save_optimizer, meta or {})
        save_checkpoint(Path(out_dir, filename), checkpoint)

    def _init_model_weights(self) -> None:
        # A resumed run needs neither the pretrained weights nor a network to download them.
        if not can_resume(self.cfg):
            with force_weights_only_load(), record_pretrained_files() as files:
                super()._init_model_weights()
            for source, path in files.items():
                self.pretrained = {"source": source, "sha256": digest_file(path)}

    def load_or_resume(self) -> None:
        """Resume from the work directory's last checkpoint, or else load the initial weights.

        MMEngine would resume from `load_from`, which in a fine-tuning stage is the base model.
        """
        if self._tested_checkpoint is not None:
            self.call_hook("after_load_checkpoint", checkpoint=self._tested_checkpoint)
            return
        self._resume = can_resume(self.cfg)
        if self._resume:
            restore_training_state(self, get_last_checkpoint(Path(self.work_dir)))
            return
        if self.cfg.get("resume"):
            self.logger.info(f"{self.work_dir} has no checkpoint to resume. Starting at step 0.")
        if self._load_from:
            novel_path = Path(self.cfg.novel_from) if self.cfg.get("novel_from") else None
            load_initial_weights(self, Path(self._load_from), novel_path)
