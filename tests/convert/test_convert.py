"""Each source checkpoint is built in its documented format from a stock reference model."""

from collections import Counter

import numpy as np
import pytest
import torch
from fault_injection import assert_atomic
from helpers import SMALL_RCNN, build_rcnn_options, format_cfg_options
from mmengine.config import Config
from mmengine.logging import MessageHub
from mmengine.registry import MODELS, init_default_scope
from model_helpers import build_model, find_changed_keys, make_batch, read_state_dict

from mmsmile.cli import main
from mmsmile.config.loading import load_config
from mmsmile.convert import convert_checkpoint
from mmsmile.datasets.metainfo import COCO_BASE_CLASSES, COCO_CLASSES, COCO_NOVEL_CLASSES
from mmsmile.engine.training import train
from mmsmile.utils.errors import UserError

HEAD_PREFIX = "roi_head.bbox_head."
CAFFE_OPTIONS = SMALL_RCNN | {"task.backbone": "resnet50_caffe"}
CUSTOM_CLASS_OPTIONS = SMALL_RCNN | {
    "task.backbone": "resnet18",
    "task.benchmark": None,
    "task.split": None,
}


def build_stock_model(name, class_count, **overrides):
    """Return a small stock Faster R-CNN with random weights and statistics, and its config."""
    init_default_scope("mmdet")
    cfg = Config.fromstring(f"_base_ = 'mmdet::faster_rcnn/faster-rcnn_{name}_1x_coco.py'", ".py")
    small_options = {
        "neck.out_channels": 8,
        "rpn_head": dict(in_channels=8, feat_channels=8),
        "roi_head.bbox_roi_extractor.out_channels": 8,
        "roi_head.bbox_head": dict(in_channels=8, fc_out_channels=96, num_classes=class_count),
        "test_cfg.rpn.nms_pre": 20,
        "test_cfg.rcnn.score_thr": 0,
    }
    for key, value in (small_options | overrides).items():
        cfg.merge_from_dict({f"model.{key}": value})
    torch.manual_seed(0)
    model = MODELS.build(cfg.model).eval()
    for key, value in model.state_dict().items():
        if key.endswith("running_mean"):
            # Larger means would zero the later stages' activations, so all anchor scores would tie.
            value.uniform_(-0.1, 0.1)
        elif key.endswith("running_var"):
            value.uniform_(0.5, 1.5)
    return model, cfg


@torch.no_grad()
def assert_same_detections(stock_model, stock_classes, config, options, path):
    model = build_model(config, options | {"model.test_cfg.rcnn.score_thr": 0}).eval()
    model.load_state_dict(read_state_dict(path))
    classes = torch.load(path)["meta"]["classes"]
    actual, expected = (
        detector.test_step(make_batch([]))[0].pred_instances[:20]
        for detector in (model, stock_model)
    )
    actual_names = [classes[label] for label in actual.labels]
    assert actual_names == [stock_classes[label] for label in expected.labels]
    torch.testing.assert_close(actual.scores, expected.scores, atol=1e-5, rtol=1e-3)
    torch.testing.assert_close(actual.bboxes, expected.bboxes, atol=0.01, rtol=0)


def build_detectron2_state_dict(model):
    layers = {"backbone.bottom_up.stem.conv1": model.backbone.conv1}
    layers["backbone.bottom_up.stem.conv1.norm"] = model.backbone.bn1
    for stage in range(2, 6):
        for block_index, block in enumerate(getattr(model.backbone, f"layer{stage - 1}")):
            name = f"backbone.bottom_up.res{stage}.{block_index}"
            for layer_index in (1, 2, 3):
                layers[f"{name}.conv{layer_index}"] = getattr(block, f"conv{layer_index}")
                layers[f"{name}.conv{layer_index}.norm"] = getattr(block, f"bn{layer_index}")
            if block_index == 0:
                layers[f"{name}.shortcut"], layers[f"{name}.shortcut.norm"] = block.downsample
        layers[f"backbone.fpn_lateral{stage}"] = model.neck.lateral_convs[stage - 2].conv
        layers[f"backbone.fpn_output{stage}"] = model.neck.fpn_convs[stage - 2].conv
    rpn = model.rpn_head
    head = model.roi_head.bbox_head
    layers |= {
        "proposal_generator.rpn_head.conv": rpn.rpn_conv,
        "proposal_generator.rpn_head.objectness_logits": rpn.rpn_cls,
        "proposal_generator.rpn_head.anchor_deltas": rpn.rpn_reg,
        "roi_heads.box_head.fc1": head.shared_fcs[0],
        "roi_heads.box_head.fc2": head.shared_fcs[1],
        "roi_heads.box_predictor.cls_score": head.fc_cls,
        "roi_heads.box_predictor.bbox_pred": head.fc_reg,
    }
    weights = {
        f"{name}.{key}": value
        for name, layer in layers.items()
        for key, value in layer.state_dict().items()
    }
    weights["proposal_generator.anchor_generator.cell_anchors.0"] = torch.zeros(3, 4)
    return {key: value for key, value in weights.items() if "tracked" not in key}


