"""Times each command at 1× and 10× input size, and prints a Markdown table."""

import json
import shutil
from argparse import ArgumentParser
from dataclasses import replace
from pathlib import Path

from measure import run_mmsmile

from mmsmile.datasets.formats.coco.writer import write_coco
from mmsmile.datasets.formats.dispatch import read_annotations

CONFIG = "pdc_smile/vit_t_voc_10shot.py"


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory of bccd and VOCdevkit")
    parser.add_argument("model", type=Path, help=f"a checkpoint of {CONFIG}")
    parser.add_argument("--out", type=Path, default=Path("work_dirs/sizes"))
    args = parser.parse_args()
    bccd = read_annotations(args.data / "bccd", "train")
    voc = read_annotations(args.data / "VOCdevkit/VOC2007", "test")
    runs = {}
    for scale in (1, 10):
        output_directory = (args.out / f"{scale}x").absolute()
        shutil.rmtree(output_directory, ignore_errors=True)
        for name, data, count in (("fit", bccd, 12), ("test", voc, 100)):
            subset = replace(data, records=data.records[: count * scale])
            write_coco(output_directory / f"{name}.json", subset, {"source": data.source})
        images = [record.path for record in bccd.records[: 20 * scale]]
        options = f"task.test_data={output_directory / 'test.json'}", "task.metric=voc07"
        commands = {
            "`fit`, 12 images": (
                "fit",
                output_directory / "fit.json",
                "--out",
                output_directory / "model",
            ),
            "`predict --out`, 20 images": (
                "predict",
                output_directory / "model",
                *images,
                "--out",
                output_directory / "predictions",
            ),
            "`test`, 100 images": (
                "test",
                CONFIG,
                args.model,
                "--work-dir",
                output_directory / "test",
                "--cfg-options",
                *options,
            ),
        }
        for title, command in commands.items():
            runs[title, scale] = run_mmsmile(*command)
        copy_as_runs(output_directory / "test", output_directory / "runs", 10 * scale)
        runs["`report`, 20 runs", scale] = run_mmsmile(
            "report", output_directory / "runs", "--out", output_directory / "page.html"
        )
    print("| Command | 1× | 10× |\n|---|---|---|")
    for title in dict.fromkeys(title for title, _ in runs):
        print(f"| {title} | {runs[title, 1]} | {runs[title, 10]} |")


def copy_as_runs(test: Path, runs_directory: Path, pair_count: int) -> None:
    """Copy one test's results as runs of a method and its baseline, with ten seeds per cell."""
    results = json.loads((test / "results.json").read_text())
    for index in range(pair_count):
        for method in ("pdc", "pdc_smile"):
            overrides = {"method": method, "seed": index % 10, "shots": 1 + index // 10}
            run = runs_directory / f"{method}{index}"
            run.mkdir(parents=True)
            (run / "results.json").write_text(json.dumps(results | overrides))
            shutil.copy(test / "embeddings.npz", run)


if __name__ == "__main__":
    main()
