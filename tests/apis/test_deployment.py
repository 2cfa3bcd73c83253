"""ONNX export, and inference with the exported file. Only the fixture traces a model."""

import json
import shutil
import subprocess
import sys

import cv2
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from fault_injection import assert_atomic
from helpers import ROOT
from onnx import TensorProto, helper, numpy_helper
from PIL import Image
from release_fixtures import extract_release

from mmsmile import Detector
from mmsmile.apis import export
from mmsmile.apis.deployment import graph
from mmsmile.apis.deployment.pillow_resize import resize_like_pillow
from mmsmile.apis.deployment.quantization import quantize_weights
from mmsmile.apis.deployment.rcnn_graph import RcnnDetector, RcnnPreprocessor
from mmsmile.apis.deployment.runtime import OnnxModel
from mmsmile.apis.deployment.verification import FLOAT32_TOLERANCE, compute_matched_fraction
from mmsmile.cli import main
from mmsmile.engine.inference import TrainedModel
from mmsmile.engine.work_dirs.model_files import is_exported_model
from mmsmile.utils.errors import UserError


@pytest.fixture(scope="module")
def detector(fitted_model):
    return Detector(fitted_model, "cpu")


@pytest.fixture(scope="module")
def onnx_detector(exported_model):
    return Detector(exported_model)


@pytest.fixture(scope="module")
def image(scenes):
    """Not square, and not of the model's size."""
    return Image.open(scenes / "train/00002.jpg").resize((200, 170))


@pytest.fixture(scope="module")
def release_directory(tmp_path_factory):
    return extract_release("0.2.0", tmp_path_factory.mktemp("release"))


@pytest.fixture
def skip_tracing(exported_model, monkeypatch):
    """Make `export_onnx` reuse the graph of `exported_model`."""
    monkeypatch.setattr(graph, "build_onnx_model", lambda *_: onnx.load(exported_model))


def save_with_metadata(source, path, **changes):
    """Copy an ONNX file with changed metadata. The value None removes a key."""
    model = onnx.load(source)
    properties = {entry.key: entry.value for entry in model.metadata_props} | changes
    helper.set_model_props(model, {key: value for key, value in properties.items() if value})
    onnx.save(model, path)
    return path


def assert_same_detections(actual, expected):
    assert actual.names == expected.names
    np.testing.assert_allclose(actual.boxes, expected.boxes, atol=0.1)
    np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-3)


def test_onnxruntime_alone_gives_the_same_detections(exported_model, detector, image, capfd):
    assert is_exported_model(exported_model)
    assert b".py" not in exported_model.read_bytes()[:100_000]
    opsets = onnx.load(exported_model).opset_import
    assert [(opset.domain, opset.version) for opset in opsets] == [("", 20)]
    session = onnxruntime.InferenceSession(exported_model)
    assert [value.name for value in session.get_inputs()] == ["image"]
    assert [value.name for value in session.get_outputs()] == ["boxes", "scores", "labels"]
    classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
    detection_counts = []
    inputs = [image, image.resize((97, 131)), image.resize((640, 480)), image.crop((0, 0, 40, 1))]
    for input_image in inputs:
        boxes, scores, labels = session.run(None, {"image": np.asarray(input_image)})
        (expected,) = detector.predict(input_image)
        assert tuple(classes[label] for label in labels) == expected.names
        np.testing.assert_allclose(boxes, expected.boxes, atol=0.1)
        np.testing.assert_allclose(scores, expected.scores, atol=1e-3)
        detection_counts.append(len(boxes))
    assert all(detection_counts[:3])
    assert not capfd.readouterr().err


def test_detector_returns_detections_below_the_graphs_threshold(onnx_detector, detector, image):
    (expected,) = detector.predict(image, 0.05)
    assert expected.scores.min() < 0.3
    assert_same_detections(onnx_detector.predict(image, 0.05)[0], expected)
    assert_same_detections(onnx_detector.predict(image)[0], detector.predict(image)[0])


