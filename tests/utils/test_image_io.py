"""Finding and decoding image files."""

import json

import cv2
import numpy as np
import pytest
from dataset_writers import format_voc
from helpers import make_annotations, make_record, read_detections, save_json
from PIL import ExifTags, Image, ImageOps

from mmsmile.datasets.formats.coco.writer import write_coco
from mmsmile.datasets.formats.detection_results import write_detections
from mmsmile.datasets.formats.dispatch import read_annotations
from mmsmile.datasets.formats.orientation import convert_to_annotated, convert_to_upright
from mmsmile.utils import image_io
from mmsmile.utils.errors import UserError
from mmsmile.utils.image_files import find_images, read_upright_size
from mmsmile.utils.image_io import compute_intensity_scale, read_image

STORED_BOX = (8, 0, 24, 8)


def save_rotated_image(path, orientation, size=(48, 32)):
    """Save a black image whose stored pixels are white in `STORED_BOX`."""
    image = Image.new("RGB", size)
    image.paste("white", STORED_BOX)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    image.save(path, exif=exif)


def save_voc_annotation(path, box, size):
    path.write_text(format_voc([("cat", box)], size))


def find_white_box(pixels):
    rows, columns = np.nonzero(pixels[..., 1] > 128)
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


def assert_boxes_cover_objects(annotations):
    for record in annotations.records:
        assert record.boxes.tolist() == [find_white_box(read_image(record.path))]
        assert read_image(record.path).shape == (record.height, record.width, 3)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp", "avif"])
