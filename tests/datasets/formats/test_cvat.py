"""CVAT's XML exports, with hand-computed boxes."""

import pytest
from dataset_writers import write_files

from mmsmile.datasets.formats.dispatch import read_annotations
from mmsmile.datasets.formats.shapes import ONLY_UNSUPPORTED_SHAPES
from mmsmile.structures.annotations import UNANNOTATED
from mmsmile.utils.errors import UserError

CORNERS = 'xtl="10.00" ytl="20.00" xbr="40.00" ybr="60.00"'
BOX = f'<box label="cat" source="manual" occluded="0" {CORNERS} z_order="0"/>'
LABELS = """<labels>
  <label><name>dog</name><type>any</type></label>
  <label><name>cat</name><type>rectangle</type></label>
  <label><name>night</name><type>tag</type></label>
  <label><name>nose</name><type>points</type><parent>pose</parent></label>
</labels>"""
VIDEO_META = "<job/><original_size><width>100</width><height>80</height></original_size>"


def format_export(body, meta=f"<job>{LABELS}</job>"):
    header = '<?xml version="1.0" encoding="utf-8"?>\n'
    return f"{header}<annotations><version>1.1</version><meta>{meta}</meta>{body}</annotations>"


def format_image(shapes, name="a.jpg", extra=""):
    return f'<image id="0" name="{name}" {extra} width="100" height="80">{shapes}</image>'


def read_export(directory, text, images=("images/a.jpg",), purpose="train"):
    write_files(directory, {"annotations.xml": text} | dict.fromkeys(images))
    return read_annotations(directory, purpose)


@pytest.mark.parametrize(
    ("shapes", "expected"),
    [
        (BOX, [[10, 20, 40, 60]]),
        (f'<box label="cat" {CORNERS} rotation="90.00"/>', [[5, 25, 45, 55]]),
        ('<polygon label="cat" points="30.5,5;50,40;10,25"/>', [[10, 5, 50, 40]]),
        ('<ellipse label="cat" cx="50" cy="40" rx="20" ry="5" rotation="90"/>', [[45, 20, 55, 60]]),
        ('<ellipse label="cat" cx="50" cy="40" rx="7" ry="1" rotation="45"/>', [[45, 35, 55, 45]]),
        ('<mask label="cat" rle="0, 6" left="4" top="5" width="3" height="2"/>', [[4, 5, 7, 7]]),
        (
            '<polygon label="cat" points="0,0;9,0;9,9" group_id="1"/>'
            '<polygon label="cat" points="20,5;30,5;30,15" group_id="1"/>'
            '<polygon label="cat" points="50,50;60,50;60,60"/>',
            [[0, 0, 30, 15], [50, 50, 60, 60]],
        ),
    ],
)
def test_shapes_become_their_enclosing_boxes(tmp_path, shapes, expected):
    annotations = read_export(tmp_path, format_export(format_image(shapes)))
    (record,) = annotations.records
    assert record.boxes.tolist() == expected
    assert record.path == str(tmp_path / "images/a.jpg")
    assert annotations.classes == ("dog", "cat")


def test_shapes_without_area_are_reported_and_never_make_a_negative(tmp_path, caplog):
    line = '<polyline label="dog" points="1,1;9,9"/>'
    tag = '<tag label="night"/>'
    body = format_image(BOX + line) + format_image(line, "b.jpg") + format_image(tag, "c.jpg")
    annotations = read_export(tmp_path, format_export(body), ["a.jpg", "b.jpg", "c.jpg"])
    assert [record.names for record in annotations.records] == [("cat",), ()]
    assert annotations.excluded_files == {ONLY_UNSUPPORTED_SHAPES: [str(tmp_path / "b.jpg")]}
    assert "'polyline' cannot be converted to boxes and are not read: 2" in caplog.text
    assert "'tag'" in caplog.text


def test_subsets_of_a_project_are_splits(tmp_path):
    subsets = {"train": "Train", "val": "Validation"}
    body = "".join(format_image(BOX, extra=f'subset="{name}"') for name in subsets.values())
    images = [f"images/{name}/a.jpg" for name in subsets.values()]
    for purpose, name in subsets.items():
        annotations = read_export(tmp_path, format_export(body), images, purpose)
        assert annotations.split == purpose
        assert [item.path for item in annotations.records] == [f"{tmp_path}/images/{name}/a.jpg"]


def test_tracks_give_the_frames_on_which_they_are_visible(tmp_path):
    frames = [f"images/frame_00000{index}.PNG" for index in range(4)]
    boxes = "".join(
        f'<box frame="{index}" outside="{int(index == 3)}" {CORNERS}/>' for index in (1, 2, 3)
    )
    tracks = f'<track id="0" label="cat">{boxes}</track>'
    tracks += f'<track id="1" label="dog"><box frame="2" outside="0" {CORNERS}/></track>'
    annotations = read_export(tmp_path, format_export(tracks, VIDEO_META), frames)
    assert [(record.path, record.names) for record in annotations.records] == [
        (str(tmp_path / frames[1]), ("cat",)),
        (str(tmp_path / frames[2]), ("cat", "dog")),
    ]
    assert annotations.excluded_files[UNANNOTATED] == [str(tmp_path / name) for name in frames[::3]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (format_export('<track id="0" label="cat"/>'), "CVAT for images 1.1"),
        (format_export(format_image(BOX) * 2), r"annotates .*a\.jpg twice"),
        (format_export(format_image(BOX.replace("10.00", "10,5"))), "image 'a.jpg'.*'10,5'"),
        (format_export(format_image(BOX.replace("10.00", "50"))), "is not xtl, ytl, xbr, ybr"),
        (format_export(format_image('<box label="cat"/>')), "'xtl' is missing"),
        (format_export(format_image(BOX))[:-20], "Cannot read .*annotations.xml"),
        (format_export(""), "no <image>"),
    ],
)
def test_invalid_exports_are_rejected(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        read_export(tmp_path, text)
