import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from mmsmile.config.build import build_detector
from mmsmile.engine.checkpoint import load_weights_by_class_name
from mmsmile.models.weights.head_expansion import CLASSIFIER_KEYS, REGRESSOR_KEYS, expand_box_head

class_lists = st.lists(st.sampled_from("abcdef"), min_size=1, unique=True)


def build_head_weights(classes, is_class_agnostic=False):
    row_counts = (len(classes) + 1, 4 if is_class_agnostic else 4 * len(classes))
    return {
        key: torch.randn(row_count, *shape)
        for keys, row_count in zip((CLASSIFIER_KEYS[:2], REGRESSOR_KEYS), row_counts, strict=True)
        for key, shape in zip(keys, ([3], []), strict=True)
    }


def group_rows_by_class(tensor, classes):
    return dict(zip(classes, (rows.tolist() for rows in tensor.chunk(len(classes))), strict=True))


@given(class_lists, class_lists, st.booleans())
def test_rows_are_remapped_by_class_name(old_classes, new_classes, keep_regressor):
    old_weights = build_head_weights(old_classes)
    new_weights = build_head_weights(new_classes)
    expanded = expand_box_head(old_weights, old_classes, new_weights, new_classes, keep_regressor)
    for key in old_weights:
        extra = ["background"] if key in CLASSIFIER_KEYS else []
        retained_rows = (
            group_rows_by_class(old_weights[key], old_classes + extra)
            if extra or keep_regressor
            else {}
        )
        initial_rows = group_rows_by_class(new_weights[key], new_classes + extra)
        expected = {name: retained_rows.get(name, rows) for name, rows in initial_rows.items()}
        assert group_rows_by_class(expanded[key], new_classes + extra) == expected


@given(class_lists)
def test_class_agnostic_regressor_is_preserved(classes):
    old_weights = build_head_weights(classes, is_class_agnostic=True)
    new_classes = [*classes, "new"]
    expanded = expand_box_head(
        old_weights,
        classes,
        build_head_weights(new_classes, is_class_agnostic=True),
        new_classes,
        keep_regressor=False,
    )
    assert all(torch.equal(expanded[key], old_weights[key]) for key in REGRESSOR_KEYS)


@pytest.mark.parametrize("classifier", [None, "CosineClassifier", "CosineMarginClassifier"])
@settings(max_examples=8)
@given(
    old_classes=class_lists, extra=st.lists(st.sampled_from("xyz"), unique=True), rng=st.randoms()
)
def test_expanded_model_preserves_logits_and_deltas(classifier, old_classes, extra, rng):
    def build_roi_model(classes):
        box_head = dict(
            type="Shared2FCBBoxHead", in_channels=2, fc_out_channels=8, num_classes=len(classes)
        )
        extractor = dict(type="EncoderRoIExtractor", channels=2)
        components = dict(
            bbox_head=box_head,
            bbox_roi_extractor=extractor,
            classifier=classifier and dict(type=classifier),
        )
        return nn.ModuleDict(
            {"roi_head": build_detector(dict(type="FewShotRoIHead", **components))}
        ).eval()

    new_classes = rng.sample(old_classes + extra, len(old_classes + extra))
    old_model = build_roi_model(old_classes)
    new_model = build_roi_model(new_classes)
    checkpoint = {"state_dict": old_model.state_dict(), "meta": {"classes": old_classes}}
    load_weights_by_class_name(new_model, new_classes, checkpoint, "memory")
    pooled = torch.randn(5, 2, 7, 7)
    new_labels = [new_classes.index(name) for name in old_classes]
    logits, deltas = old_model.roi_head.bbox_head(pooled)
    new_logits, new_deltas = new_model.roi_head.bbox_head(pooled)
    torch.testing.assert_close(new_logits[:, [*new_labels, -1]], logits)
    torch.testing.assert_close(new_deltas.view(5, -1, 4)[:, new_labels].flatten(1), deltas)
