"""Construction of the runner's data loaders, and shutdown of their workers."""

import copy
from typing import Any

from mmengine.runner import BaseLoop, Runner
from torch.utils.data import DataLoader

from mmsmile.config.standard_settings import EPOCH_SAMPLER, get_type_name
from mmsmile.utils.errors import UserError


def build_dataloader(dataloader: Any, *args: Any, **kwargs: Any) -> DataLoader[Any]:
    """Build a data loader, passing `num_batch_per_epoch` to an `EpochBatchSampler`.

    MMEngine would instead index the dataset as if it had that many batches.

    Args:
        dataloader: The loader's config, or a loader.
        *args: Passed to `Runner.build_dataloader`.
        **kwargs: Passed to `Runner.build_dataloader`.

    Returns:
        The loader. It has no workers if the dataset caches its samples in memory.

    Raises:
        UserError: If, with another batch sampler, `num_batch_per_epoch` exceeds the dataset.
    """
    step_count = None
    if isinstance(dataloader, dict):
        dataloader = copy.copy(dataloader)
        if get_type_name(dataloader.get("batch_sampler")) == EPOCH_SAMPLER:
            dataloader["batch_sampler"] = {
                **dataloader["batch_sampler"],
                "step_count": dataloader.pop("num_batch_per_epoch", None),
            }
        step_count = dataloader.get("num_batch_per_epoch")
    loader = Runner.build_dataloader(dataloader, *args, **kwargs)
    if step_count and len(loader.dataset) > len(loader.dataset._dataset):
        raise UserError(
            f"train_dataloader.num_batch_per_epoch={step_count} needs {len(loader.dataset)} "
            f"samples, and the dataset has {len(loader.dataset._dataset)}."
        )
    sample_cache = getattr(loader.dataset, "sample_cache", None)
    if sample_cache and sample_cache.in_memory:
        # Each worker would cache the samples, and copy them to the main process at every step.
        loader.num_workers = 0
    return loader


def copy_without_workers(loader: DataLoader[Any]) -> DataLoader[Any]:
    """Create a loader that yields the same batches in the main process.

    Args:
        loader: A loader with automatic batching.

    Returns:
        A loader that shares the dataset, the batch sampler and the collate function of `loader`.
    """
    return DataLoader(
        loader.dataset, batch_sampler=loader.batch_sampler, collate_fn=loader.collate_fn
    )


def stop_persistent_workers(loop: BaseLoop) -> None:
    """Release a loop's loader, which stops its persistent workers.

    If the cyclic garbage collector frees the loader instead, each worker takes five seconds to
    stop. The loop keeps an equivalent loader without workers.

    Args:
        loop: A loop that has finished or failed.
    """
    if loop.dataloader.persistent_workers:
        loop.dataloader = copy_without_workers(loop.dataloader)
