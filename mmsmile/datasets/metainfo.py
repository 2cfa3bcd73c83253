"""The classes of the PASCAL VOC and COCO few-shot benchmarks."""

# fmt: off
VOC_CLASSES = (
    "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow",
    "diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train",
    "tvmonitor",
)
VOC_NOVEL_CLASSES = {
    1: ("bird", "bus", "cow", "motorbike", "sofa"),
    2: ("aeroplane", "bottle", "cow", "horse", "sofa"),
    3: ("boat", "cat", "motorbike", "sheep", "sofa"),
}

# These two, and COCO_CLASSES, are in order of ascending category ID.
COCO_NOVEL_CLASSES = (
    "person", "bicycle", "car", "motorcycle", "airplane", "bus", "train", "boat", "bird", "cat",
    "dog", "horse", "sheep", "cow", "bottle", "chair", "couch", "potted plant", "dining table",
    "tv",
)
COCO_BASE_CLASSES = (
    "truck", "traffic light", "fire hydrant", "stop sign", "parking meter", "bench", "elephant",
    "bear", "zebra", "giraffe", "backpack", "umbrella", "handbag", "tie", "suitcase", "frisbee",
    "skis", "snowboard", "sports ball", "kite", "baseball bat", "baseball glove", "skateboard",
    "surfboard", "tennis racket", "wine glass", "cup", "fork", "knife", "spoon", "bowl", "banana",
    "apple", "sandwich", "orange", "broccoli", "carrot", "hot dog", "pizza", "donut", "cake",
    "bed", "toilet", "laptop", "mouse", "remote", "keyboard", "cell phone", "microwave", "oven",
    "toaster", "sink", "refrigerator", "book", "clock", "vase", "scissors", "teddy bear",
    "hair drier", "toothbrush",
)
# fmt: on
_COCO_NOVEL_INDICES = (*range(7), 8, *range(14, 20), 39, 56, 57, 58, 60, 62)


def _interleave_coco_classes() -> tuple[str, ...]:
    classes: list[str] = list(COCO_BASE_CLASSES)
    for index, name in zip(_COCO_NOVEL_INDICES, COCO_NOVEL_CLASSES, strict=True):
        classes.insert(index, name)
    return tuple(classes)


COCO_CLASSES = _interleave_coco_classes()

# (benchmark, split) -> (base classes, novel classes)
SPLITS: dict[tuple[str, int | None], tuple[tuple[str, ...], tuple[str, ...]]] = {
    **{
        ("voc", split): (tuple(name for name in VOC_CLASSES if name not in novel), novel)
        for split, novel in VOC_NOVEL_CLASSES.items()
    },
    ("coco", None): (COCO_BASE_CLASSES, COCO_NOVEL_CLASSES),
}