def test_evaluation_equals_the_checkpoints(
    exported_model, fitted_model, write_color_dataset, tmp_path, capsys
):
    test_path = write_color_dataset("test", "red", "green")
    arguments = ["evaluate", str(test_path), str(exported_model), "--json", "--out", str(tmp_path)]
    assert main(arguments) == 0
    actual = json.loads(capsys.readouterr().out)
    expected = json.loads((fitted_model / "val_results/results.json").read_text())
    assert actual["AP"] == pytest.approx(expected["AP"], abs=0.1)
    assert actual["precision"] == pytest.approx(expected["precision"])


def test_the_file_does_not_identify_training_images(exported_model, fitted_model):
    digests = torch.load(fitted_model / "final.pth")["meta"]["training_images"]
    content = exported_model.read_bytes()
    assert digests
    assert not any(digest.encode() in content for digest in digests)


def test_the_commands_import_no_torch(exported_model, write_color_dataset, image, tmp_path):
    image.save(tmp_path / "a.png")
    encoder = cv2.VideoWriter(str(tmp_path / "b.avi"), cv2.VideoWriter.fourcc(*"FFV1"), 5, (64, 64))
    encoder.write(np.zeros((64, 64, 3), np.uint8))
    encoder.release()
    predict = ["predict", exported_model, tmp_path / "a.png", tmp_path / "b.avi", "--out"]
    commands = [
        [*predict, tmp_path / "default"],
        [*predict, tmp_path / "yolo", "--format", "yolo"],
        ["evaluate", write_color_dataset("test", "red"), exported_model, "--out", tmp_path / "e"],
    ]
    program = (
        "import json, sys; sys.modules['torch'] = None; from mmsmile.cli import main; "
        "sys.exit(any(map(main, json.loads(sys.argv[1]))))"
    )
    command = [sys.executable, "-c", program, json.dumps(commands, default=str)]
    subprocess.run(command, cwd=ROOT, check=True)
    assert json.loads((tmp_path / "default/predictions.json").read_text())["annotations"]
    assert (tmp_path / "yolo/data.yaml").is_file()
    assert (tmp_path / "e/report.html").is_file()


def test_export_stores_the_settings_of_the_checkpoint(
    fitted_model, detector, image, skip_tracing, tmp_path
):
    content = torch.load(fitted_model / "final.pth")
    content["meta"] |= {"intensity_scale": 4095, "score_threshold": 0.1}
    content["meta"]["task"] |= {"base_classes": ["red"], "novel_classes": ["green"]}
    torch.save(content, tmp_path / "m.pth")
    assert main(["export", str(tmp_path / "m.pth")]) == 0
    onnx_detector = Detector(tmp_path / "m.onnx")
    assert onnx_detector.summary.novel_classes == ("green",)
    (expected,) = detector.predict(image, 0.1)
    assert expected.scores.min() < 0.3
    (actual,) = onnx_detector.predict(np.asarray(image).astype(np.uint16) * 16)
    assert_same_detections(actual, expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"mmsmile_version": None}, "Expected an ONNX file that `mmsmile export` wrote"),
        ({"format_version": "1"}, "Export the checkpoint again"),
        ({"format_version": "3"}, "Upgrade mmsmile"),
        ({"classes": "[red"}, "invalid metadata"),
        ({"min_score": None}, "invalid metadata.*min_score"),
        ({"classes": '["red"]'}, "returned the label 1"),
    ],
)
def test_invalid_metadata_is_rejected(exported_model, image, tmp_path, changes, message):
    path = save_with_metadata(exported_model, tmp_path / "m.onnx", **changes)
    with pytest.raises(UserError, match=rf"m\.onnx .*{message}"):
        Detector(path).predict(image)


@pytest.mark.parametrize("byte_count", [0, 10, 100_000])
def test_a_truncated_file_is_rejected(exported_model, tmp_path, byte_count):
    (tmp_path / "m.ONNX").write_bytes(exported_model.read_bytes()[:byte_count])
    with pytest.raises(UserError, match=r"m\.ONNX: it is damaged"):
        Detector(tmp_path / "m.ONNX")


def test_a_foreign_or_missing_file_is_rejected(tmp_path):
    with pytest.raises(UserError, match=r"m\.onnx does not exist"):
        Detector(tmp_path / "m.onnx")
    onnx.save(build_matmul_model(np.eye(2, dtype=np.float32)), tmp_path / "m.onnx")
    with pytest.raises(UserError, match=r"m\.onnx has no mmsmile_version"):
        Detector(tmp_path / "m.onnx")


