"""The class-agnostic weights of the neck, the proposal head and the box regressor."""

import logging
from pathlib import Path

from torch import Tensor, nn

from mmsmile.models.weights.loading import load_weights_strictly
from mmsmile.models.weights.pretrained import read_weight_file

logger = logging.getLogger(__name__)

PACKAGED_HEADS = "packaged"
PACKAGED_HEADS_DIRECTORY = Path(__file__).parent
CLASS_AGNOSTIC_PREFIXES = (
    "neck.",
    "rpn_head.",
    "roi_head.bbox_head.shared_fcs.",
    "roi_head.bbox_head.fc_reg.",
)


def select_class_agnostic_weights(detector: nn.Module) -> dict[str, Tensor]:
    """Select the weights that depend on no class.

    Args:
        detector: A `FrozenEncoderRCNN` with a `PrototypeBBoxHead`.

    Returns:
        The part of its state dict under `CLASS_AGNOSTIC_PREFIXES`.
    """
    state_dict = detector.state_dict()
    return {key: state_dict[key] for key in state_dict if key.startswith(CLASS_AGNOSTIC_PREFIXES)}


def load_pretrained_heads(detector: nn.Module, source: str, encoder_name: str) -> None:
    """Load the class-agnostic weights of a detector.

    Args:
        detector: A `FrozenEncoderRCNN` with a `PrototypeBBoxHead`.
        source: A file that `tools/pretrain_heads.py` wrote, or `PACKAGED_HEADS`. If the package
            has no heads for this encoder and these layer sizes, the latter only logs a warning.
        encoder_name: The detector's encoder, such as "dinov2_s".

    Raises:
        UserError: If the file `source` is unreadable or does not match the detector.
    """
    expected = select_class_agnostic_weights(detector)
    if source == PACKAGED_HEADS:
        path = PACKAGED_HEADS_DIRECTORY / f"{encoder_name}_heads.safetensors"
        weights = read_weight_file(path) if path.is_file() else {}
        if _get_shapes(weights) != _get_shapes(expected):
            logger.warning(
                "The package has no pretrained heads for %s with this config's layers, so they are "
                "initialized randomly. Set model.pretrained_heads to a file, or set "
                "model.pretrained_heads=None lr=1.5e-3.",
                encoder_name,
            )
            return
    else:
        path = Path(source).expanduser()
        weights = read_weight_file(path)
    load_weights_strictly(detector, weights, path, detector.state_dict().keys() - expected.keys())


def _get_shapes(weights: dict[str, Tensor]) -> dict[str, tuple[int, ...]]:
    return {key: tuple(tensor.shape) for key, tensor in weights.items()}
