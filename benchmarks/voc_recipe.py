"""Evaluates the dinov2_s recipe on VOC split 1: both stages, then `fit --base` on novel shots."""

import json
from argparse import ArgumentParser
from dataclasses import replace
from pathlib import Path

from measure import run_mmsmile

from mmsmile.datasets.formats.coco.writer import write_coco
from mmsmile.datasets.formats.dispatch import read_annotations
from mmsmile.datasets.shot_sampling import sample_box_shots
from mmsmile.datasets.tasks.detection import Task

BASE_CONFIG = "fsce_smile/dinov2_s_voc_base.py"
FEW_SHOT_CONFIG = "fsce_smile/dinov2_s_voc_10shot.py"
NOVEL_CLASSES = Task.from_dict({"benchmark": "voc", "split": 1}).novel_classes


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory of VOCdevkit")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--out", type=Path, default=Path("work_dirs/voc_recipe"))
    args = parser.parse_args()
    output_directory = args.out.absolute()
    voc = args.data.absolute() / "VOCdevkit/VOC2007"
    options = ["--cfg-options", f"task.data_root={voc}"]
    base = output_directory / "base/final.pth"

    def report_metrics(
        name: str, config: str, model: Path, run: object, *extra_options: str
    ) -> None:
        """Test a model. Only tests share a feature cache, so training times include encoding."""
        cache_option = f"feature_cache.folder={output_directory / 'test_features'}"
        run_mmsmile("test", config, model, *options, cache_option, *extra_options)
        results = json.loads((model.with_name("test_final") / "results.json").read_text())
        metrics = {key: round(results[key], 1) for key in results if key.endswith("AP50")}
        print(f"{name}: {metrics}, {run}")

    if not base.exists():
        report_metrics(
            "base",
            BASE_CONFIG,
            base,
            run_mmsmile("train", BASE_CONFIG, "--work-dir", base.parent, *options),
        )
    pool = read_annotations(voc, "train")
    for seed in args.seeds:
        tuned = output_directory / f"tuned{seed}"
        added = output_directory / f"added{seed}"
        stage = [*options, f"task.seed={seed}", f"load_from={base}"]
        run = run_mmsmile("train", FEW_SHOT_CONFIG, "--overwrite", "--work-dir", tuned, *stage)
        report_metrics(f"seed {seed}, fine-tuned", FEW_SHOT_CONFIG, tuned / "final.pth", run)

        shots = replace(pool, records=sample_box_shots(pool.records, NOVEL_CLASSES, 10, seed))
        write_coco(
            output_directory / f"novel{seed}.json", shots, {"source": pool.source, "seed": seed}
        )
        run = run_mmsmile(
            "fit",
            output_directory / f"novel{seed}.json",
            "--base",
            base,
            "--out",
            added,
            "--overwrite",
        )
        report_metrics(f"seed {seed}, --base", FEW_SHOT_CONFIG, added / "final.pth", run)


if __name__ == "__main__":
    main()
