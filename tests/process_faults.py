"""Runs an `mmsmile` command in subprocesses, and injects a fault into one of them."""

import errno
import itertools
import multiprocessing
import os
import resource
import signal
import socket
import sys
from pathlib import Path

# Each run forks from one preloaded server process, which saves five seconds of imports.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    ["mmsmile.engine.training", "mmsmile.engine.testing", "mmsmile.cli", "torch._dynamo"]
)
PROCESS_TIMEOUT_SECONDS = 120


def find_free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def run_command(arguments, log_directory, inject_fault=None, call_number=0, world_size=1):
    """Return each rank's exit code and stderr. The last rank calls `inject_fault(call_number)`."""
    arguments = [str(argument) for argument in arguments]
    port = find_free_port()
    log_paths = [log_directory / f"stderr{rank}.txt" for rank in range(world_size)]
    processes = []
    for rank, log_path in enumerate(log_paths):
        environment = {}
        if world_size > 1:
            environment = {
                "MASTER_ADDR": "127.0.0.1",
                "MASTER_PORT": port,
                "RANK": rank,
                "LOCAL_RANK": rank,
                "WORLD_SIZE": world_size,
            }
        rank_fault = inject_fault if rank == world_size - 1 else None
        process = CONTEXT.Process(
            target=_run_rank, args=(arguments, environment, log_path, rank_fault, call_number)
        )
        process.start()
        processes.append(process)
    try:
        for process in processes:
            process.join(PROCESS_TIMEOUT_SECONDS)
        return [
            (process.exitcode, log_path.read_text())
            for process, log_path in zip(processes, log_paths, strict=True)
        ]
    finally:
        for process in processes:
            process.kill()


def _run_rank(arguments, environment, log_path, inject_fault, call_number):
    import torch

    from mmsmile.cli import main
    from mmsmile.utils.error_handling import FRAMEWORK_PACKAGES

    # The injected faults simulate system failures, not errors in a user's module.
    FRAMEWORK_PACKAGES.add(__name__)
    torch.set_num_threads(1)
    os.environ.update({key: str(value) for key, value in environment.items()})
    os.dup2(os.open(log_path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
    if inject_fault:
        inject_fault(call_number)
    sys.exit(main(arguments))


def _replace_call(target, name, call_number, replacement, is_counted=lambda *_: True):
    """Redirect call `call_number` (from 1) of `target.name` to `replacement(original, *args)`."""
    original = getattr(target, name)
    call_numbers = itertools.count(1)

    def count_call(*args, **kwargs):
        if is_counted(*args) and next(call_numbers) == call_number:
            return replacement(original, *args)
        return original(*args, **kwargs)

    setattr(target, name, count_call)


def _kill_process(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def _replace_parse_losses(step, replacement):
    from mmengine.model import BaseModel

    _replace_call(BaseModel, "parse_losses", step, replacement)


def kill_in_step(step):
    _replace_parse_losses(step, _kill_process)


def interrupt_in_step(step):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    _replace_parse_losses(step, lambda *_: signal.raise_signal(signal.SIGINT))


def inject_nan_loss(step):
    def parse_with_nan_loss(parse_losses, model, losses):
        return parse_losses(model, losses | {"loss_cls": losses["loss_cls"] * float("nan")})

    _replace_parse_losses(step, parse_with_nan_loss)


def inject_nan_gradient(step):
    def parse_with_nan_gradient(parse_losses, model, losses):
        losses["loss_cls"].register_hook(lambda gradient: gradient * float("nan"))
        return parse_losses(model, losses)

    _replace_parse_losses(step, parse_with_nan_gradient)


def kill_in_save(call_number):
    import torch

    def save_half_and_kill(save, content, file):
        save(content, file)
        file.truncate(file.tell() // 2)
        _kill_process()

    _replace_call(torch, "save", call_number, save_half_and_kill)


def _is_checkpoint_rename(source, target):
    return target.suffix == ".pth" or target.name == "last_checkpoint"


def kill_before_rename(call_number):
    _replace_call(Path, "replace", call_number, _kill_process, _is_checkpoint_rename)


def kill_after_rename(call_number):
    def rename_and_kill(replace, source, target):
        replace(source, target)
        _kill_process()

    _replace_call(Path, "replace", call_number, rename_and_kill, _is_checkpoint_rename)


def inject_full_disk_in_save(call_number):
    """Limit the file size, so that the operating system fails a write partway."""
    import torch

    def save_with_size_limit(save, content, file):
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))
        save(content, file)

    _replace_call(torch, "save", call_number, save_with_size_limit)


def inject_full_disk_in_log(call_number):
    from mmengine.visualization import LocalVisBackend

    def raise_no_space(_, backend, values, path, *__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), path)

    _replace_call(LocalVisBackend, "_dump", call_number, raise_no_space)
