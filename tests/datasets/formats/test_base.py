import re

import pytest
from helpers import ROOT, collect_boxes

from mmsmile.datasets.formats import dispatch
from mmsmile.utils.errors import UserError


@pytest.fixture
def csv_format(monkeypatch):
    """The example format of the manual, added to `FORMATS`."""
    page = (ROOT / "docs/advanced_guides/extending.md").read_text()
    namespace = {}
    exec(re.search(r"```python\n(import csv\n.*?)```", page, flags=re.DOTALL)[1], namespace)
    annotation_format = namespace["CsvFormat"]()
    monkeypatch.setattr(dispatch, "FORMATS", (*dispatch.FORMATS, annotation_format))
    return annotation_format


def test_documented_format_round_trips(csv_format, scenes, tmp_path):
    expected = dispatch.read_annotations(scenes / "test.json", "test")
    csv_format.write(expected, tmp_path)
    actual = dispatch.read_annotations(tmp_path / "boxes.csv", "test")
    assert collect_boxes(actual.records) == collect_boxes(expected.records)


@pytest.mark.parametrize("box", ["50,50,10,60", "1,1,10,nan"])
def test_boxes_of_any_format_are_validated(csv_format, scenes, tmp_path, box):
    image_path = next(scenes.glob("test/*.jpg"))
    (tmp_path / "boxes.csv").write_text(f"{image_path},a,1,1,9,9\n{image_path},a,{box}\n")
    with pytest.raises(UserError, match=f"{image_path.name} must be finite"):
        dispatch.read_annotations(tmp_path / "boxes.csv", "train")