@pytest.fixture(scope="module")
def caffe_model():
    model, _ = build_stock_model("r50-caffe_fpn", 80)
    # Compensate for the input's std of 1, as trained weights do.
    model.backbone.conv1.weight.data /= 57
    return model


def convert_content(tmp_path, content, config, options, **arguments):
    torch.save(content, tmp_path / "source.pth")
    (tmp_path / "converted.pth").unlink(missing_ok=True)
    report = convert_checkpoint(
        tmp_path / "source.pth", config, options, tmp_path / "converted.pth", **arguments
    )
    return tmp_path / "converted.pth", "\n".join(report)


def test_converted_tfa_coco_model_gives_same_detections(caffe_model, tmp_path):
    """TFA interleaves the novel classes, which mmsmile puts last, and takes unscaled BGR input."""
    weights = build_detectron2_state_dict(caffe_model)
    config = "tfa_fc/r101_coco_10shot.py"
    content = {"model": weights, "scheduler": {"milestones": Counter([7])}, "iteration": 9}
    path, report = convert_content(tmp_path, content, config, CAFFE_OPTIONS)
    assert f"Imported {len(weights) - 1} of the {len(weights)} tensors" in report
    assert "Dropped 1: anchors" in report
    assert_same_detections(caffe_model, COCO_CLASSES, config, CAFFE_OPTIONS, path)


def test_fsce_agcm_and_digeo_heads_are_converted(caffe_model, tmp_path):
    cosine_weights = build_detectron2_state_dict(caffe_model)
    predictor = "roi_heads.box_predictor."
    del cosine_weights[f"{predictor}cls_score.bias"]
    classifier_weight = cosine_weights[f"{predictor}cls_score.weight"]
    source_labels = [
        *(COCO_CLASSES.index(name) for name in COCO_BASE_CLASSES + COCO_NOVEL_CLASSES),
        80,
    ]

    fsce = cosine_weights | {"roi_heads.encoder.head.0.weight": torch.zeros(1)}
    path, report = convert_content(
        tmp_path, {"model": fsce}, "fsce/r101_coco_10shot.py", CAFFE_OPTIONS
    )
    assert torch.equal(
        read_state_dict(path)[f"{HEAD_PREFIX}fc_cls.weight"], classifier_weight[source_labels]
    )
    assert "Dropped 1: the projection head" in report

    agcm = cosine_weights | {f"{predictor}cls_score.scale_factor": torch.tensor([17.0])}
    path, _ = convert_content(tmp_path, {"model": agcm}, "agcm/r101_coco_10shot.py", CAFFE_OPTIONS)
    assert read_state_dict(path)[f"{HEAD_PREFIX}fc_cls.scale_factor"] == 17

    digeo = cosine_weights | {f"{predictor}mapping.weight": torch.eye(96)}
    digeo |= {
        key.replace(".box_", ".student_box_"): value + 1
        for key, value in digeo.items()
        if ".box_" in key
    }
    path, report = convert_content(
        tmp_path, {"model": digeo}, "digeo/r101_coco_10shot.py", CAFFE_OPTIONS
    )
    assert torch.equal(
        read_state_dict(path)[f"{HEAD_PREFIX}fc_cls.frame"], classifier_weight[source_labels] + 1
    )
    assert torch.equal(
        read_state_dict(path)[f"{HEAD_PREFIX}fc_cls.mapping.weight"], torch.eye(96) + 1
    )
    assert "DiGeo's teacher" in report


@pytest.mark.parametrize(
    ("config", "options", "extra_key", "message"),
    [
        (
            "tfa_fc/r101_coco_10shot.py",
            {},
            "roi_heads.mystery",
            "Unexpected keys: roi_heads.mystery",
        ),
        ("tfa/r101_coco_10shot.py", {}, None, f"Unexpected keys: {HEAD_PREFIX}fc_cls.bias"),
        ("tfa/r101_coco_base.py", {}, None, "has 80 classes, not 60"),
        ("tfa_fc/r101_coco_10shot.py", {"task.backbone": "resnet50"}, None, "in the caffe style"),
    ],
)
def test_mismatched_checkpoint_is_rejected(
    caffe_model, tmp_path, config, options, extra_key, message
):
    weights = build_detectron2_state_dict(caffe_model)
    if extra_key:
        weights[extra_key] = torch.zeros(1)
    with pytest.raises(UserError, match=message):
        convert_content(tmp_path, {"model": weights}, config, CAFFE_OPTIONS | options)
    assert not (tmp_path / "converted.pth").exists()
    if extra_key:
        _, report = convert_content(
            tmp_path, {"model": weights}, config, CAFFE_OPTIONS, drop=[extra_key]
        )
        assert "matched by --drop" in report


