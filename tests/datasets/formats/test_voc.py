import pytest
from helpers import format_voc_object, write_voc
from PIL import Image

from mmsmile.datasets.formats.dispatch import read_annotations
from mmsmile.utils.errors import UserError

CAT = format_voc_object("cat", (1, 11, 20, 30))


def read_image_ids(path, purpose):
    return [record.image_id for record in read_annotations(path, purpose).records]


def test_corners_are_one_based_and_inclusive_and_keep_their_decimals(tmp_path):
    dog = format_voc_object(" dog ", ("2.5", 3, "10.25", 9), "<difficult>1</difficult>")
    (record,) = read_annotations(write_voc(tmp_path, {"a": CAT + dog}), "train").records
    assert record.boxes.tolist() == [[0, 10, 20, 30], [1.5, 2, 10.25, 9]]
    assert record.names == ("cat", "dog")
    assert record.difficult.tolist() == [False, True]
    assert (record.width, record.height) == (100, 80)


def test_nested_part_elements_are_ignored(tmp_path):
    head = format_voc_object("head", (5, 5, 8, 8)).replace("object>", "part>")
    annotations = read_annotations(
        write_voc(tmp_path, {"a": format_voc_object("person", (1, 1, 50, 60), head)}), "test"
    )
    assert annotations.classes == ("person",)
    assert annotations.records[0].boxes.tolist() == [[0, 0, 50, 60]]


def test_training_never_reads_the_test_image_set(tmp_path):
    write_voc(tmp_path, {"001": CAT, "002": CAT}, trainval=["001"], test=["002"])
    assert read_image_ids(tmp_path, "train") == ["001"]
    assert read_image_ids(tmp_path, "test") == ["002"]
    (tmp_path / "ImageSets/Main/trainval.txt").unlink()
    with pytest.raises(UserError, match="no set named train, only test"):
        read_annotations(tmp_path, "train")
    assert len(read_annotations(tmp_path / "ImageSets/Main/test.txt", "train").records) == 1


def test_image_set_with_bom_and_crlf(tmp_path):
    write_voc(tmp_path, {"my photo": CAT, "фото": CAT}, test=[])
    (tmp_path / "ImageSets/Main/test.txt").write_bytes("\ufeffmy photo\r\n\r\nфото \r\n".encode())
    assert read_image_ids(tmp_path, "test") == ["my photo", "фото"]


def test_missing_size_is_read_from_the_image(tmp_path):
    (tmp_path / "a.xml").write_text(f"<annotation>{CAT}</annotation>")
    Image.new("RGB", (64, 48)).save(tmp_path / "a.PNG")
    (record,) = read_annotations(tmp_path, "train").records
    assert (record.path, record.width, record.height) == (str(tmp_path / "a.PNG"), 64, 48)


@pytest.mark.parametrize(
    ("objects", "message"),
    [
        ("<object>", "mismatched tag"),
        (CAT + "<object><name>dog</name></object>", "object 2 needs a <name> and a <bndbox>"),
        (format_voc_object("cat", (1, "1,5", 2, 2)), "object 1 needs numbers.*1,5"),
        (format_voc_object("cat", (9, 1, 2, 2)), "object 1: .* is not xmin"),
        (format_voc_object("cat", (1, 1, "nan", 2)), "object 1: .* is not xmin"),
        (format_voc_object("cat", (1, 1, 2, 2), "<difficult>maybe</difficult>"), "'maybe'"),
    ],
)
def test_error_names_the_xml_file_and_the_cause(tmp_path, objects, message):
    with pytest.raises(UserError, match=f"bad.xml.*{message}"):
        read_annotations(write_voc(tmp_path, {"bad": objects}), "train")


def test_listed_image_without_an_xml_file_is_rejected(tmp_path):
    with pytest.raises(UserError, match=r"test\.txt names 'b'.*no b\.xml"):
        read_annotations(write_voc(tmp_path, {"a": CAT}, test=["a", "b"]), "test")


def test_real_datasets(real_data):
    voc = real_data / "VOCdevkit/VOC2007"
    assert [len(read_annotations(voc, purpose).records) for purpose in ("train", "test")] == [
        2600,
        1000,
    ]
    assert read_annotations(real_data / "bccd", "train").classes == ("Platelets", "RBC", "WBC")
