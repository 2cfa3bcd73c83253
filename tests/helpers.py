"""Builders that several test files use."""

import json
import shutil
from pathlib import Path

import numpy as np

from mmsmile.datasets.formats.detection_results import read_saved_detections
from mmsmile.structures.annotations import Annotations, Record
from mmsmile.structures.detections import Detections

ROOT = Path(__file__).resolve().parents[1]
BASE_CONFIG = str(ROOT / "configs/demo/tiny_scenes_base.py")
FEW_SHOT_CONFIG = str(ROOT / "configs/demo/tiny_scenes_10shot.py")


def build_quick_options(scenes, work_root, epochs=1):
    return {
        "task.data_root": str(scenes),
        "task.work_root": str(work_root),
        "task.shots": 2,
        "image_size": [128, 128],  # A list, as the command line gives it.
        "train_cfg.max_epochs": epochs,
        "test_dataloader.num_workers": 0,
    }


def format_cfg_options(options):
    return ["--cfg-options", *(f"{key}={value}" for key, value in options.items())]


def make_record(image_id, *objects, size=(200, 200)):
    """Each object is (name, box), or (name, box, "difficult" or "crowd")."""
    boxes = np.array([o[1] for o in objects], dtype=float).reshape(-1, 4)
    difficult, crowd = (
        np.array([f in o[2:] for o in objects], bool) for f in ("difficult", "crowd")
    )
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
    names = tuple(o[0] for o in objects)
    return Record(image_id, f"{image_id}.jpg", *size, boxes, names, difficult, crowd, areas)


def make_annotations(*records, classes=None):
    classes = classes or tuple(sorted({name for r in records for name in r.names}))
    return Annotations(records, tuple(classes), "the test's data", "voc07")


def make_detections(*entries):
    """Each entry is (image_index, label, box, score)."""
    return Detections.from_array(
        [(image, label, *box, score) for image, label, box, score in entries]
    )


def read_detections(path, annotations):
    """Read any kind of saved detections as `Detections`."""
    saved = read_saved_detections(path, annotations)
    if isinstance(saved, Detections):
        return saved
    classes = annotations.match_class_name_case(saved.model.classes).classes
    return Detections.from_images(saved.get_detections(annotations), classes)


def collect_boxes(records):
    """A set of (image's stem, class, box), for comparing annotations."""
    return {
        (Path(r.path).stem, name, tuple(box))
        for r in records
        for name, box in zip(r.names, r.boxes.tolist(), strict=True)
    }


def format_voc_object(name, box, extra=""):
    tags = zip(("xmin", "ymin", "xmax", "ymax"), box, strict=True)
    corners = "".join(f"<{tag}>{value}</{tag}>" for tag, value in tags)
    return f"<object><name>{name}</name>{extra}<bndbox>{corners}</bndbox></object>"


def write_voc(directory, images, **image_sets):
    """`images` maps a stem to its objects' XML."""
    for name in ("Annotations", "JPEGImages", *(["ImageSets/Main"] if image_sets else [])):
        (directory / name).mkdir(parents=True, exist_ok=True)
    size = "<size><width>100</width><height>80</height></size>"
    for stem, objects in images.items():
        xml = f"<annotation>{size}{objects}</annotation>"
        (directory / "Annotations" / f"{stem}.xml").write_text(xml, encoding="utf-8")
    for name, stems in image_sets.items():
        (directory / "ImageSets/Main" / f"{name}.txt").write_text(
            "\n".join(stems), encoding="utf-8"
        )
    return directory


def build_coco_content(categories, boxes):
    """`categories` maps an id to a name; each box is (image id, category id, bbox)."""
    return {
        "categories": [{"id": n, "name": name} for n, name in categories.items()],
        "images": [
            {"id": n, "file_name": f"{n}.jpg", "width": 100, "height": 80}
            for n in dict.fromkeys(box[0] for box in boxes)
        ],
        "annotations": [
            {"id": 0, "image_id": image, "category_id": category, "bbox": list(bbox)}
            for image, category, bbox in boxes
        ],
    }


def save_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))
    return path


METHODS = ("tfa", "fsce", "fsce_smile", "agcm", "agcm_smile", "digeo", "digeo_smile")
# Shrinks any stage of a Faster R-CNN method to a few quick steps from random weights.
SMALL_RCNN = {
    "image_size": [64, 64],
    "pyramid_channels": 8,
    "model.pretrained": None,
    "model.roi_head.bbox_head.fc_out_channels": 96,
    "model.train_cfg.rcnn.sampler.num": 16,
    "model.train_cfg.rpn_proposal.nms_pre": 20,
    "model.test_cfg.rpn.nms_pre": 20,
    "train_dataloader.total_batch_size": 4,
    "train_dataloader.num_workers": 0,
    "test_dataloader.num_workers": 0,
    "schedule.steps": 3,
    "schedule.warmup": 2,
}


def build_rcnn_options(scenes, work_root):
    """`SMALL_RCNN`, on three classes of the generated scenes."""
    return SMALL_RCNN | {
        "task.benchmark": None,
        "task.split": None,
        "task.base_classes": ["red ball", "green box"],
        "task.novel_classes": ["blue cone"],
        "task.shots": 4,
        "task.backbone": "resnet18",
        "task.data_root": str(scenes),
        "task.train_data": "train.json",
        "task.test_data": "test.json",
        "task.work_root": str(work_root),
    }


def save_in_three_formats(data, directory):
    """Write one dataset as VOC, COCO and YOLO, each with a different class order."""
    voc, coco, yolo = (directory / name for name in ("voc", "coco", "yolo"))
    ids = {name: 7 * n for n, name in enumerate(reversed(data.classes))}
    content = build_coco_content({n: name for name, n in ids.items()}, [])
    for format_directory in (voc, coco, yolo):
        format_directory.mkdir()
        for r in data.records:
            shutil.copy(r.path, format_directory)
    for r in data.records:
        stem = Path(r.path).stem
        size = {"width": r.width, "height": r.height}
        content["images"].append({"id": stem, "file_name": Path(r.path).name, **size})
        objects = ""
        lines = ""
        for name, (x1, y1, x2, y2) in zip(r.names, r.boxes.tolist(), strict=True):
            objects += format_voc_object(name, (x1 + 1, y1 + 1, x2, y2))
            bbox = [x1, y1, x2 - x1, y2 - y1]
            content["annotations"].append(
                {"image_id": stem, "category_id": ids[name], "bbox": bbox}
            )
            normalized = np.array([(x1 + x2) / 2, (y1 + y2) / 2, *bbox[2:]]) / (
                [*size.values()] * 2
            )
            coordinates = " ".join(f"{value:.6f}" for value in normalized)
            lines += f"{data.classes.index(name)} {coordinates}\n"
        (voc / f"{stem}.xml").write_text(f"<annotation>{objects}</annotation>", encoding="utf-8")
        (yolo / f"{stem}.txt").write_text(lines)
    (yolo / "classes.txt").write_text("\n".join(data.classes), encoding="utf-8")
    return voc, save_json(coco / "labels.json", content), yolo


# Shrinks the dinov2_s recipe to one random block on small images. Colors remain separable.
SMALL_DINOV2 = {
    "model.pretrained": None,
    "model.backbone.depths": [1 / 12],
    "channels": 32,
    "model.test_cfg.rpn.nms_pre": 100,
    "model.test_cfg.rpn.max_per_img": 30,
    "model.roi_head.bbox_head.width": 64,
    "image_size": [140, 140],
    "augment.views": 2,
    "schedule.steps": 3,
    "schedule.warmup": 2,
}
