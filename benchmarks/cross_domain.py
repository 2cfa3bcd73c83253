"""Measure `mmsmile fit` on the cross-domain datasets, and print a Markdown table.

DATA has a directory per dataset, with `train.json` and `test.json` in COCO format. `clipart1k` and
`neu-det` also have CD-FSOD's `official_{1,5,10}shot.json`. Finished runs are saved under --out and
skipped, so an interrupted command can be repeated. Arguments after `--` are passed to `fit`.
"""

import json
import shlex
import sys
from argparse import ArgumentParser, RawDescriptionHelpFormatter
from collections.abc import Sequence
from hashlib import sha256
from pathlib import Path
from statistics import mean

from measure import run_mmsmile

from mmsmile.utils.files import write_json

OFFICIAL_CELLS = [f"{name}:{shots}" for name in ("clipart1k", "neu-det") for shots in (1, 5, 10)]
# These sample whole images from `train.json`, once per seed.
SAMPLED_CELLS = ["nwpu:10", "visdrone:10"]
CELLS = OFFICIAL_CELLS + SAMPLED_CELLS


def measure_run(
    data: Path, cell: str, seed: int | None, fit_arguments: Sequence[str], output_directory: Path
) -> dict[str, float]:
    """Train and evaluate one model, or read the saved result of doing so.

    Args:
        data: The directory of the datasets.
        cell: The dataset's name and the shot count, such as "nwpu:10".
        seed: The seed of the sampled shots, or None for the official ones.
        fit_arguments: Further arguments of `fit`.
        output_directory: The parent of the runs' directories.

    Returns:
        AP and AP50 in percent, and the CPU minutes and peak gigabytes of `fit`.
    """
    name, shots = cell.split(":")
    dataset = data.resolve() / name
    digest = sha256(shlex.join([str(dataset), *fit_arguments]).encode()).hexdigest()[:8]
    shot_source = "official" if seed is None else f"seed{seed}"
    directory = output_directory / f"{name}_{shots}shot_{shot_source}_{digest}"
    result_path = directory / "result.json"
    if not result_path.exists():
        print(f"Running {directory}", file=sys.stderr, flush=True)
        shot_file = dataset / f"official_{shots}shot.json"
        if seed is not None:
            shot_file = directory / "shots.json"
            sampling = ["--shots", shots, "--whole-images", "--seed", seed]
            run_mmsmile("shots", dataset / "train.json", *sampling, "--out", shot_file)
        model = directory / "model"
        fit = run_mmsmile("fit", shot_file, "--out", model, "--overwrite", *fit_arguments)
        evaluation = run_mmsmile(
            "evaluate", dataset / "test.json", model, "--metric", "coco", "--json"
        )
        scores = evaluation.parse_last_line()
        result = {key: scores[key] for key in ("AP", "AP50")}
        result |= {"cpu_minutes": fit.cpu_seconds / 60, "peak_gb": fit.peak_gb}
        write_json(result_path, result | {"fit_arguments": list(fit_arguments)})
    return json.loads(result_path.read_text())


def main() -> None:
    """Run the selected cells, and print each row when it is complete."""
    parser = ArgumentParser(description=__doc__, formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, metavar="DATA", help="directory of the datasets")
    parser.add_argument("--cells", nargs="+", choices=CELLS, default=CELLS)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="of sampled shots")
    parser.add_argument("--out", type=Path, default=Path("work_dirs/cross_domain"))
    separator_index = [*sys.argv, "--"].index("--")
    args = parser.parse_args(sys.argv[1:separator_index])
    fit_arguments = sys.argv[separator_index + 1 :]
    print("| Dataset | Shots | Runs | Mean AP | Mean AP50 | Max CPU minutes | Max memory (GB) |")
    print("|---|---|---|---|---|---|---|", flush=True)
    for cell in args.cells:
        seeds = args.seeds if cell in SAMPLED_CELLS else [None]
        runs = [measure_run(args.data, cell, seed, fit_arguments, args.out) for seed in seeds]
        metrics = [mean(run[key] for run in runs) for key in ("AP", "AP50")]
        costs = [max(run[key] for run in runs) for key in ("cpu_minutes", "peak_gb")]
        columns = [*cell.split(":"), str(len(runs)), *(f"{value:.1f}" for value in metrics + costs)]
        print(f"| {' | '.join(columns)} |", flush=True)


if __name__ == "__main__":
    main()
