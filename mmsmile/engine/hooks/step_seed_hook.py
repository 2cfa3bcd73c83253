"""Seeds the random number generators before each training step."""

from typing import Any

import numpy as np
import torch
from mmdet.registry import HOOKS
from mmengine.hooks import Hook
from mmengine.runner import Runner


@HOOKS.register_module()
class StepSeedHook(Hook):
    """Seeds PyTorch from the run's seed, the rank and the step.

    MMEngine gives every rank the same random sequence, and restarts it when a run resumes.
    """

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        """Seed the CPU generator and the current GPU's generator."""
        seed_sequence = np.random.SeedSequence([runner.seed, runner.rank, runner.iter])
        seed = int(seed_sequence.generate_state(1)[0])
        torch.default_generator.manual_seed(seed)
        if torch.cuda.is_available():
            torch.cuda.manual_seed(seed)
