"""imTED's neck."""

from collections import OrderedDict
from collections.abc import Sequence

from mmdet.registry import MODELS
from timm.layers import LayerNorm2d
from torch import Tensor, nn

LEVEL_COUNT = 4
# The backbone's stride-16 level is the encoder's unmodified output.
ENCODER_LEVEL_INDEX = 2


@MODELS.register_module()
class LevelNeck(nn.Module):
    """An FPN without the top-down path, so that each level is processed independently.

    Args:
        in_channels: The number of channels of each backbone level.
        out_channels: The number of channels of each pyramid level.
    """

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.lateral_convs = nn.ModuleList(
            _build_conv_norm(in_channels, out_channels, 1) for _ in range(LEVEL_COUNT)
        )
        self.fpn_convs = nn.ModuleList(
            _build_conv_norm(out_channels, out_channels, 3) for _ in range(LEVEL_COUNT)
        )

    def forward(self, levels: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Compute the feature pyramid.

        Args:
            levels: The backbone's four (B, in_channels, h, w) feature maps.

        Returns:
            P2 to P6, each (B, out_channels, h, w), then the encoder's stride-16 feature map, from
                which the RoI head pools.
        """
        pyramid = [
            fpn_conv(lateral_conv(level))
            for level, lateral_conv, fpn_conv in zip(
                levels, self.lateral_convs, self.fpn_convs, strict=True
            )
        ]
        p6 = pyramid[-1][..., ::2, ::2]
        return *pyramid, p6, levels[ENCODER_LEVEL_INDEX]


def _build_conv_norm(in_channels: int, out_channels: int, kernel_size: int) -> nn.Module:
    conv = nn.Conv2d(in_channels, out_channels, kernel_size, padding=kernel_size // 2, bias=False)
    nn.init.xavier_uniform_(conv.weight)
    return nn.Sequential(OrderedDict(conv=conv, ln=LayerNorm2d(out_channels, eps=1e-5)))
