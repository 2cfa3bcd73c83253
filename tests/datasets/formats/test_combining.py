"""Several datasets are read as one."""

import shutil

import pytest
from dataset_writers import format_coco, format_voc, write_files

from mmsmile.datasets.formats.dispatch import read_merged_annotations
from mmsmile.structures.annotations import UNANNOTATED
from mmsmile.utils.errors import UserError

BOX = (10, 20, 40, 60)
OTHER_BOX = (50, 20, 90, 60)


def write_dataset(directory, images, classes):
    """`images` maps a file name to its width, which makes its content distinct, and its objects."""
    sized_images = {name: ((width, 80), objects) for name, (width, objects) in images.items()}
    files = {name: size for name, (size, _) in sized_images.items()}
    return write_files(directory, files | {"boxes.json": format_coco(sized_images, classes)})


def list_objects(record):
    return list(zip(record.names, map(tuple, record.boxes.tolist()), strict=True))


def test_classes_merge_by_name_and_colliding_image_ids_are_replaced(tmp_path):
    first = write_dataset(tmp_path / "1", {"a.jpg": (100, [("Cat", BOX)])}, ["Cat", "K"])
    second = write_dataset(tmp_path / "2", {"a.jpg": (101, [("cat", BOX)])}, ["k", "cat", "dog"])
    merged = read_merged_annotations([first, second], "train")
    assert sorted(merged.classes) == ["Cat", "K", "dog", "k"]
    assert [record.names for record in merged.records] == [("Cat",), ("Cat",)]
    assert len({record.image_id for record in merged.records}) == 2
    assert sorted(merged.get_category_ids().values()) == [1, 2, 3, 4]


def test_a_later_copy_of_an_image_replaces_only_the_boxes_of_its_classes(tmp_path, caplog):
    objects = [("cat", BOX), ("dog", BOX), ("fox", BOX)]
    first = write_dataset(tmp_path / "1", {"a.jpg": (100, objects)}, ["cat", "dog", "fox"])
    second = write_dataset(tmp_path / "2", {"b.jpg": (100, [("CAT", OTHER_BOX)])}, ["CAT", "fox"])
    (record,) = read_merged_annotations([first, second], "train").records
    assert list_objects(record) == [("dog", BOX), ("cat", OTHER_BOX)]
    assert "replaces an earlier dataset's boxes in 1 images" in caplog.text


def test_a_repeated_dataset_changes_nothing(tmp_path, caplog):
    images = {"a.jpg": (100, [("cat", BOX)]), "b.jpg": (101, [])}
    directory = write_dataset(tmp_path, images, ["cat"])
    merged = read_merged_annotations([directory, directory / "boxes.json"], "train")
    assert list(map(list_objects, merged.records)) == [[("cat", BOX)], []]
    assert not caplog.records


def test_an_image_that_a_later_dataset_annotates_is_not_excluded(tmp_path):
    files = {
        "a.jpg": None,
        "a.xml": format_voc([("cat", BOX)]),
        "b.jpg": (99, 80),
        "c.jpg": (98, 80),
    }
    first = write_files(tmp_path / "1", files)
    content = format_coco({"../1/b.jpg": ((99, 80), [("cat", BOX)])}, ["cat"])
    second = write_files(tmp_path / "2", {"boxes.json": content})
    merged = read_merged_annotations([first, second], "train")
    assert len(merged.records) == 2
    assert merged.excluded_files[UNANNOTATED] == [str(first / "c.jpg")]


def test_conflicting_sizes_of_one_image_are_rejected(tmp_path):
    first = write_dataset(tmp_path / "1", {"a.jpg": (100, [("cat", BOX)])}, ["cat"])
    second = write_dataset(tmp_path / "2", {"a.jpg": (200, [("cat", BOX)])}, ["cat"])
    shutil.copy(first / "a.jpg", second)
    with pytest.raises(UserError, match=r"is 200×80 in .* as 100×80"):
        read_merged_annotations([first, second], "train")