def test_every_orientation_matches_pillow(tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    for orientation in range(1, 9):
        save_rotated_image(path, orientation)
        with path.open("rb") as file:
            expected = ImageOps.exif_transpose(Image.open(file))
        assert find_white_box(read_image(str(path))) == find_white_box(np.asarray(expected))
        assert read_upright_size(path) == expected.size


def test_exif_orientation_is_applied_according_to_the_annotated_size(tmp_path):
    stored = np.zeros((20, 40, 3), np.uint8)
    stored[:, :10] = 255
    exif = Image.Exif()
    # A clockwise rotation, which moves the white left edge to the top.
    exif[ExifTags.Base.Orientation] = 6
    path = str(tmp_path / "фото.jpg")
    Image.fromarray(stored).save(path, exif=exif)
    upright = read_image(path, (20, 40))
    assert upright[:8].min() > 200
    assert upright[12:].max() < 50
    assert read_image(path, (40, 20))[:, :8].min() > 200
    with pytest.raises(UserError, match="is 40×20, but its annotated size is 80×40"):
        read_image(path, (80, 40))


def test_annotations_in_stored_coordinates_are_converted(tmp_path):
    sizes = {orientation: (48, 32) for orientation in range(1, 9)} | {7: (32, 32)}
    for orientation, size in sizes.items():
        save_rotated_image(tmp_path / f"{orientation}.jpg", orientation, size)
        save_voc_annotation(tmp_path / f"{orientation}.xml", STORED_BOX, size)
    annotations = read_annotations(tmp_path, "train")
    assert_boxes_cover_objects(annotations)
    for record in annotations.records:
        assert convert_to_annotated(record.boxes, record).tolist() == [list(STORED_BOX)]
        assert convert_to_upright(np.array([STORED_BOX]), record).tolist() == record.boxes.tolist()

    # Result files are in the coordinates of the annotation files.
    entry = {"category_name": "cat", "bbox": [8, 0, 16, 8], "score": 1}
    path = save_json(tmp_path / "results.json", [entry | {"image_id": key} for key in sizes])
    detections = read_detections(path, annotations)
    assert detections.boxes.tolist() == [record.boxes[0].tolist() for record in annotations.records]
    write_detections(path, detections, annotations)
    assert [result["bbox"] for result in json.loads(path.read_text())] == [entry["bbox"]] * 8

    # A shot file with only the image rotated by 180° has no other evidence of its coordinates.
    write_coco(tmp_path / "shots.json", annotations.select_images([2]), {})
    assert_boxes_cover_objects(read_annotations(tmp_path / "shots.json", "train"))


def test_upright_annotations_are_kept_and_mixed_ones_can_be_ambiguous(tmp_path):
    save_rotated_image(tmp_path / "rotated.jpg", 3)
    save_voc_annotation(tmp_path / "rotated.xml", (24, 24, 40, 32), (48, 32))
    assert_boxes_cover_objects(read_annotations(tmp_path, "train"))
    save_rotated_image(tmp_path / "upright.jpg", 6)
    save_voc_annotation(tmp_path / "upright.xml", (24, 8, 32, 24), (32, 48))
    assert_boxes_cover_objects(read_annotations(tmp_path, "train"))
    save_rotated_image(tmp_path / "stored.jpg", 6)
    save_voc_annotation(tmp_path / "stored.xml", STORED_BOX, (48, 32))
    with pytest.raises(UserError, match=r"ambiguous: .*rotated\.jpg"):
        read_annotations(tmp_path, "train")


@pytest.mark.parametrize(
    ("mode", "suffix"), [("RGBA", "png"), ("LA", "png"), ("RGBA", "tif"), ("RGBA", "webp")]
)
def test_transparency_is_composited_on_white(tmp_path, mode, suffix):
    pixels = np.array([[[0, 0, 0, 0], [0, 0, 0, 255], [55, 55, 55, 51]]], np.uint8)
    path = str(tmp_path / f"a.{suffix}")
    Image.fromarray(pixels).convert(mode).save(path, lossless=True)
    assert read_image(path).tolist() == [[[255] * 3, [0] * 3, [215] * 3]]


@pytest.mark.parametrize("suffix", ["png", "gif"])
def test_transparent_palette_entry_becomes_white(tmp_path, suffix):
    image = Image.frombytes("P", (2, 1), bytes([0, 1]))
    image.putpalette([0, 0, 0, 200, 0, 0])
    image.save(tmp_path / f"a.{suffix}", transparency=0)
    assert read_image(str(tmp_path / f"a.{suffix}")).tolist() == [[[255] * 3, [0, 0, 200]]]


def test_16_bit_alpha_is_composited_and_all_zero_alpha_is_ignored(tmp_path):
    path = str(tmp_path / "a.png")
    cv2.imwrite(path, np.array([[[0, 0, 0, 0], [160, 320, 4000, 65535]]], np.uint16))
    assert read_image(path).tolist() == [[[255] * 3, [10, 20, 250]]]
    cv2.imwrite(path, np.array([[[1, 2, 3, 0]]], np.uint8))
    assert read_image(path).tolist() == [[[1, 2, 3]]]


@pytest.mark.parametrize(
    ("suffix", "channel_count"), [("png", 1), ("png", 3), ("tif", 1), ("tif", 3), ("pgm", 1)]
)
def test_dataset_has_one_intensity_scale(tmp_path, suffix, channel_count):
    paths = [str(tmp_path / f"{name}.{suffix}") for name in ("dark", "bright", "8-bit")]
    rows = [np.uint16([800, 900]), np.uint16([800, 4000]), np.uint8([50, 60])]
    for path, row in zip(paths, rows, strict=True):
        cv2.imwrite(path, np.dstack([row] * channel_count))
    assert compute_intensity_scale(paths) == 4095
    assert [read_image(path, None, 4095)[0, 0, 0] for path in paths] == [50, 50, 50]
    assert read_image(paths[1], intensity_scale=1023)[0, :, 0].tolist() == [200, 255]
    # Models stored without a scale were trained with one for each image.
    assert [read_image(path)[0, 0, 0] for path in paths] == [200, 50, 50]


@pytest.mark.parametrize("scale", [257, 16], ids=["16-bit", "12-bit"])
def test_high_bit_depth_grayscale_image_keeps_its_brightness(tmp_path, scale):
    gray = np.arange(256).reshape(16, 16)
    path = str(tmp_path / "a.png")
    cv2.imwrite(path, (gray * scale).astype(np.uint16))
    assert np.array_equal(read_image(path, (16, 16)), np.dstack([gray] * 3))


def test_image_of_a_greater_bit_depth_is_rejected(tmp_path):
    path = str(tmp_path / "a.png")
    cv2.imwrite(path, np.uint16([[800, 30_000, 40_000]]))
    with pytest.raises(UserError, match=r"a\.png has values up to 40000.*intensity_scale=65535"):
        read_image(path, intensity_scale=4095)
    assert read_image(path, intensity_scale=16383)[0, :, 0].tolist() == [12, 255, 255]


def test_intensity_scale_of_8_bit_data_needs_no_decoding(tmp_path, monkeypatch):
    paths = [str(tmp_path / f"a.{suffix}") for suffix in ("jpg", "png", "tif", "bmp", "webp")]
    for path in paths:
        Image.new("RGB", (4, 4)).save(path)
    monkeypatch.delattr(image_io.cv2, "imdecode")
    assert compute_intensity_scale(paths) is None


def test_every_image_type_is_decoded_or_named_in_an_error(tmp_path):
    names = ["a.JPG", "b.avif", "c.gif", "d.mpo", "e.jp2", "f.ppm"]
    for name in names:
        Image.new("RGB", (40, 32), (102, 102, 102)).save(tmp_path / name)
    for name in ("a.heic", "g.HEIC", "notes.txt"):
        (tmp_path / name).write_text("not decodable")
    *supported, unsupported = find_images(tmp_path)
    assert [path.name for path in supported] == names
    for path in supported:
        assert read_image(str(path), (40, 32)).mean() == pytest.approx(102, abs=2)
    with pytest.raises(UserError, match=r"g\.HEIC: HEIC images are not supported"):
        read_image(str(unsupported))


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}])
def test_jpeg_with_missing_data_is_an_error_and_padding_is_not(tmp_path, options):
    path = tmp_path / "a.jpg"
    noise = np.random.default_rng(0).integers(256, size=(80, 100, 3), dtype=np.uint8)
    Image.fromarray(noise).save(path, **options)
    expected = cv2.imread(str(path))
    content = path.read_bytes()
    end_marker = content[-2:]
    for intact in (content, content + b"trailer", content[:-2] + bytes(40) + end_marker):
        path.write_bytes(intact)
        assert np.array_equal(read_image(str(path)), expected)
    for damaged in (content[:2500] + end_marker, content[:2500] + content[3000:]):
        path.write_bytes(damaged)
        with pytest.raises(UserError, match=r"a\.jpg is damaged"):
            read_image(str(path))


