"""Times building a training dataset from a synthetic file of COCO's size, with masks."""

import json
import os
from pathlib import Path

import numpy as np

from speed_rows.clock import BenchmarkContext, read_clock

IMAGE_COUNT = 120_000
BOX_COUNT = 860_000
CLASSES = [f"class {n}" for n in range(80)]


def write_annotations(directory: Path) -> Path:
    """Write about 450 MB of annotations, as COCO has. The images are empty files."""
    path = directory / "annotations.json"
    generator = np.random.default_rng(0)
    if path.exists():
        return path
    (directory / "images").mkdir(parents=True)
    images = [dict(id=n, file_name=f"{n}.jpg", width=640, height=480) for n in range(IMAGE_COUNT)]
    for image in images:
        (directory / "images" / image["file_name"]).touch()
    categories = [dict(id=n, name=name) for n, name in enumerate(CLASSES)]
    masks = [json.dumps(generator.uniform(0, 480, 2 * n).round(2).tolist()) for n in range(6, 43)]
    boxes = generator.uniform(2, 240, (BOX_COUNT, 4)).round(2)
    image_ids, labels = generator.integers([[IMAGE_COUNT], [len(CLASSES)]], size=(2, BOX_COUNT))
    with path.open("w") as file:
        file.write(json.dumps({"images": images, "categories": categories})[:-1])
        for n, box in enumerate(boxes):
            file.write(
                (", " if n else ', "annotations": [')
                + f'{{"segmentation": [{masks[n % len(masks)]}], "area": {box[2] * box[3]}, '
                f'"iscrowd": 0, "image_id": {image_ids[n]}, "bbox": {box.tolist()}, '
                f'"category_id": {labels[n]}, "id": {n + 1}}}'
            )
        file.write("]}")
    return path


def measure_worker_megabytes(dataset) -> float:
    """Measure the private memory of a forked process that has read every sample."""
    read_descriptor, write_descriptor = os.pipe()
    child = os.fork()
    if child == 0:
        for index in range(len(dataset)):
            dataset.get_data_info(index)
        lines = Path("/proc/self/smaps_rollup").read_text().splitlines()
        os.write(
            write_descriptor,
            next(s for s in lines if s.startswith("Private_Dirty")).split()[1].encode(),
        )
        os._exit(0)
    os.waitpid(child, 0)
    return int(os.read(read_descriptor, 20)) / 1000


def time_coco_dataset(context: BenchmarkContext) -> dict:
    from mmsmile.datasets.task_dataset import TaskDataset

    # isort: split
    from mmdet.datasets import CocoDataset

    path = write_annotations(context.work_dir / "coco")
    start = read_clock()
    if context.is_baseline:
        dataset = CocoDataset(
            ann_file=str(path),
            data_prefix={"img": str(path.parent / "images")},
            metainfo={"classes": CLASSES},
        )
    else:
        task = {"base_classes": CLASSES, "data_root": str(path.parent), "train_data": path.name}
        dataset = TaskDataset(task, pipeline=[])
    seconds = read_clock() - start
    boxes = sum(len(dataset.get_data_info(n)["instances"]) for n in range(len(dataset)))
    note = f"a worker adds {measure_worker_megabytes(dataset):.0f} MB"
    return {"seconds": seconds, "value": boxes, "note": note}
