"""Passes the number of training boxes of each class to the model."""

import torch
from mmdet.registry import HOOKS
from mmengine.hooks import Hook
from mmengine.runner import Runner


@HOOKS.register_module()
class ClassCountsHook(Hook):
    """Passes the (classes,) box counts to each submodule that has a `set_class_counts` method."""

    def before_train(self, runner: Runner) -> None:
        """Count the training set's boxes, and pass the counts on."""
        for module in runner.model.modules():
            if hasattr(module, "set_class_counts"):
                counts = torch.from_numpy(runner.train_dataloader.dataset.box_counts.sum(axis=0))
                module.set_class_counts(counts)
