"""Export of the box classifier's input features for a sample of the ground-truth boxes."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.dataset import pseudo_collate
from torch.nn import functional as F

from mmsmile.datasets.shot_sampling import sample_image_shots
from mmsmile.structures.annotations import Annotations, Record
from mmsmile.structures.results import EMBEDDINGS_VERSION
from mmsmile.utils.files import write_atomically

IMAGES_PER_CLASS = 8
MAX_BOXES_PER_CLASS = 15


@torch.no_grad()
def write_embeddings(path: Path, detector: Any, dataset: Any, annotations: Annotations) -> None:
    """Write the class `names` and the (N, D) L2-normalized `features` of N ground-truth boxes.

    The choice of boxes does not depend on the model, so that runs are comparable.

    Args:
        path: The output `.npz` file.
        detector: A two-stage detector. The features are the inputs of its `fc_cls`.
        dataset: The test `TaskDataset`, which loads and transforms the images.
        annotations: The ground truth of `dataset`, in the same order.
    """
    names: list[str] = []
    features: list[torch.Tensor] = []
    device = next(detector.parameters()).device
    classifier = detector.roi_head.bbox_head.fc_cls
    selection = _select_boxes(annotations.records, dataset.task.classes, len(dataset))
    with classifier.register_forward_pre_hook(lambda _, inputs: features.extend(inputs)):
        for image_index, box_indices in selection:
            record = annotations.records[image_index]
            batch = detector.data_preprocessor(pseudo_collate([dataset[image_index]]))
            boxes = record.boxes[box_indices] * np.tile(batch["data_samples"][0].scale_factor, 2)
            # The first column of an RoI is its batch index.
            rois = F.pad(torch.tensor(boxes).float(), (1, 0)).to(device)
            detector.roi_head._bbox_forward(detector.extract_feat(batch["inputs"]), rois)
            names += [record.names[box_index] for box_index in box_indices]
    if features:
        embeddings = F.normalize(torch.cat(features).float()).half().cpu()
    else:
        embeddings = torch.zeros(0, 1)
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        np.savez(file, format_version=EMBEDDINGS_VERSION, names=names, features=embeddings.numpy())


def _select_boxes(
    records: Sequence[Record], classes: Sequence[str], image_count: int
) -> Iterator[tuple[int, list[int]]]:
    """Yield the index and the selected box indices of each sampled image below `image_count`."""
    sampled_records = set(sample_image_shots(records, classes, IMAGES_PER_CLASS, seed=0))
    box_counts = Counter[str]()
    for image_index, record in enumerate(records[:image_count]):
        if record not in sampled_records:
            continue
        box_indices = []
        for box_index in record.get_trainable_indices(classes):
            name = record.names[box_index]
            if not record.difficult[box_index] and box_counts[name] < MAX_BOXES_PER_CLASS:
                box_counts[name] += 1
                box_indices.append(box_index)
        if box_indices:
            yield image_index, box_indices
