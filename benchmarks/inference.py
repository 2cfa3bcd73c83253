"""Compare `predict` on a checkpoint, its ONNX file and its int8 ONNX file, and print a table.

Times are CPU seconds on one thread. The time per image includes decoding, and follows one warm-up
call. The time to the first result is that of a whole `mmsmile predict` process on one image.
With --release, the same checkpoint also runs on an earlier release, which must be able to load it.
"""

import json
import os
import sys
import time
from argparse import ArgumentParser, RawDescriptionHelpFormatter
from pathlib import Path
from statistics import median

from measure import run_mmsmile, run_python
from PIL import Image

ROOT = Path(__file__).resolve().parents[1]
WORKER_FLAG = "--worker"
# The first image is also timed at these sizes: label -> (width, height)
EXTRA_SIZES = {"200 px": (200, 150), "12 MP": (4000, 3000)}
EXTRA_SIZE_REPEAT_COUNT = 2


def run_worker(model: str, image_paths: list[str]) -> None:
    """Print each image's CPU seconds and detections as JSON, using only the API of 0.2.0."""
    import mmsmile

    detector = mmsmile.Detector(model, "cpu")
    detector.predict(image_paths[0])
    seconds = []
    detections = []
    for path in image_paths:
        start = time.process_time()
        (prediction,) = detector.predict(path, threshold=0)
        seconds.append(time.process_time() - start)
        detections.append(list(prediction))
    print(json.dumps({"package": mmsmile.__file__, "seconds": seconds, "detections": detections}))


def select_source_tree(directory: Path) -> None:
    """Make subprocesses import the mmsmile in `directory`, and use one thread."""
    # `python -m` searches the current directory first, and a script searches PYTHONPATH.
    os.chdir(directory)
    os.environ.update(PYTHONPATH=str(directory), OMP_NUM_THREADS="1")


def measure_row(model: Path, source_tree: Path, annotations, extra_paths: list[Path]) -> list[str]:
    """Measure one model file with one version of mmsmile, and return the table's cells."""
    from mmsmile.evaluation.functional.scores import evaluate_detections
    from mmsmile.structures.detections import Detections

    select_source_tree(source_tree)
    paths = [record.path for record in annotations.records]
    repeated_paths = extra_paths * EXTRA_SIZE_REPEAT_COUNT
    script = ROOT / "benchmarks/inference.py"
    result = run_python(script, WORKER_FLAG, model, *paths, *repeated_paths).parse_last_line()
    if not Path(result["package"]).is_relative_to(source_tree):
        sys.exit(f"Imported {result['package']}, but expected the package in {source_tree}.")
    first_result = run_mmsmile("predict", model, paths[0], "--device", "cpu")
    detections = Detections.from_images(result["detections"][: len(paths)], annotations.classes)
    metrics = evaluate_detections(annotations, detections, "coco").to_dict()
    extra_seconds = result["seconds"][len(paths) :]
    return [
        f"{model.stat().st_size / 1e6:.0f} MB",
        f"{first_result.cpu_seconds:.2f} s",
        f"{median(result['seconds'][: len(paths)]):.2f} s",
        *(f"{min(extra_seconds[i :: len(extra_paths)]):.2f} s" for i in range(len(extra_paths))),
        f"{first_result.peak_gb:.2f} GB",
        f"{metrics['AP']:.2f}",
        f"{metrics['AP50']:.2f}",
    ]


def parse_path(text: str) -> Path:
    return Path(text).resolve()


def main() -> None:
    from mmsmile.datasets.formats.dispatch import read_annotations

    parser = ArgumentParser(description=__doc__, formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint", type=parse_path, help="the final.pth of `fit`")
    parser.add_argument("data", type=parse_path, help="a dataset, whose test split is used")
    parser.add_argument("--out", type=parse_path, required=True, help="directory for the exports")
    parser.add_argument("--release", type=parse_path, help="source tree of an earlier release")
    parser.add_argument("--images", type=int, default=20, help="image count (default: 20)")
    args = parser.parse_args()

    annotations = read_annotations(args.data, "test")
    annotations = annotations.select_images(range(len(annotations.records))[: args.images])
    args.out.mkdir(parents=True, exist_ok=True)
    extra_paths = [args.out / f"{width}x{height}.jpg" for width, height in EXTRA_SIZES.values()]
    with Image.open(annotations.records[0].path) as image:
        for path, size in zip(extra_paths, EXTRA_SIZES.values(), strict=True):
            image.convert("RGB").resize(size).save(path)

    rows = {"Checkpoint, earlier release": (args.checkpoint, args.release)} if args.release else {}
    rows["Checkpoint"] = (args.checkpoint, ROOT)
    select_source_tree(ROOT)
    for name, options in {"float32": [], "int8": ["--int8"]}.items():
        path = args.out / f"{name}.onnx"
        run_mmsmile("export", args.checkpoint, "--out", path, *options)
        rows[f"ONNX, {name}"] = (path, ROOT)

    columns = ["Model", "File", "First result", "Per image", *EXTRA_SIZES, "Memory", "AP", "AP50"]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for name, (model, source_tree) in rows.items():
        cells = measure_row(model, source_tree, annotations, extra_paths)
        print(f"| {' | '.join([name, *cells])} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == [WORKER_FLAG]:
        run_worker(sys.argv[2], sys.argv[3:])
    else:
        main()
