import pytest
from helpers import make_annotations, make_detections, make_record

from mmsmile.evaluation.functional.scores import evaluate_detections
from mmsmile.utils.errors import UserError

BOX = (0, 0, 10, 10)
OTHER_BOX = (20, 20, 30, 30)
ANNOTATIONS = make_annotations(
    make_record(0, ("a", BOX), ("b", BOX), ("c", BOX), ("c", OTHER_BOX, "difficult")),
    classes="abcd",
)
pytestmark = pytest.mark.parametrize("metric", ["voc07", "voc12", "coco"])


def test_group_means_exclude_a_class_without_ground_truth(metric):
    detections = make_detections(
        (0, 0, BOX, 1), (0, 2, OTHER_BOX, 1), (0, 2, BOX, 0.5), (0, 3, BOX, 1)
    )
    scores = evaluate_detections(ANNOTATIONS, detections, metric, novel_classes=["c", "d"])
    summary = scores.compute_summary()
    assert [summary[key] for key in ("AP", "bAP50", "nAP75")] == pytest.approx([200 / 3, 50, 100])
    assert scores.per_class["d"] == {"AP": None, "AP50": None, "AP75": None}
    rows = [line.split() for line in scores.format_table().splitlines()]
    assert ["d", "(novel)", "-", "-", "-"] in rows
    assert ["base", "50.00", "50.00", "50.00"] in rows


def test_ap_is_zero_without_detections(metric):
    scores = evaluate_detections(ANNOTATIONS, make_detections(), metric)
    assert scores.compute_summary() == {"AP": 0, "AP50": 0, "AP75": 0}


def test_unknown_novel_class_is_rejected(metric):
    with pytest.raises(UserError, match="'e'"):
        evaluate_detections(ANNOTATIONS, make_detections(), metric, ["e"])


def test_unknown_metric_is_rejected(metric):
    with pytest.raises(UserError, match=metric.upper()):
        evaluate_detections(ANNOTATIONS, make_detections(), metric.upper())
