import pytest
from helpers import make_annotations, make_detections, make_record, read_detections

from mmsmile.datasets.formats.coco.parser import read_coco
from mmsmile.evaluation.functional.tide import compute_error_breakdown

FIRST = (0, 0, 10, 10)
SECOND = (20, 0, 30, 10)
# IoU 0.3 with SECOND.
SECOND_SHRUNK = (20, 0, 23, 10)
OTHER = (40, 0, 50, 10)
EMPTY = (60, 0, 70, 10)
NO_LOSS = dict.fromkeys(("Cls", "Loc", "Both", "Dupe", "Bkg", "Miss", "FP", "FN"), 0)
# Of the 101 recall points, 51 are at most 0.5.
HALF_RECALL_AP = 100 * 51 / 101


def analyze(objects, predictions):
    annotations = make_annotations(make_record(0, *objects), classes="ab")
    return compute_error_breakdown(annotations, make_detections(*((0, *p) for p in predictions)))


@pytest.mark.parametrize(
    ("box", "error_type"),
    [
        (FIRST, "Dupe"),
        ((0, 0, 5, 10), "Loc"),  # IoU exactly 0.5, with a box that is already matched.
        ((0, 0, 1, 10), "Loc"),  # IoU exactly 0.1.
        (OTHER, "Cls"),
        ((40, 0, 43, 10), "Both"),
        ((40, 0, 41, 10), "Bkg"),  # IoU exactly 0.1, with another class.
        (EMPTY, "Bkg"),
    ],
)
def test_a_false_positive_between_two_true_positives(box, error_type):
    """It lowers the precision of class a to 2/3 at the 50 recall points above 0.5."""
    breakdown = analyze(
        [("a", FIRST), ("a", SECOND), ("b", OTHER)],
        [(0, FIRST, 0.9), (0, box, 0.8), (0, SECOND, 0.7), (1, OTHER, 0.9)],
    )
    expected_loss = 100 * (50 / 101) * (1 / 3) / 2
    assert breakdown.error_types.tolist() == ["", error_type, "", ""]
    assert breakdown.ap50 == pytest.approx(100 - expected_loss)
    assert breakdown.lost_ap == pytest.approx(
        NO_LOSS | {error_type: expected_loss, "FP": expected_loss}
    )


def test_an_undetected_box_is_a_miss():
    breakdown = analyze([("a", FIRST), ("a", SECOND)], [(0, FIRST, 0.9)])
    expected_loss = 100 - HALF_RECALL_AP
    assert breakdown.lost_ap == pytest.approx(
        NO_LOSS | {"Miss": expected_loss, "FN": expected_loss}
    )


@pytest.mark.parametrize(("cls_score", "corrected_type"), [(0.6, "Cls"), (0.4, "Loc")])
def test_only_the_top_ranked_error_recovers_a_box(cls_score, corrected_type):
    breakdown = analyze(
        [("a", FIRST), ("a", SECOND), ("b", OTHER)],
        [(0, FIRST, 0.9), (1, OTHER, 0.9), (0, SECOND_SHRUNK, 0.5), (1, SECOND, cls_score)],
    )
    expected_loss = (100 - HALF_RECALL_AP) / 2
    assert breakdown.lost_ap == pytest.approx(
        NO_LOSS | {corrected_type: expected_loss, "FN": expected_loss}
    )


@pytest.mark.parametrize("flag", ["crowd", "difficult"])
def test_a_detection_within_an_ignored_region_costs_nothing(flag):
    breakdown = analyze(
        [("a", FIRST), ("a", SECOND, flag)], [(0, SECOND_SHRUNK, 0.9), (0, FIRST, 0.5)]
    )
    assert (breakdown.ap50, breakdown.lost_ap) == (100, NO_LOSS)


def test_a_class_with_only_false_positives_has_ap_zero():
    breakdown = analyze([("a", FIRST)], [(0, FIRST, 0.9), (1, EMPTY, 0.1)])
    assert (breakdown.ap50, breakdown.lost_ap) == (50, NO_LOSS | {"Bkg": 50})


def test_cocoapi_sample_matches_tidecv(real_data):
    """The expected values are those of tidecv 1.0.1."""
    directory = real_data / "evaluation/coco"
    annotations = read_coco(directory / "instances_val2014_100.json")
    result_file = directory / "instances_val2014_fakebbox100_results.json"
    breakdown = compute_error_breakdown(annotations, read_detections(result_file, annotations))
    expected = [22.246040, 0.227891, 0, 0.018973, 0, 8.523574, 6.821588, 17.684979]
    assert breakdown.ap50 == pytest.approx(64.204989, abs=1e-6)
    assert list(breakdown.lost_ap.values()) == pytest.approx(expected, abs=1e-6)
