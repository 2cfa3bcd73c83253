"""Times each workload and its baseline, and prints a Markdown table of the ratios."""

import json
import math
import sys
from argparse import SUPPRESS, ArgumentParser, Namespace
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

from measure import run_python
from speed_rows.clock import BenchmarkContext, get_peak_gb

PDC = "pdc_smile/vit_b_voc_10shot.py"


@dataclass(frozen=True)
class Row:
    """A table row. `workload` is a module in `speed_rows`, a function in it, and its arguments."""

    title: str
    workload: tuple
    cpu_target: str = ""
    gpu_target: str = ""
    has_baseline: bool = True


def build_finetuning_row(method: str, title: str, *targets: str) -> Row:
    workload = "training", "time_faster_rcnn_step", f"{method}/r101_voc_10shot.py"
    return Row(f"{title}, a step of 16 images", workload, *targets)


ROWS = {
    "loss_1024": Row("`SMILeLoss`, 1,024 RoIs", ("loss", "time_smile_loss", 1024), "15×"),
    "loss_4096": Row("`SMILeLoss`, 4,096 RoIs", ("loss", "time_smile_loss", 4096), "50×"),
    "loss_product": Row(
        "The same, against one dense product", ("loss", "time_smile_loss", 4096, True), "none"
    ),
    "loss_16384": Row(
        "`SMILeLoss`, 16,384 RoIs", ("loss", "time_smile_loss", 16384), "adds under 1 GB", "", False
    ),
    "fsce": build_finetuning_row("fsce_smile", "FSCE + SMILe", "2×", "5×"),
    "agcm": build_finetuning_row("agcm_smile", "AGCM + SMILe", "2×", "5×"),
    "tfa": build_finetuning_row("tfa", "TFA", "10×", "10×"),
    "pdc": Row(
        "PDC + SMILe, a step of 2 images",
        ("training", "time_vit_step", PDC),
        "1× in half the memory",
        "3×",
    ),
    "vit": Row("ViT-B, one image", ("inference", "time_vit_inference", PDC), "none", "3×"),
    "vit_fast": Row(
        "ViT-B, `--preset fast`", ("inference", "time_vit_inference", PDC, "fast"), "2.5×", "3×"
    ),
    "fit": Row("A step of `fit`, against 0.2.0", ("fitting", "time_fit_step"), "none", "4×"),
    "voc": Row("VOC metric", ("metrics", "time_metric", "voc07"), "20×"),
    "coco": Row("COCO metric", ("metrics", "time_metric", "coco"), "10×"),
    "reading": Row("Reading COCO-sized annotations", ("reading", "time_coco_dataset"), "2×"),
    "relation": Row(
        "Relation Net, an episode",
        ("episodes", "time_episode", "arl/relation_cub_1shot.py"),
        "2×",
        "3×",
    ),
    "sosn": Row(
        "SoSN, an episode", ("episodes", "time_episode", "arl/sosn_cub_1shot.py"), "none", "none"
    ),
}


def time_one_side(args: Namespace) -> None:
    module, function, *arguments = ROWS[args.rows[0]].workload
    if args.side == "baseline" and args.rows == ["fit"]:
        sys.path.insert(0, str(args.release))
    context = BenchmarkContext(
        args.side == "baseline", args.data, args.work_dir, args.device, args.cfg_options
    )
    result = getattr(import_module(f"speed_rows.{module}"), function)(context, *arguments)
    print(json.dumps(result | {"peak_gb": get_peak_gb()}))


def format_cell(result: dict | None) -> str:
    if result is None:
        return "not run"
    seconds = result["seconds"]
    time = f"{seconds:.3g} s" if seconds >= 0.1 else f"{1000 * seconds:.3g} ms"
    return "; ".join(filter(None, (f"{time}, {result['peak_gb']:.1f} GB", result.get("note"))))


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory of VOCdevkit")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--rows", nargs="+", choices=ROWS, help="by default, all for the device")
    parser.add_argument("--cfg-options", nargs="+", default=[], help="for the rows with a config")
    parser.add_argument("--release", type=Path, help="a checkout of 0.2.0, for the row `fit`")
    parser.add_argument("--side", help=SUPPRESS)
    parser.add_argument("--work-dir", type=Path, help=SUPPRESS)
    args = parser.parse_args()
    if args.side:
        return time_one_side(args)

    targets = {k: r.cpu_target if args.device == "cpu" else r.gpu_target for k, r in ROWS.items()}
    # TF32 rounds to 11 bits.
    tolerance = 1e-4 if args.device == "cpu" else 2e-3
    print("| Workload | Baseline | mmsmile | Ratio | Target |\n|---|---|---|---|---|")
    Path("work_dirs").mkdir(exist_ok=True)
    for name in args.rows or [name for name in ROWS if targets[name]]:
        row = ROWS[name]
        results = {}
        # Not in /tmp, which may be in memory.
        with TemporaryDirectory(dir="work_dirs") as work_dir:
            has_baseline = row.has_baseline and (name != "fit" or args.release)
            for side in ("baseline", "mmsmile") if has_baseline else ("mmsmile",):
                side_arguments = "--rows", name, "--side", side, "--work-dir", work_dir
                results[side] = run_python(
                    __file__, *sys.argv[1:], *side_arguments
                ).parse_last_line()
        baseline = results.get("baseline")
        actual = results["mmsmile"]
        if baseline and not math.isclose(
            baseline.get("value", 0), actual.get("value", 0), rel_tol=tolerance
        ):
            sys.exit(f"{row.title}: the two sides disagree: {results}")
        ratio = f"**{baseline['seconds'] / actual['seconds']:.1f}×**" if baseline else ""
        cells = row.title, format_cell(baseline), format_cell(actual), ratio, targets[name]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
