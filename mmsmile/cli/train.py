"""Train the base stage or the few-shot stage of a detector."""

from argparse import ArgumentParser, Namespace

from mmsmile.cli.arguments import add_config_arguments, add_override_argument
from mmsmile.utils.errors import UserError
from mmsmile.utils.garbage_collection import accelerate_imports


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `mmsmile train` to `parser`."""
    add_config_arguments(parser)
    parser.add_argument("--work-dir", help="output directory (default: under work_dirs)")
    existing_run = parser.add_mutually_exclusive_group()
    existing_run.add_argument(
        "--resume", action="store_true", help="resume the run in the work directory"
    )
    existing_run.add_argument(
        "--overwrite", action="store_true", help="replace that run if training succeeds"
    )
    parser.add_argument(
        "--all-stages", action="store_true", help="first train any unfinished earlier stages"
    )
    add_override_argument(
        parser,
        "--earlier-options",
        "config overrides for the earlier stages, same as earlier.KEY=VALUE",
    )
    parser.add_argument(
        "--amp", action="store_true", help="mixed precision: bfloat16, or float16 on an older GPU"
    )
    parser.add_argument(
        "--auto-scale-lr",
        action="store_true",
        help="scale the learning rate with the total batch size",
    )


def run_command(args: Namespace) -> None:
    """Run `mmsmile train` with the parsed `args`."""
    with accelerate_imports():
        from mmsmile.config.loading import load_config
        from mmsmile.config.options import parse_options
        from mmsmile.engine.training import train, train_all_stages

    if args.earlier_options and not args.all_stages:
        raise UserError("--earlier-options requires --all-stages.")
    flags = {"amp": args.amp, "auto_scale_lr.enable": args.auto_scale_lr}
    shared_options = {key: True for key, is_enabled in flags.items() if is_enabled}
    options = parse_options(args.cfg_options) | shared_options
    if args.work_dir:
        options["work_dir"] = args.work_dir
    cfg = load_config(args.config, options)
    if args.all_stages:
        earlier_options = parse_options(args.earlier_options) | shared_options
        train_all_stages(cfg, earlier_options, args.resume, args.overwrite)
    else:
        train(cfg, args.resume, args.overwrite)
