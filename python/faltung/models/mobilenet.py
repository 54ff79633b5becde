"""MobileNetV2 (Sandler et al., 2018)."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from faltung import nn
from faltung._core.tensor import Tensor
from faltung.models._weights import Weights, build

__all__ = ["InvertedResidual", "MobileNetV2", "mobilenet_v2"]

_NormLayer: TypeAlias = Callable[[int], nn.Module]

# Expansion, output channels, number of blocks, and stride of the first: table 2 of the paper.
_STAGES = [
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
]


def _activated_conv(
    inputs: int, outputs: int, size: int, norm: _NormLayer, stride: int = 1, groups: int = 1
) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(conv, norm(outputs), nn.ReLU6(inplace=True))


def _rounded(channels: float, multiple: int) -> int:
    """The nearest multiple, or the next if that would lose more than a tenth."""
    nearest = max(1, int(channels / multiple + 0.5)) * multiple
    return nearest if nearest >= 0.9 * channels else nearest + multiple


class InvertedResidual(nn.Module):
    """Widens the channels, filters each by itself and narrows them, with a shortcut if it fits.

    Args:
        inp: the number of input channels.
        oup: the number of output channels.
        stride: the stride of the 3x3 filters.
        expand_ratio: how many times wider than the input the block is inside.
        norm_layer: makes the normalisation for a number of channels. It defaults to
            `nn.BatchNorm2d`.
    """

    def __init__(
        self,
        inp: int,
        oup: int,
        stride: int,
        expand_ratio: float,
        norm_layer: _NormLayer | None = None,
    ) -> None:
        super().__init__()
        norm = norm_layer or nn.BatchNorm2d
        wide = round(inp * expand_ratio)
        widening = [] if expand_ratio == 1 else [_activated_conv(inp, wide, 1, norm)]
        self.conv = nn.Sequential(
            *widening,
            _activated_conv(wide, wide, 3, norm, stride, groups=wide),
            nn.Conv2d(wide, oup, 1, bias=False),
            norm(oup),
        )
        self.stride = stride
        self.out_channels = oup
        self.use_res_connect = stride == 1 and inp == oup

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.conv(x)
        return out + x if self.use_res_connect else out


class MobileNetV2(nn.Module):
    """The convolutional `features`, and a `classifier` of dropout and a linear layer.

    Args:
        num_classes: the number of scores that it gives for each image `(3, H, W)`.
        width_mult: a factor on the number of channels of every layer.
        inverted_residual_setting: for each stage, its expansion, channels, blocks and stride.
        round_nearest: those numbers are rounded to multiples of this.
        block: takes the place of `InvertedResidual`.
        norm_layer: makes the normalisation for a number of channels; by default `nn.BatchNorm2d`.
        dropout: the probability of the dropout before the linear layer.
    """

    def __init__(
        self,
        num_classes: int = 1000,
        width_mult: float = 1.0,
        inverted_residual_setting: Sequence[Sequence[int]] | None = None,
        round_nearest: int = 8,
        block: Callable[..., nn.Module] | None = None,
        norm_layer: _NormLayer | None = None,
        dropout: float = 0.2,
    ) -> None:
        super().__init__()
        stages = _STAGES if inverted_residual_setting is None else inverted_residual_setting
        if not stages or any(len(stage) != 4 for stage in stages):
            raise ValueError(f"MobileNetV2: each stage needs four numbers, but got {stages}")
        block, norm = block or InvertedResidual, norm_layer or nn.BatchNorm2d
        channels = _rounded(32 * width_mult, round_nearest)
        layers: list[nn.Module] = [_activated_conv(3, channels, 3, norm, stride=2)]
        for expansion, width, depth, first_stride in stages:
            outputs = _rounded(width * width_mult, round_nearest)
            for stride in [first_stride] + [1] * (depth - 1):
                layers.append(
                    block(channels, outputs, stride, expand_ratio=expansion, norm_layer=norm)
                )
                channels = outputs
        self.last_channel = _rounded(1280 * max(width_mult, 1), round_nearest)
        layers.append(_activated_conv(channels, self.last_channel, 1, norm))
        self.features = nn.Sequential(*layers)
        head = nn.Linear(self.last_channel, num_classes)
        self.classifier = nn.Sequential(nn.Dropout(dropout), head)

        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out")
            elif isinstance(module, nn.Linear):
                nn.init.normal_(module.weight, std=0.01)
            if isinstance(module, nn.Conv2d | nn.Linear) and module.bias is not None:
                nn.init.zeros_(module.bias)

    def forward(self, x: Tensor) -> Tensor:
        pooled = nn.functional.adaptive_avg_pool2d(self.features(x), 1)
        scores: Tensor = self.classifier(pooled.flatten(1))
        return scores


def mobilenet_v2(weights: Weights = None, **options: Any) -> MobileNetV2:
    """MobileNetV2. `weights` is as for `resnet18`, and `options` are those of `MobileNetV2`."""
    return build(MobileNetV2, "classifier.1", weights, options)
