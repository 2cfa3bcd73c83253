"""A wrapper of torchrun that prints one error message instead of a traceback per process."""

import logging
import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from torch.distributed import DistError, run
from torch.distributed.elastic.multiprocessing import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.elastic.rendezvous import RendezvousError

from mmsmile.utils.error_handling import FIRST_FAILURE_ENV_VAR, run_with_error_handling
from mmsmile.utils.errors import UserError


def launch_processes(failure_marker_path: Path) -> None:
    """Run torchrun with the arguments in `sys.argv`.

    Args:
        failure_marker_path: The file that the first failing process creates, so that later
            failures print nothing.

    Raises:
        UserError: If the rendezvous or a process fails.
    """
    try:
        run.run(run.parse_args(None))
    except SignalException as error:
        raise KeyboardInterrupt from error
    except (DistError, RendezvousError) as error:
        raise UserError(f"The rendezvous at MASTER_ADDR and PORT failed: {error}") from error
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        if failure.exitcode > 0:
            raise UserError(f"Process {rank} failed, and the others were stopped.") from error
        # Another rank may have reported the lost connection, but only the launcher has the signal.
        failure_marker_path.unlink(missing_ok=True)
        raise UserError(
            f"Process {rank} was killed by {failure.signal_name()}, and the others were stopped. "
            "SIGKILL often means that the machine is out of memory. --resume continues a training "
            "run."
        ) from error


if __name__ == "__main__":
    logging.disable(logging.ERROR)
    with TemporaryDirectory() as temporary_directory:
        marker_path = Path(temporary_directory, "failed")
        os.environ[FIRST_FAILURE_ENV_VAR] = str(marker_path)
        sys.exit(run_with_error_handling(lambda: launch_processes(marker_path)))