def build_stock_checkpoint(classes, **overrides):
    """Return a model and its mmengine checkpoint, with a log history and a config that raises."""
    resnet18_options = {"backbone.depth": 18, "neck.in_channels": [64, 128, 256, 512]}
    model, cfg = build_stock_model("r50_fpn", len(classes), **resnet18_options, **overrides)
    hub = MessageHub("stock")
    hub.update_scalar("train/loss", 1.0)
    hub.update_info("eta", np.float64(3))
    meta = {"cfg": f"raise SystemExit\n{cfg.pretty_text}", "dataset_meta": {"classes": classes}}
    return model, {"meta": meta, "state_dict": model.state_dict(), "message_hub": hub.state_dict()}


def test_mmfewshot_fsce_is_converted_without_contrastive_head(tmp_path):
    """`ContrastiveBBoxHead` has a classifier without bias, and MMDetection 2 stores `CLASSES`."""
    classes = ("owl", "red ball", "green box")
    expected = build_stock_checkpoint(classes)[1]["state_dict"]
    del expected[f"{HEAD_PREFIX}fc_cls.bias"]
    projection = torch.nn.Sequential(
        torch.nn.Linear(96, 96), torch.nn.ReLU(), torch.nn.Linear(96, 128)
    ).state_dict(prefix=f"{HEAD_PREFIX}contrastive_head.")
    content = {"meta": {"CLASSES": classes}, "state_dict": expected | projection}
    options = CUSTOM_CLASS_OPTIONS | {
        "task.base_classes": classes[:2],
        "task.novel_classes": classes[2:],
    }
    path, report = convert_content(tmp_path, content, "fsce/r101_voc_10shot.py", options)
    assert "Dropped 4: the projection head" in report
    actual = read_state_dict(path)
    assert all(
        torch.equal(actual[key], expected[key]) for key in expected if key.startswith(HEAD_PREFIX)
    )


def test_normalization_and_anchor_offset_conversion_preserves_detections(tmp_path):
    overrides = {
        "data_preprocessor": dict(
            mean=[103.53, 116.28, 123.675], std=[50, 60, 70], bgr_to_rgb=False
        ),
        "rpn_head.anchor_generator.center_offset": 0.5,
    }
    classes = ("owl", "red ball", "green box")
    stock_model, content = build_stock_checkpoint(classes, **overrides)
    path, _ = convert_content(tmp_path, content, "tfa/r101_voc_base.py", CUSTOM_CLASS_OPTIONS)
    assert_same_detections(
        stock_model,
        classes,
        "tfa/r101_voc_base.py",
        CUSTOM_CLASS_OPTIONS | {"task.base_classes": classes},
        path,
    )


def test_conversion_uses_published_image_size_and_never_overwrites(tmp_path):
    source = tmp_path / "stock.pth"
    work_dir = tmp_path / "run"
    torch.save(build_stock_checkpoint(("owl", "red ball", "green box"))[1], source)
    options = {key: value for key, value in CUSTOM_CLASS_OPTIONS.items() if key != "image_size"}
    arguments = source, "tfa_fc/r101_voc_10shot.py", options, work_dir / "final.pth"
    work_dir.mkdir()
    (work_dir / "last_checkpoint").write_text("iter_2.pth")
    with pytest.raises(UserError, match="contains an unfinished run"):
        convert_checkpoint(*arguments)
    (work_dir / "last_checkpoint").rename(work_dir / "notes.txt")
    assert_atomic(
        lambda: convert_checkpoint(*arguments), work_dir, 2, lambda files: "final.pth" in files
    )
    if not (work_dir / "final.pth").exists():
        convert_checkpoint(*arguments)
    test_pipeline = torch.load(work_dir / "final.pth")["meta"]["test_pipeline"]
    assert test_pipeline[1]["image_size"] == [1333, 800]
    with pytest.raises(UserError, match="exists"):
        convert_checkpoint(*arguments)