def test_unsupported_options_and_a_missing_runtime_are_reported(exported_model, monkeypatch):
    with pytest.raises(UserError, match="device='cuda' needs a checkpoint"):
        Detector(exported_model, "cuda")
    with pytest.raises(UserError, match="preset='fast' needs a checkpoint"):
        Detector(exported_model, preset="fast")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(UserError, match="pip install onnxruntime"):
        Detector(exported_model)


@pytest.mark.parametrize(("value", "expected"), [("1", 1), ("2,1", 2), ("", 0)])
def test_the_thread_count_follows_omp_num_threads(exported_model, monkeypatch, value, expected):
    monkeypatch.setenv("OMP_NUM_THREADS", value)
    options = OnnxModel(exported_model)._session.get_session_options()
    assert options.intra_op_num_threads == expected


def test_export_rejects_invalid_arguments(fitted_model, exported_model, tmp_path, capsys):
    (tmp_path / "user.onnx").write_text("another model")
    assert main(["export", str(fitted_model), "--out", str(tmp_path / "user.onnx")]) == 1
    assert (tmp_path / "user.onnx").read_text() == "another model"
    assert main(["export", str(exported_model)]) == 1
    assert "Expected a checkpoint" in capsys.readouterr().err


def test_export_of_an_unsupported_model_names_the_supported_ones(release_directory, capsys):
    assert main(["export", str(release_directory / "vit/base")]) == 1
    assert "dinov2_s" in capsys.readouterr().err


def test_a_graph_that_fails_verification_replaces_nothing(
    fitted_model, exported_model, skip_tracing, tmp_path
):
    content = torch.load(fitted_model / "final.pth")
    content["state_dict"]["roi_head.bbox_head.fc_reg.bias"] += 1
    torch.save(content, tmp_path / "m.pth")
    path = shutil.copy(exported_model, tmp_path / "m.onnx")
    with pytest.raises(UserError, match="failed verification"):
        export.export_onnx(tmp_path / "m.pth", path, threshold=0.5)
    assert path.read_bytes() == exported_model.read_bytes()


def test_a_model_without_detections_is_verified_below_its_cutoff(
    fitted_model, image, skip_tracing, tmp_path
):
    content = torch.load(fitted_model / "final.pth")
    content["meta"]["model"]["test_cfg"]["rcnn"]["score_thr"] = 1.0
    torch.save(content, tmp_path / "m.pth")
    export.export_onnx(tmp_path / "m.pth", tmp_path / "m.onnx")
    assert not len(Detector(tmp_path / "m.onnx").predict(image, 0)[0])


def test_a_fault_at_any_point_of_export_keeps_the_file(
    fitted_model, exported_model, skip_tracing, tmp_path, monkeypatch
):
    trained_model = TrainedModel(fitted_model / "final.pth", "cpu")
    monkeypatch.setattr(export, "TrainedModel", lambda *_: trained_model)
    path = shutil.copy(exported_model, tmp_path / "m.onnx")
    assert_atomic(lambda: export.export_onnx(fitted_model, path, threshold=0.5), tmp_path)


def test_int8_stores_the_encoder_in_a_quarter_of_the_bytes(
    fitted_model, exported_model, detector, image, skip_tracing, tmp_path
):
    path = tmp_path / "m.onnx"
    assert main(["export", str(fitted_model), "--out", str(path), "--int8"]) == 0
    # The encoder has one block, with 12 × 384² weights in linear layers.
    saved_byte_count = exported_model.stat().st_size - path.stat().st_size
    assert saved_byte_count == pytest.approx(3 * 12 * 384**2, rel=0.01)
    actual = Detector(path).predict(image)[0][0]
    expected = detector.predict(image)[0][0]
    assert actual.scores == pytest.approx(expected.scores, abs=0.02)


@pytest.fixture(scope="module")
def rcnn_checkpoint(release_directory):
    return release_directory / "faster_rcnn/finetune"


