"""ImageNet-pretrained ResNets, selected by name."""

import torch
from mmdet.models import ResNet
from mmdet.registry import MODELS
from torch import Tensor

from mmsmile.models.weights.input_normalization import (
    IMAGENET_NORMALIZATION,
    NORMALIZATION_BY_STYLE,
    convert_stem_normalization,
)
from mmsmile.models.weights.loading import load_weights_strictly
from mmsmile.models.weights.pretrained import read_pretrained_weights
from mmsmile.utils.errors import build_unknown_name_error

MSRA_WEIGHTS_URL = "https://download.openmmlab.com/pretrain/third_party"
# name -> (depth, style, weights). The Caffe style strides in a block's first convolution.
RESNET_ARCHITECTURES = {
    "resnet101_caffe": (101, "caffe", f"{MSRA_WEIGHTS_URL}/resnet101_msra-6cc46731.pth"),
    "resnet50_caffe": (50, "caffe", f"{MSRA_WEIGHTS_URL}/resnet50_msra-5891d200.pth"),
    **{
        f"resnet{depth}": (depth, "pytorch", f"timm/resnet{depth}.a1_in1k")
        for depth in (18, 34, 50, 101)
    },
}


@MODELS.register_module()
class NamedResNet(ResNet):
    """A ResNet whose stem, first stage and BatchNorm layers are frozen.

    Args:
        architecture: A key of `RESNET_ARCHITECTURES`.
    """

    def __init__(self, architecture: str) -> None:
        if architecture not in RESNET_ARCHITECTURES:
            raise build_unknown_name_error("task.backbone", architecture, RESNET_ARCHITECTURES)
        depth, style, self.imagenet_weights = RESNET_ARCHITECTURES[architecture]
        frozen_norm = dict(type="BN", requires_grad=False)
        super().__init__(depth, style=style, frozen_stages=1, norm_cfg=frozen_norm, norm_eval=True)
        self.out_channels = [width * self.block.expansion for width in (64, 128, 256, 512)]

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        """Run the ResNet in the channels-last layout, in which convolutions are faster.

        Args:
            images: (B, 3, H, W) normalized images.

        Returns:
            The four stages' feature maps, at strides 4, 8, 16 and 32.
        """
        return super().forward(images.contiguous(memory_format=torch.channels_last))

    def load_pretrained(self, source: str) -> None:
        """Load ImageNet weights strictly, and convert their stem to ImageNet's normalization.

        Args:
            source: "imagenet" to download the architecture's weights, or a copy of them in any form
                that `read_pretrained_weights` accepts.
        """
        source = self.imagenet_weights if source == "imagenet" else source
        # detectron2 and MMDetection also ignore the stem's bias, if a file has one.
        unused_prefixes = ("fc.", "conv1.bias")
        weights = {
            key: value
            for key, value in read_pretrained_weights(source).items()
            if not key.startswith(unused_prefixes)
        }
        weights = convert_stem_normalization(
            weights, NORMALIZATION_BY_STYLE[self.style], IMAGENET_NORMALIZATION
        )
        counter_keys = [key for key in self.state_dict() if key.endswith("num_batches_tracked")]
        load_weights_strictly(self, weights, source, optional_keys=counter_keys)
