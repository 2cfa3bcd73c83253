"""Training loops."""

from itertools import chain, repeat
from typing import Any

from mmdet.registry import LOOPS
from mmengine.runner import BaseLoop, IterBasedTrainLoop

from mmsmile.engine.runner.dataloaders import copy_without_workers


@LOOPS.register_module()
class StreamTrainLoop(IterBasedTrainLoop):
    """An iteration-based loop that resumes by advancing its batch sampler.

    MMEngine's loop would load every skipped batch. This loop also starts the loader's workers only
    at the first step, so that they see the changes that `before_train` hooks make to the dataset.

    Args:
        runner: The runner.
        dataloader: The loader or its config. Its batch sampler must have a `first_step` attribute.
        *args: Passed to `IterBasedTrainLoop`.
        **kwargs: Passed to `IterBasedTrainLoop`.
    """

    dataloader: Any

    def __init__(self, runner: Any, dataloader: Any, *args: Any, **kwargs: Any) -> None:
        BaseLoop.__init__(self, runner, dataloader)
        loader = self.dataloader
        # The parent's constructor creates an iterator, which would start the workers.
        super().__init__(runner, copy_without_workers(loader), *args, **kwargs)
        self.dataloader = loader

    def run(self) -> Any:
        """Train from the current step, and return the model."""
        self.dataloader.batch_sampler.first_step = self.iter
        # The parent discards one item for each completed step.
        self.dataloader_iterator = chain(repeat(None, self.iter), self.dataloader)
        try:
            return super().run()
        finally:
            del self.dataloader_iterator  # It references the loader's workers.