@pytest.mark.parametrize("size", [(200, 170), (171, 331), (40, 33)])
def test_the_traceable_rcnn_equals_the_detector(rcnn_checkpoint, image, size):
    trained_model = TrainedModel(rcnn_checkpoint / "final.pth", "cpu")
    model = trained_model.model
    # Exceeds the proposal count, so that the RoIs are padded.
    model.rpn_head.test_cfg.max_per_img = 60
    pixels = np.array(image.resize(size))
    expected = trained_model(pixels[..., ::-1].copy())
    preprocessor = RcnnPreprocessor(model.data_preprocessor, (96, 96))
    with torch.no_grad():
        boxes, scores, labels = RcnnDetector(model)(*preprocessor(torch.from_numpy(pixels)))
    assert len(expected) > 10
    assert labels.tolist() == expected.labels.tolist()
    np.testing.assert_allclose(boxes, expected.bboxes, atol=0.1)
    np.testing.assert_allclose(scores, expected.scores, rtol=1e-3)


def test_resizing_equals_pillows_bit_for_bit():
    generator = np.random.default_rng(0)
    for height, width, new_height, new_width in generator.integers(1, 60, (50, 4)).tolist():
        pixels = generator.integers(256, size=(height, width, 3), dtype=np.uint8)
        expected = Image.fromarray(pixels).resize((new_width, height), Image.BILINEAR)
        expected = expected.resize((new_width, new_height), Image.BILINEAR)
        actual = resize_like_pillow(torch.from_numpy(pixels), (new_height, new_width))
        np.testing.assert_array_equal(actual, expected)


def test_int8_is_rejected_for_a_faster_rcnn(rcnn_checkpoint):
    with pytest.raises(UserError, match="without --int8"):
        export.export_onnx(rcnn_checkpoint, rcnn_checkpoint / "m.onnx", int8=True)


def build_matmul_model(matrix):
    """A model that computes x @ matrix."""
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [2, 2]) for name in "xy")
    node = helper.make_node("MatMul", ["x", "matrix"], ["y"])
    body = helper.make_graph([node], "g", [x], [y], [numpy_helper.from_array(matrix, "matrix")])
    return helper.make_model(body, opset_imports=[helper.make_opsetid("", 20)], ir_version=10)


@pytest.mark.parametrize("is_nested", [False, True])
def test_weights_are_rounded_per_output_channel(is_nested):
    weight = np.array([[254, 3.2], [0, 0]], np.float32)
    model = build_matmul_model(weight.T)
    if is_nested:
        branch = onnx.GraphProto()
        branch.CopyFrom(model.graph)
        del branch.input[:], model.graph.node[:], model.graph.initializer[:]
        model.graph.initializer.append(numpy_helper.from_array(np.array(True), "condition"))
        model.graph.output[0].name = "z"
        node = helper.make_node("If", ["condition"], ["z"], then_branch=branch, else_branch=branch)
        model.graph.node.append(node)
    quantize_weights(model, [weight])
    session = onnxruntime.InferenceSession(model.SerializeToString())
    (actual,) = session.run(None, {"x": np.eye(2, dtype=np.float32)})
    # The first channel's scale is 254 / 127 = 2.
    assert actual.tolist() == [[254, 0], [4, 0]]


@pytest.mark.parametrize(
    ("array_index", "change", "expected_fraction"),
    [(0, 0, 1), (0, 1, 0.5), (1, 0.01, 0.5), (2, 1, 0.5)],
)
def test_a_match_needs_the_same_box_score_and_label(array_index, change, expected_fraction):
    boxes = np.array([[0, 0, 10, 10], [20, 5, 20, 9]], np.float32)
    expected = (boxes, np.array([0.9, 0.5]), np.array([0, 1]))
    actual = tuple(array.copy() for array in expected)
    actual[array_index][0] += change
    assert compute_matched_fraction(actual, expected, FLOAT32_TOLERANCE) == expected_fraction


@pytest.mark.parametrize(("count", "expected_fraction"), [(0, 0), (1, 0.5)])
def test_missing_and_extra_detections_lower_the_matched_fraction(count, expected_fraction):
    complete = (np.array([[0.0, 0, 9, 9], [20, 20, 29, 29]]), np.ones(2), np.zeros(2))
    partial = tuple(array[:count] for array in complete)
    assert compute_matched_fraction(partial, complete, FLOAT32_TOLERANCE) == expected_fraction
    assert compute_matched_fraction(complete, partial, FLOAT32_TOLERANCE) == expected_fraction
