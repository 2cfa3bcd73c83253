"""A random dataset reads back from each format, through each directory layout.

A dataset maps each subset's name to its images, and each image's file name to its size and
objects. In a layout, `{}` stands for the subset's name.
"""

import json
import random
from pathlib import Path

import pytest
from dataset_writers import format_coco, format_voc, format_yolo, strip_suffix, write_files

from mmsmile.datasets.formats.dispatch import read_annotations

CLASSES = ["potted plant", "猫", "no"]
SUBSET_NAMES = {
    "train": [["train"], ["Train"], ["training"], ["train1", "train2"], ["train", "train_2"]],
    "val": [["val"], ["valid"], ["Validation"], ["val", "valid"]],
    "test": [["test"], ["Test"], ["test1", "test2"]],
}
FILE_NAMES = ["1.jpg", "2.PNG", "é 猫.jpeg", "a.b.rf.0f.bmp", "cam/1.jpg", "cam/day 2/1.png"]
ROW_FORMATS = ["box", "box+track", "pose", "segment", "segment+track", "obb"]


def sample_dataset(rng):
    subsets_by_split = {split: rng.choice(names) for split, names in SUBSET_NAMES.items()}
    dataset = {}
    for subset in (name for names in subsets_by_split.values() for name in names):
        images = {}
        dataset[subset] = images
        for index, file_name in enumerate(rng.sample(FILE_NAMES, 3)):
            width, height = rng.randint(20, 60), rng.randint(20, 60)
            objects = []
            for _ in range(rng.randint(index == 0, 3)):
                x1, x2 = sorted(rng.sample(range(width + 1), 2))
                y1, y2 = sorted(rng.sample(range(height + 1), 2))
                objects.append((rng.choice(CLASSES), (x1, y1, x2, y2)))
            images[file_name] = (width, height), objects
    return subsets_by_split, dataset


def check_round_trip(tmp_path, layout, format_files):
    """`format_files` returns the annotation files. The first item of `layout` locates images."""
    for seed in range(6):
        rng = random.Random(f"{layout} {seed}")
        subsets_by_split, dataset = sample_dataset(rng)
        root = tmp_path / str(seed)
        expected = {
            subset: {root / layout[0].format(subset) / name: item for name, item in images.items()}
            for subset, images in dataset.items()
        }
        files = {path: size for items in expected.values() for path, (size, _) in items.items()}
        write_files(root, files | format_files(dataset, subsets_by_split, seed))
        for split, subsets in subsets_by_split.items():
            annotations = read_annotations(root, split)
            actual = {
                Path(record.path): (
                    (record.width, record.height),
                    list(zip(record.names, map(tuple, record.boxes.tolist()), strict=True)),
                )
                for record in annotations.records
            }
            assert actual == {
                path: item for subset in subsets for path, item in expected[subset].items()
            }
            assert len({record.image_id for record in annotations.records}) == len(
                annotations.records
            )
            assert annotations.split == split


@pytest.fixture(autouse=True)
def require_no_warning(caplog):
    yield
    assert not caplog.get_records("call")


@pytest.mark.parametrize(
    "layout",
    [
        ("JPEGImages/{}", "Annotations/{}", "image sets"),
        ("JPEGImages/{}", "Annotations/{}", ""),
        ("images/{}", "Annotations/{}", ""),
        ("Images/{}", "annotations/{}", ""),
        ("{}/JPEGImages", "{}/Annotations", ""),
        ("{}/images", "{}/annotations", ""),
        ("{}", "{}", ""),
        ("export/{}", "export/{}", ""),
    ],
    ids=str,
)
def test_voc(tmp_path, layout):
    def format_files(dataset, subsets_by_split, seed):
        files = {}
        for subset, images in dataset.items():
            for name, (size, objects) in images.items():
                xml = format_voc(objects, size if seed % 2 else (0, 0), name)
                files[f"{layout[1].format(subset)}/{strip_suffix(name)}.xml"] = xml
            if layout[2]:
                keys = [f"{subset}/{strip_suffix(name)}" for name in images]
                files[f"ImageSets/Main/{subset}.txt"] = "\r\n".join(keys)
        return files

    check_round_trip(tmp_path, layout, format_files)


@pytest.mark.parametrize(
    "layout",
    [
        ("{}", "{}/_annotations.coco.json", ""),
        ("{}", "annotations/instances_{}.json", ""),
        ("images/{}", "annotations/instances_{}.json", ""),
        ("images/{}", "annotations/{}.json", "{}/"),
        ("{}", "{}.json", ""),
        ("images/{}", "{}.json", "D:\\exports\\images\\{}\\"),
        ("{}/images", "{}/result.json", "../../label-studio/media/upload/4/"),
        ("{}/data", "{}/labels.json", ""),
    ],
    ids=str,
)
def test_coco(tmp_path, layout):
    def format_files(dataset, subsets_by_split, seed):
        files = {}
        for subset, images in dataset.items():
            entries = {
                layout[2].format(subset) + name: (size if seed % 2 else (None, None), objects)
                for name, (size, objects) in images.items()
            }
            files[layout[1].format(subset)] = format_coco(entries, CLASSES)
        return files

    check_round_trip(tmp_path, layout, format_files)


@pytest.mark.parametrize(
    "layout",
    [
        ("images/{}", "labels/{}", "data.yaml", "images/{}"),
        ("{}/images", "{}/labels", "data.yaml", "../{}/images"),
        ("{}/images", "{}/labels", "pets.yml", "C:\\exports\\{}\\images"),
        ("images/{}", "labels/{}", "data.yaml", "{}.txt"),
        ("datasets/pets/images/{}", "datasets/pets/labels/{}", "data.yaml", "images/{}"),
        ("images/{}", "labels/{}", "classes.txt", ""),
        ("{}/images", "{}/labels", "{}/classes.txt", ""),
        ("site/{}/images", "site/{}/labels", "classes.txt", ""),
        ("obj_{}_data", "obj_{}_data", "obj.names", ""),
        ("{}", "{}", "{}/_darknet.labels", ""),
    ],
    ids=str,
)
def test_yolo(tmp_path, layout):
    image_directory, label_directory, names_file, entry = layout

    def format_files(dataset, subsets_by_split, seed):
        files = {}
        for subset, images in dataset.items():
            for name, (size, objects) in images.items():
                rows = format_yolo(objects, size, CLASSES, ROW_FORMATS[seed])
                files[f"{label_directory.format(subset)}/{strip_suffix(name)}.txt"] = rows
            files[names_file.format(subset)] = "\n".join(CLASSES)
            if entry.endswith(".txt"):
                lines = [f"data/{image_directory.format(subset)}/{name}" for name in images]
                files[entry.format(subset)] = "\n".join(lines)
        if entry:
            content = {
                key: list(map(entry.format, names)) for key, names in subsets_by_split.items()
            }
            content |= {"names": CLASSES, "path": "pets"}
            if ROW_FORMATS[seed] == "pose":
                content["kpt_shape"] = [2, 3]
            files[names_file] = json.dumps(content, ensure_ascii=False)
        return files

    check_round_trip(tmp_path, layout, format_files)
