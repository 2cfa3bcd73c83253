import numpy as np
import pytest
from helpers import make_annotations, make_detections, make_record
from PIL import Image

from mmsmile.utils.image_files import find_images
from mmsmile.visualization import fonts
from mmsmile.visualization.detections import draw_detections_to_file, publish_visualizations


@pytest.mark.parametrize("names", [("кошка", "мышка"), ("café", "cafè"), ("猫", "犬")])
def test_non_ascii_names_get_different_captions(tmp_path, names):
    """A font without their glyphs draws the same placeholder boxes for both names."""
    images = set()
    for name in names:
        pixels = np.zeros((80, 100, 3), np.uint8)
        boxes = np.array([[10.0, 10, 60, 60]])
        draw_detections_to_file(tmp_path / "a.jpg", pixels, boxes, np.array([0.9]), [0], [name])
        images.add((tmp_path / "a.jpg").read_bytes())
    assert len(images) == 2


def test_fonts_fall_back_to_installed_ones_and_then_to_code_points(monkeypatch):
    math_font = fonts.DEFAULT_FONT.replace("DejaVuSans", "STIXGeneral")
    monkeypatch.setattr("matplotlib.font_manager.findSystemFonts", lambda: ["absent", math_font])
    choose_font = fonts.choose_font.__wrapped__
    assert choose_font("кошка") == (fonts.DEFAULT_FONT, "кошка")
    assert choose_font("𝒜") == (math_font, "𝒜")
    assert choose_font("a猫") == (fonts.DEFAULT_FONT, "a<U+732B>")


def test_visualizations_replace_earlier_ones_and_are_not_listed_as_inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "ab":
        Image.new("RGB", (200, 200)).save(f"{name}.jpg")
    # The second directory contains the input images, so a subdirectory is used.
    cases = [(tmp_path / "output", tmp_path / "output"), (tmp_path, tmp_path / "pictures")]
    for output_directory, expected_directory in cases:
        for name in "ab":
            annotations = make_annotations(make_record(name), classes=["x"])
            publish_visualizations(output_directory, annotations, make_detections())
        assert [path.name for path in expected_directory.glob("*.jpg")] == ["0000_b.jpg"]
    assert [path.name for path in find_images(tmp_path)] == ["a.jpg", "b.jpg"]
