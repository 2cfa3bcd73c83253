"""Train and test the configs, splits, shots and seeds that a sweep file lists."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from mmsmile.cli.arguments import add_override_argument, parse_positive_integer
from mmsmile.utils.garbage_collection import accelerate_imports


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `mmsmile sweep` to `parser`."""
    parser.add_argument("file", type=Path, help="sweep file, such as configs/sweeps/voc.yaml")
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("work_dirs/sweeps"),
        help="output directory (default: %(default)s)",
    )
    add_override_argument(
        parser, "--cfg-options", "config overrides for every run, such as task.data_root=D"
    )
    add_override_argument(parser, "--earlier-options", "config overrides for their earlier stages")
    parser.add_argument(
        "--jobs",
        type=parse_positive_integer,
        help="concurrent runs (default: from the available GPUs, cores and memory)",
    )
    parser.add_argument(
        "--processes", type=parse_positive_integer, default=1, help="GPUs per run (default: 1)"
    )
    parser.add_argument(
        "--slurm",
        nargs="*",
        metavar="KEY=VALUE",
        help="submit to Slurm, with these submitit parameters",
    )
    parser.add_argument(
        "--dry-run", action="store_true", help="list the runs without starting them"
    )


def run_command(args: Namespace) -> None:
    """Run `mmsmile sweep` with the parsed `args`."""
    with accelerate_imports():
        from mmsmile.config.options import parse_options
        from mmsmile.experiments.sweep.launchers import LocalLauncher, SlurmLauncher
        from mmsmile.experiments.sweep.scheduler import Sweep
        from mmsmile.experiments.sweep.sweep_file import find_sweep

    options = parse_options(args.cfg_options)
    earlier_options = parse_options(args.earlier_options)
    sweep = Sweep(find_sweep(args.file), args.out, options, earlier_options, args.processes)
    if args.dry_run:
        pending_jobs = sweep.find_pending_jobs()
        for name, job in sweep.jobs.items():
            status = "pending" if name in pending_jobs else "done"
            print(f"{status:7}  {sweep.get_title(job)}")
        return
    if args.slurm is None:
        sweep.run_jobs(LocalLauncher(args.jobs, args.processes))
    else:
        parameters = parse_options(args.slurm)
        sweep.run_jobs(SlurmLauncher(args.jobs, args.processes, parameters, args.out / "slurm"))
    print(f"All runs are done. Next: mmsmile report {sweep.directory} --out report.html")
