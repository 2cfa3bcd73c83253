import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

import pytest
import torch

from mmsmile.models import Float32RoIExtractor
from mmsmile.ops import mmcv_adapter

# isort: split
from mmcv.ops import RoIAlign, nms, sigmoid_focal_loss

requires_adapter = pytest.mark.skipif(
    not isinstance(sys.modules["mmcv._ext"], mmcv_adapter.TorchvisionOps), reason="mmcv is compiled"
)


def build_ramp_features(width, device="cpu"):
    """Return a (1, 1, 4, width) map whose values are the x coordinates of the cell centers."""
    return (torch.arange(width, device=device) + 0.5).expand(1, 1, 4, width).contiguous()


def test_nms_returns_indices_in_score_order(device):
    boxes = torch.tensor([[0.0, 0, 10, 10], [0, 0, 10, 6], [0, 0, 10, 4]], device=device)
    _, kept_indices = nms(boxes, torch.tensor([0.9, 0.8, 0.95], device=device), iou_threshold=0.5)
    assert kept_indices.tolist() == [2, 0]


def test_roi_align_values_and_gradient(device):
    features = build_ramp_features(8, device).double().requires_grad_()
    rois = torch.tensor([[0.0, 4, 2, 12, 6]], device=device).double()
    pool = RoIAlign(2, spatial_scale=0.5)
    assert pool(features, rois)[0, 0].tolist() == [[3, 5], [3, 5]]
    assert torch.autograd.gradcheck(lambda x: pool(x, rois), features, nondet_tol=1e-9)


@requires_adapter
def test_roi_align_trains_in_bfloat16(device):
    features = build_ramp_features(8, device).bfloat16().requires_grad_()
    RoIAlign(2)(features, torch.tensor([[0.0, 2, 1, 6, 3]], device=device)).sum().backward()
    assert features.grad.sum() == 4


@requires_adapter
def test_unsupported_operators_raise_not_implemented_error():
    with pytest.raises(NotImplementedError, match="offset=1"):
        nms(torch.ones(1, 4), torch.ones(1), 0.5, offset=1)
    with pytest.raises(NotImplementedError, match="pool_mode='max'"):
        RoIAlign(2, pool_mode="max")(build_ramp_features(8), torch.ones(1, 5))
    with pytest.raises(NotImplementedError, match="sigmoid_focal_loss_forward"):
        sigmoid_focal_loss(torch.ones(1, 2), torch.zeros(1).long())


def test_adapter_does_not_replace_compiled_extension(monkeypatch):
    compiled = ModuleType("mmcv._ext")
    compiled.__spec__ = ModuleSpec("mmcv._ext", None)
    monkeypatch.setitem(sys.modules, "mmcv._ext", compiled)
    mmcv_adapter.install_mmcv_adapter()
    assert sys.modules["mmcv._ext"] is compiled


def test_half_precision_features_do_not_round_box_coordinates(device):
    features = torch.zeros(1, 1, 4, 1210, device=device, dtype=torch.bfloat16)
    features[..., 1203] = 1
    extractor = Float32RoIExtractor(dict(type="RoIAlign", output_size=1), 1, [1])
    assert extractor([features], torch.tensor([[0.0, 1203, 1, 1204, 2]], device=device)) == 1
