import pytest
from helpers import format_voc_object, make_annotations, make_record, write_voc

from mmsmile.datasets.filtering import filter_annotations
from mmsmile.datasets.formats.dispatch import read_annotations
from mmsmile.utils.errors import UserError

BOX = (10, 10, 50, 50)


def test_summary_lists_class_counts_and_exclusions():
    annotations = make_annotations(
        make_record("b", ("dog", BOX), ("dog", BOX), ("cat", (0, 0, 9, 9)), ("cat", (5, 5, 5, 9))),
        make_record("a", ("dog", BOX), ("dog", (1, 1, 99, 99), "crowd")),
        make_record("c", ("cat", (300, 300, 310, 310))),
        *(make_record(f"empty{index}") for index in range(3)),
        classes=["dog", "unused", "cat"],
    )
    result = filter_annotations(annotations)
    image_ids = [record.image_id for record in result.valid_annotations.records]
    assert image_ids == ["a", "b", "empty0"]
    assert result.format_summary().splitlines() == [
        "Found 3 images (1 without objects) with 3 boxes in the test's data",
        "  class  boxes  images",
        "  cat        1       1",
        "  dog        2       2",
        "Excluded: crowd boxes: 1 (a.jpg)",
        "Excluded: duplicate boxes: 1 (b.jpg)",
        "Excluded: boxes with no area in their image: 2 (b.jpg, c.jpg)",
        "Excluded: images with no valid box: 1 (c.jpg)",
        "Excluded: empty images beyond one per two images with objects: 2 (empty1.jpg, empty2.jpg)",
        "Excluded: classes with no box: 1 (unused)",
    ]


def test_unannotated_voc_images_are_reported(tmp_path):
    write_voc(tmp_path, {"a": format_voc_object("cat", BOX)})
    (tmp_path / "JPEGImages/b.jpg").touch()
    result = filter_annotations(read_annotations(tmp_path, "train"))
    assert result.exclusions == ["images with no annotation file: 1 (b.jpg)"]


def test_dataset_without_valid_boxes_is_rejected():
    with pytest.raises(UserError, match="no box to train on"):
        filter_annotations(make_annotations(make_record("a"), classes=["cat"]))
