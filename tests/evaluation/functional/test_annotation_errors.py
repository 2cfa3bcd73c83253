from helpers import make_annotations, make_detections, make_record

from mmsmile.evaluation.functional.annotation_errors import (
    AnnotationError,
    find_duplicate_boxes,
    find_missing_annotations,
    find_wrong_classes,
)
from mmsmile.evaluation.functional.matching import match_detections

BOXES = [(20 * index, 0, 20 * index + 10, 10) for index in range(6)]


def match(objects, predictions=()):
    annotations = make_annotations(make_record(0), make_record(1, *objects), classes="abc")
    return match_detections(annotations, make_detections(*predictions))


def test_missing_annotations_are_confident_and_overlap_no_box():
    matches = match(
        [("a", BOXES[0]), ("b", BOXES[1], "difficult"), ("b", (40, 0, 70, 50), "crowd")],
        [
            (1, 0, (0, 0, 4, 10), 0.9),  # A localization error.
            (1, 0, BOXES[1], 0.9),
            (1, 0, BOXES[2], 0.9),
            (1, 0, BOXES[4], 0.4),
            (1, 0, BOXES[5], 0.6),
            (0, 0, BOXES[0], 0.8),
        ],
    )
    expected = [AnnotationError(0, (), 5), AnnotationError(1, (), 4)]
    assert find_missing_annotations(matches, 0.5) == expected


def test_a_wrong_class_must_outscore_the_annotated_class():
    matches = match(
        [("a", BOXES[0]), ("a", BOXES[1]), ("a", BOXES[2]), ("a", BOXES[3], "difficult")],
        [
            (1, 0, BOXES[0], 0.9),
            (1, 1, BOXES[0], 0.8),
            (1, 0, BOXES[1], 0.6),
            (1, 1, BOXES[1], 0.7),
            (1, 1, BOXES[2], 0.6),
            (1, 2, BOXES[2], 0.9),
            (1, 1, BOXES[3], 0.9),
        ],
    )
    expected = [AnnotationError(1, (2,), 5), AnnotationError(1, (1,), 3)]
    assert find_wrong_classes(matches, 0.5) == expected


def test_duplicate_boxes_may_differ_in_class_but_are_not_crowds():
    matches = match(
        [
            ("a", BOXES[0]),
            ("a", (0, 0, 10, 9.5)),
            ("a", (0, 0, 10, 8)),
            ("a", BOXES[1]),
            ("b", BOXES[1]),
            ("a", BOXES[2], "crowd"),
            ("a", BOXES[2]),
        ]
    )
    assert find_duplicate_boxes(matches) == [AnnotationError(1, (3, 4)), AnnotationError(1, (0, 1))]
