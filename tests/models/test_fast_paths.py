"""Each fast path against stock MMDetection with the same weights and deterministic sampling."""

import copy

import pytest
import torch
from helpers import FEW_SHOT_CONFIG, ROOT, SMALL_RCNN
from model_helpers import build_model, compute_losses, make_batch
from speed_rows.stock import make_stock

from mmsmile.models.feature_cache.cache import FeatureCache
from mmsmile.models.layers import linear
from mmsmile.models.roi_heads.bbox_heads import decoder_head
from mmsmile.models.task_modules import batch_random_sampler
from mmsmile.ops.constants import get_constant
from mmsmile.utils.tensor_hash import digest_tensors

RCNN_OPTIONS = {key: value for key, value in SMALL_RCNN.items() if "dataloader" not in key}
RCNN_OPTIONS |= {"task.backbone": "resnet18", "model.train_cfg.rpn.sampler.num": 24}
MODULATOR_OPTIONS = {"model.roi_head.bbox_roi_extractor.modulator_channels": 16}
IMAGE_OBJECTS = [[(0, (4, 4, 44, 40)), (8, (30, 20, 90, 62))], [(8, (10, 8, 40, 30))], []]


@pytest.fixture(autouse=True)
def deterministic_sampling(monkeypatch):
    """Make both samplers rank the candidates by a hash of their corners."""
    from mmdet.models.task_modules import RandomSampler

    def hash_boxes(boxes):
        factors = get_constant((1, 17, 301, 5003), boxes.device, torch.float64)
        weighted_sums = ((boxes.double() + 0.123).round() * factors).sum(dim=-1)
        return weighted_sums * 7919 % 100003 + 1

    def compute_priorities(boxes):
        return 1 - hash_boxes(boxes) / 100005

    original_sample_pos = RandomSampler._sample_pos
    candidate_boxes = None

    def capture_boxes_and_sample(sampler, *args, bboxes):
        nonlocal candidate_boxes
        candidate_boxes = bboxes
        return original_sample_pos(sampler, *args)

    def choose_by_hash(sampler, indices, count):
        return indices[hash_boxes(candidate_boxes[indices]).argsort()[:count]]

    monkeypatch.setattr(batch_random_sampler, "sample_priorities", compute_priorities)
    monkeypatch.setattr(RandomSampler, "_sample_pos", capture_boxes_and_sample)
    monkeypatch.setattr(RandomSampler, "random_choice", choose_by_hash)
    # Lower the size thresholds, so that small models take the code paths of large ones.
    monkeypatch.setattr(linear, "MIN_CONVOLUTION_MULTIPLY_COUNT", 1)
    monkeypatch.setattr(decoder_head, "CPU_ELEMENT_CHUNK_SIZE", 5000)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def make_padded_batch(image_objects=IMAGE_OBJECTS, cacheable=False):
    """Make a batch whose second image is smaller than the others, and therefore padded."""
    data = make_batch(*image_objects)
    data["inputs"][1] = data["inputs"][1][:, :50, :70].contiguous()
    data["data_samples"][1].set_metainfo({"img_shape": (50, 70), "ori_shape": (50, 70)})
    if cacheable:
        for image, sample in zip(data["inputs"], data["data_samples"], strict=True):
            digests = {
                "pixels_digest": digest_tensors("", image),
                "boxes_digest": digest_tensors("", sample.gt_instances.bboxes),
            }
            sample.set_metainfo(digests)
    return data


def select_images(data, indices):
    return {key: [values[index] for index in indices] for key, values in data.items()}


def build_model_and_reference(config, options, device, frozen_prefixes=()):
    model = build_model(config, options | {"model.data_preprocessor.bucket_size": 32}).to(device)
    for name, parameter in model.named_parameters():
        parameter.requires_grad &= not name.startswith(tuple(frozen_prefixes))
        if name.endswith(("modulator.factor", "modulator.project.bias")):
            parameter.data.normal_()
    model.train()
    return model, make_stock(copy.deepcopy(model)).train()


def run_training_step(model, data):
    """Return the losses and the gradients, each by name."""
    torch.manual_seed(1)
    model.zero_grad()
    loss, terms = model.parse_losses(compute_losses(model, data))
    loss.backward()
    gradients = {
        name: parameter.grad
        for name, parameter in model.named_parameters()
        if parameter.grad is not None
    }
    return dict(terms), gradients


def assert_steps_match(actual, expected):
    actual_losses, actual_gradients = actual
    expected_losses, expected_gradients = expected
    torch.testing.assert_close(actual_losses, expected_losses, rtol=1e-4, atol=1e-5)
    assert actual_gradients
    assert actual_gradients.keys() == expected_gradients.keys()
    for name, gradient in expected_gradients.items():
        assert (actual_gradients[name] - gradient).norm() <= 1e-3 * gradient.norm() + 1e-6, name


def get_rcnn_config(method):
    return ROOT / f"configs/{method}/r101_voc_10shot.py"


