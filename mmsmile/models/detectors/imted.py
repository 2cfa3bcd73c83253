"""imTED: a Faster R-CNN whose backbone is MAE's encoder and whose box head is MAE's decoder."""

from collections.abc import Sequence
from typing import Any

from mmdet.registry import MODELS
from mmengine.logging import print_log
from torch import Tensor

from mmsmile.models.backbones.vit import PyramidViT
from mmsmile.models.detectors.two_stage import StaticTwoStageDetector
from mmsmile.models.weights.loading import load_weights_strictly
from mmsmile.models.weights.mae import read_mae_weights
from mmsmile.utils.errors import UserError

# Prefixes of the keys in an MAE checkpoint.
ENCODER_PREFIXES = ("cls_token", "pos_embed", "patch_embed.", "blocks.")
# The encoder's last LayerNorm is applied after pooling, so it belongs to the box head.
ENCODER_NORM_PREFIXES = ("norm.",)
DECODER_PREFIXES = ("decoder_embed.", "decoder_pos_embed", "decoder_blocks.")
# These weights predict pixels or ImageNet classes.
UNUSED_PREFIXES = ("mask_token", "decoder_norm.", "decoder_pred.", "head.")


@MODELS.register_module()
class ImTED(StaticTwoStageDetector):
    """A two-stage detector whose backbone and box head are initialized from a pretrained MAE.

    Args:
        pretrained: A Hugging Face model name, or a local file or directory. With None, all
            weights are initialized randomly.
        random_decoder: Load only the encoder from `pretrained`.
        **kwargs: Arguments of `TwoStageDetector`.
    """

    def __init__(
        self, pretrained: str | None = None, random_decoder: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.pretrained = pretrained
        self.random_decoder = random_decoder

    def init_weights(self) -> None:
        """Initialize all weights, then load those of `pretrained`."""
        # In the opposite order, mmengine's initialization would overwrite the loaded weights.
        super().init_weights()
        if self.pretrained is not None:
            self._load_pretrained(self.pretrained)

    def run_backbone(self, images: Tensor) -> Sequence[Tensor]:
        """Run the backbone in training, with a CUDA graph for the encoder only.

        The pyramid runs eagerly, because its BatchNorm communicates between GPUs.

        Args:
            images: A (B, 3, H, W) batch.

        Returns:
            The (B, channels, h, w) features of each level.
        """
        backbone = self.backbone
        if not isinstance(backbone, PyramidViT) or backbone.needs_checkpointing(images):
            return backbone(images)
        modules = [backbone.patch_embed, backbone.blocks]
        encoded = self.graphs["backbone"](
            backbone.encode_images, modules, images, backbone.cls_token, backbone.pos_embed
        )
        return backbone.build_pyramid(encoded)

    def _load_pretrained(self, source: str) -> None:
        mae_weights = read_mae_weights(source)
        head_prefixes: tuple[str, ...] = ENCODER_NORM_PREFIXES
        unused_prefixes: tuple[str, ...] = UNUSED_PREFIXES
        if self.random_decoder:
            unused_prefixes += DECODER_PREFIXES
        elif any(key.startswith(DECODER_PREFIXES) for key in mae_weights):
            head_prefixes += DECODER_PREFIXES
        else:
            raise UserError(
                f"model.pretrained={source} holds no decoder weights, so the box head would be "
                "initialized randomly. Use MAE's full checkpoint, or allow random initialization "
                "with --cfg-options model.random_decoder=True."
            )
        state_dict = {}
        for key, tensor in mae_weights.items():
            if key.startswith(head_prefixes):
                state_dict[f"roi_head.bbox_head.{key}"] = tensor
            elif not key.startswith(unused_prefixes):
                state_dict[f"backbone.{key}"] = tensor
        required_prefixes = tuple(f"backbone.{prefix}" for prefix in ENCODER_PREFIXES)
        required_prefixes += tuple(f"roi_head.bbox_head.{prefix}" for prefix in head_prefixes)
        optional_keys = [key for key in self.state_dict() if not key.startswith(required_prefixes)]
        load_weights_strictly(self, state_dict, source, optional_keys=optional_keys)
        print_log(f"Loaded {len(state_dict)} pretrained tensors from {source}", "current")
