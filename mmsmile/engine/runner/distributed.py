"""The process group of a torchrun launch: NCCL on GPUs, and Gloo on CPUs."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from mmengine.config import Config
from mmengine.dist import get_world_size, init_dist
from torch import distributed

from mmsmile.utils.errors import UserError


@contextmanager
def join_process_group(cfg: Config) -> Iterator[None]:
    """Join torchrun's process group for the duration of the block.

    This has no effect outside torchrun, or if the group is already initialized.

    Args:
        cfg: Provides `device` and `env_cfg.dist_cfg`.

    Raises:
        UserError: If there are fewer GPUs than processes, or communication with a process fails.
    """
    if "LOCAL_RANK" not in os.environ or distributed.is_initialized():
        yield
        return
    if torch.cuda.is_available():
        _init_gpu_process_group(cfg)
    else:
        # MMEngine's initialization assumes a GPU.
        distributed.init_process_group("gloo")
    try:
        yield
        # A process can abort if it exits while Gloo's threads still reference its last collective.
        distributed.barrier()
    except RuntimeError as error:
        # Gloo's errors have no dedicated class.
        if isinstance(error, distributed.DistError) or "gloo" in str(error):
            raise UserError(f"Lost the connection to another process: {error}") from error
        raise
    # Skipped after an error: it would wait for the other ranks, which torchrun terminates.
    distributed.destroy_process_group()


def _init_gpu_process_group(cfg: Config) -> None:
    if cfg.get("device") == "cpu":
        raise UserError(
            "For several processes with device=cpu, set CUDA_VISIBLE_DEVICES to the empty string."
        )
    process_count = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    gpu_count = torch.cuda.device_count()
    if process_count > gpu_count:
        raise UserError(
            f"{process_count} processes need as many GPUs, and this machine has {gpu_count}. "
            "To run on the CPU, set CUDA_VISIBLE_DEVICES to the empty string."
        )
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    init_dist("pytorch", device_id=device, **cfg.get("env_cfg", {}).get("dist_cfg", {}))


def configure_distributed(cfg: Config) -> None:
    """Set the batch size per process, the launcher, and BatchNorm synchronization or DDP options.

    Args:
        cfg: The resolved config, modified in place.

    Raises:
        UserError: If `total_batch_size` is not divisible by the number of processes.
    """
    world_size = get_world_size()
    loader_cfg = cfg.get("train_dataloader", {})
    total_batch_size = loader_cfg.pop("total_batch_size", None)
    if total_batch_size:
        if "batch_size" not in loader_cfg and total_batch_size % world_size:
            raise UserError(
                f"train_dataloader.total_batch_size={total_batch_size} is not divisible by the "
                f"number of processes, {world_size}. Set it to a multiple of {world_size}."
            )
        loader_cfg.setdefault("batch_size", total_batch_size // world_size)
    if not distributed.is_initialized():
        return
    cfg.launcher = "pytorch"
    # Every rank would print these warnings about MMEngine's defaults.
    warnings.filterwarnings("ignore", r"Setting \w+_NUM_THREADS|`broadcast_buffers` is deprecated")
    if torch.cuda.is_available():
        # A classifier that tests with an episode's batch statistics must not mix in other ranks'.
        cfg.setdefault("sync_bn", None if cfg.model.get("batch_statistics") else "torch")
    else:
        cfg.model_wrapper_cfg = {
            "broadcast_buffers": False,
            "find_unused_parameters": cfg.get("find_unused_parameters", False),
            **cfg.get("model_wrapper_cfg", {}),
            "device_ids": None,
        }