@pytest.mark.parametrize(
    ("method", "frozen_prefixes", "tensors_per_entry"),
    [
        ("fsce_smile", ["backbone"], 4),
        ("agcm_smile", ["backbone", "neck"], 5),
        ("tfa", ["backbone", "neck", "rpn_head", "roi_head.bbox_head.shared_fcs"], 6),
    ],
)
def test_cached_fine_tuning_matches_reference(method, frozen_prefixes, tensors_per_entry, device):
    config = get_rcnn_config(method)
    model, reference = build_model_and_reference(config, RCNN_OPTIONS, device, frozen_prefixes)
    cache = FeatureCache(memory_gb=0)
    model.feature_cache = cache
    expected = run_training_step(reference, make_padded_batch())
    for _ in range(2):
        assert_steps_match(run_training_step(model, make_padded_batch(cacheable=True)), expected)
        assert cache.miss_count == 3
    assert {len(entry) for entry in cache.disk._tensor_locations.values()} == {tensors_per_entry}

    # Different boxes must not hit a stale entry.
    changed_objects = [IMAGE_OBJECTS[1], IMAGE_OBJECTS[1], IMAGE_OBJECTS[0]]
    assert_steps_match(
        run_training_step(model, make_padded_batch(changed_objects, cacheable=True)),
        run_training_step(reference, make_padded_batch(changed_objects)),
    )
    # Nor must different padding.
    assert_steps_match(
        run_training_step(model, select_images(make_padded_batch(cacheable=True), [1])),
        run_training_step(reference, select_images(make_padded_batch(), [1])),
    )
    # Nor must different weights.
    for detector in (model, reference):
        detector.backbone.conv1.weight.mul_(-1)
    assert_steps_match(
        run_training_step(model, make_padded_batch(cacheable=True)),
        run_training_step(reference, make_padded_batch()),
    )


def test_trainable_backbone_is_not_cached(device):
    model, reference = build_model_and_reference(get_rcnn_config("fsce"), RCNN_OPTIONS, device)
    model.feature_cache = FeatureCache()
    assert_steps_match(
        run_training_step(model, make_padded_batch(cacheable=True)),
        run_training_step(reference, make_padded_batch()),
    )
    assert model.feature_cache.miss_count == 0


@pytest.mark.parametrize(
    "options",
    [
        {"model.train_cfg.rcnn.sampler.num": 500, "model.train_cfg.rpn.sampler.num": 5000},
        {"model.train_cfg.rcnn.sampler.neg_pos_ub": 2, "model.train_cfg.rpn.pos_weight": 3},
        {"model.train_cfg.rcnn.assigner.match_low_quality": True},
        {"model.train_cfg.rpn_proposal.min_bbox_size": 30, "model.train_cfg.rcnn.pos_weight": 2},
        {"model.train_cfg.rpn.allowed_border": 0},
        {"model.roi_head.bbox_head.loss_bbox": dict(type="SmoothL1Loss", beta=0.3)},
        {"model.roi_head.bbox_head.bbox_coder.target_means": [0.1, 0, 0.2, 0]},
        {"model.train_cfg.rcnn.assigner.neg_iou_thr": (0.1, 0.5)},
    ],
    ids=lambda options: next(iter(options)),
)
def test_training_with_mmdetection_options_matches_reference(options):
    model, reference = build_model_and_reference(
        get_rcnn_config("fsce"), RCNN_OPTIONS | options, "cpu", frozen_prefixes=["backbone"]
    )
    assert_steps_match(
        run_training_step(model, make_padded_batch()),
        run_training_step(reference, make_padded_batch()),
    )


@pytest.mark.parametrize("options", [{}, MODULATOR_OPTIONS], ids=["pdc", "modulated"])
@pytest.mark.parametrize("is_large_pass", [False, True])
def test_vit_training_matches_reference(options, is_large_pass, device, monkeypatch):
    """A large pass uses activation checkpointing on a CPU, and is compiled on a GPU."""
    monkeypatch.setattr(decoder_head, "LARGE_PASS_ELEMENT_COUNT", 1 if is_large_pass else 2**40)
    options = options | {"model.roi_head.bbox_head.depth": 2}
    model, reference = build_model_and_reference(FEW_SHOT_CONFIG, options, device)
    expected = run_training_step(reference, make_padded_batch())
    # On a GPU, the three steps run eagerly, record the CUDA graphs, and replay them.
    for _ in range(1 if device == "cpu" else 3):
        assert_steps_match(run_training_step(model, make_padded_batch()), expected)
    recording_counts = [len(graphs.recordings) for graphs in model.graphs.values()]
    assert recording_counts == [1 if device == "cuda" else 0] * 2


def test_decoder_block_compiles_to_one_graph_for_any_roi_count():
    model = build_model(options={"model.roi_head.bbox_head.depth": 2})
    graphs = []

    def record_graph(graph, example_inputs):
        graphs.append(graph)
        return graph

    run_compiled_block = torch.compile(
        decoder_head.run_block, backend=record_graph, dynamic=True, fullgraph=True
    )
    for block, roi_count in zip(model.roi_head.bbox_head.decoder_blocks, (5, 11), strict=True):
        tokens = torch.randn(roi_count, 9, 64)
        actual = run_compiled_block(block, tokens, return_mean=False)
        torch.testing.assert_close(actual, block(tokens))
    assert len(graphs) == 1


@pytest.mark.parametrize(
    ("config", "options"),
    [
        (get_rcnn_config("tfa"), RCNN_OPTIONS),
        (get_rcnn_config("agcm"), RCNN_OPTIONS),
        (FEW_SHOT_CONFIG, MODULATOR_OPTIONS),
    ],
)
def test_batched_inference_matches_per_image_reference(config, options, device):
    options = options | {"model.test_cfg.rcnn.score_thr": 0.01}
    model, reference = build_model_and_reference(config, options, device)

    @torch.no_grad()
    def detect_objects(detector, image_indices):
        data = make_padded_batch()
        data["data_samples"][1].set_metainfo({"scale_factor": (2.0, 0.5)})
        samples = detector.eval().test_step(select_images(data, image_indices))
        return [sample.pred_instances[:20].to_dict() for sample in samples]

    expected = [detect_objects(reference, [index])[0] for index in (1, 0)]
    assert all(len(detections["scores"]) for detections in expected)
    # On a GPU, the three calls run eagerly, record the CUDA graphs, and replay them.
    for _ in range(3):
        actual = detect_objects(model, [1, 0, 2])[:2]
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-3)
