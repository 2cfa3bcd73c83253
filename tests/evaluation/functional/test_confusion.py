from helpers import make_annotations, make_detections, make_record

from mmsmile.evaluation.functional.confusion import compute_confusion_matrix

BOX_A = (0, 0, 10, 10)
BOX_B = (50, 50, 60, 60)


def test_each_box_counts_once_under_its_top_scoring_match():
    annotations = make_annotations(
        make_record(0, ("cat", BOX_A), ("dog", BOX_B)),
        make_record(1, ("cat", BOX_A), ("cat", BOX_B), ("dog", BOX_A, "difficult")),
        make_record(2, ("dog", BOX_A)),
    )
    detections = make_detections(
        (0, 0, BOX_A, 0.6),
        (0, 1, BOX_A, 0.9),  # The cat is misclassified as a dog.
        (0, 0, (50, 50, 60, 54), 0.99),  # Below the IoU threshold.
        (0, 1, BOX_B, 0.4),
        (1, 0, BOX_A, 0.5),
        (1, 0, BOX_B, 0.2),  # Below the score threshold.
    )
    assert compute_confusion_matrix(annotations, detections).tolist() == [[1, 1, 1], [0, 1, 1]]
    empty_matrix = compute_confusion_matrix(annotations, make_detections())
    assert empty_matrix.tolist() == [[0, 0, 3], [0, 0, 2]]
