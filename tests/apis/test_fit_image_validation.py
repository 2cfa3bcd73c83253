from collections import Counter

from helpers import SMALL_DINOV2

from mmsmile import fit
from mmsmile.datasets import validation
from mmsmile.datasets.formats.coco.writer import write_coco
from mmsmile.datasets.formats.dispatch import read_annotations


def test_fit_decodes_each_training_image_once_for_validation(scenes, tmp_path, monkeypatch):
    annotations = read_annotations(scenes / "train.json", "train").select_images(range(3))
    write_coco(tmp_path / "train.json", annotations, {})
    decode_counts = Counter()
    read_image = validation.read_image

    def read_and_count(path, *args):
        decode_counts[path] += 1
        return read_image(path, *args)

    monkeypatch.setattr(validation, "read_image", read_and_count)
    fit(tmp_path / "train.json", tmp_path / "model", options=SMALL_DINOV2)
    assert decode_counts == {record.path: 1 for record in annotations.records}