@pytest.mark.parametrize("base_classes", [["green box"], []])
def test_converted_stock_model_can_be_fine_tuned(scenes, tmp_path, base_classes):
    stock_model, content = build_stock_checkpoint(("owl", "red ball", "green box"))
    torch.save(content, tmp_path / "stock.pth")
    arguments = [f"{tmp_path}/stock.pth", "tfa/r101_voc_base.py", "--out", f"{tmp_path}/base.pth"]
    assert main(["convert", *arguments, *format_cfg_options(CUSTOM_CLASS_OPTIONS)]) == 0
    options = {
        "load_from": f"{tmp_path}/base.pth",
        "task.base_classes": base_classes,
        "optim_wrapper.optimizer.lr": 0.0,
    }
    final_path = train(
        load_config("tfa_fc/r101_voc_10shot.py", build_rcnn_options(scenes, tmp_path) | options)
    )
    classifier_weight = read_state_dict(final_path)[f"{HEAD_PREFIX}fc_cls.weight"]
    assert torch.load(tmp_path / "base.pth")["meta"]["base_model"] is None
    source_weight = stock_model.roi_head.bbox_head.fc_cls.weight
    assert torch.equal(
        classifier_weight[: len(base_classes)], source_weight[2 : 2 + len(base_classes)]
    )
    assert torch.equal(classifier_weight[-1], source_weight[-1])


def test_novel_class_leakage_and_anchor_mismatch_are_rejected(tmp_path):
    options = SMALL_RCNN | {"task.backbone": "resnet18"}
    with pytest.raises(UserError, match="trained on the novel classes person"):
        convert_content(
            tmp_path, build_stock_checkpoint(COCO_CLASSES)[1], "tfa/r101_coco_base.py", options
        )
    content = build_stock_checkpoint(("a",), **{"rpn_head.anchor_generator.scales": [4]})[1]
    with pytest.raises(UserError, match=r"scales = \[4\], but the config has \[8\]"):
        convert_content(tmp_path, content, "tfa/r101_coco_base.py", CUSTOM_CLASS_OPTIONS)


def test_imted_is_written_to_default_base_checkpoint_path(tmp_path):
    options = {"model.backbone": dict(width=24, depth=1), "model.neck.in_channels": 24}
    options |= {"model.roi_head.bbox_roi_extractor.channels": 24, "task.work_root": str(tmp_path)}
    options |= {
        "model.roi_head.bbox_head": dict(in_channels=24, width=16, depth=1),
        "pyramid_channels": 8,
    }
    state_dict = build_model("imted/vit_b_coco_base.py", options).state_dict()
    expected_weights = {
        key: torch.rand(value.shape).to(value.dtype) for key, value in state_dict.items()
    }
    imted_weights = {}
    for key, value in expected_weights.items():
        imted_key = key.replace("bbox_roi_extractor.modulator.", "mfm_")
        imted_weights[imted_key.replace("mfm_project", "mfm_fc")] = value
    assert {"roi_head.mfm_factor", "roi_head.mfm_fc.bias"} <= imted_weights.keys()
    content = {
        "state_dict": imted_weights,
        "meta": {"CLASSES": COCO_CLASSES},
        "amp": {"loss_scaler0": {}},
    }
    torch.save(content, tmp_path / "imted.pth")
    convert_checkpoint(tmp_path / "imted.pth", "imted/vit_b_coco_base.py", options)
    actual_weights = read_state_dict(tmp_path / "imted/vit_b_coco_base/coco/final.pth")
    assert find_changed_keys(expected_weights, actual_weights) == set()
    with pytest.raises(UserError, match="exists"):
        convert_checkpoint(tmp_path / "imted.pth", "imted/vit_b_coco_base.py", options)


def test_voc_checkpoint_requires_explicit_split(tmp_path):
    content = {"model": build_detectron2_state_dict(build_stock_model("r50-caffe_fpn", 15)[0])}
    with pytest.raises(UserError, match="which VOC split"):
        convert_content(tmp_path, content, "tfa/r101_voc_base.py", CAFFE_OPTIONS)
    path, _ = convert_content(
        tmp_path, content, "tfa/r101_voc_base.py", CAFFE_OPTIONS | {"task.split": 2}
    )
    assert torch.load(path)["meta"]["classes"][:2] == ["bicycle", "bird"]


def test_class_names_are_normalized(tmp_path):
    content = build_stock_checkpoint(("cafe\u0301 ",))[1]
    path, _ = convert_content(tmp_path, content, "tfa/r101_voc_base.py", CUSTOM_CLASS_OPTIONS)
    assert torch.load(path)["meta"]["classes"] == ["caf\u00e9"]