@pytest.mark.parametrize("kept_fraction", [0, 0.5])
def test_truncated_image_is_rejected(scenes, tmp_path, kept_fraction):
    content = (scenes / "test/00001.jpg").read_bytes()
    path = tmp_path / "truncated.jpg"
    path.write_bytes(content[: int(kept_fraction * len(content))])
    with pytest.raises(UserError, match=r"truncated\.jpg is damaged"):
        read_image(str(path), (128, 128))


def list_images(directory, *new_files):
    for name in new_files:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()
    return [path.relative_to(directory).as_posix() for path in find_images(directory)]


def test_marked_directory_is_read_only_on_request(tmp_path):
    files = [
        "a.jpg",
        "visualizations/.mmsmile-output",
        "visualizations/b.jpg",
        "visualizations/nested/c.jpg",
    ]
    assert list_images(tmp_path, *files) == ["a.jpg"]
    assert list_images(tmp_path / "visualizations") == ["b.jpg", "nested/c.jpg"]


def test_unmarked_outputs_of_earlier_releases_are_skipped(tmp_path):
    write_coco(tmp_path / "out/predictions.json", make_annotations(make_record("a")), {})
    generated = [
        "model/val_results/results.json",
        "model/val_results/pictures/0000_a.jpg",
        "out/pictures/0000_a.jpg",
        "out/pictures/0007_stale.jpg",
    ]
    assert list_images(tmp_path, "a.jpg", *generated) == ["a.jpg"]


def test_pictures_directory_of_a_user_is_not_hidden(tmp_path):
    expected = ["pictures/0005_trip.jpg", "pictures/a.jpg"]
    save_json(tmp_path / "predictions.json", [])
    assert list_images(tmp_path, *expected) == expected
    write_coco(tmp_path / "predictions.json", make_annotations(make_record("pictures/a")), {})
    assert list_images(tmp_path, "pictures/0000_a.jpg") == expected
