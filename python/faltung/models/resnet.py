"""Residual networks (He et al., 2015), with the stride of a bottleneck in its 3x3 layer."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

from faltung import nn
from faltung._core.tensor import Tensor
from faltung.models._weights import Weights, build

__all__ = ["BasicBlock", "Bottleneck", "ResNet", "resnet18", "resnet34", "resnet50", "resnet101"]

_NormLayer: TypeAlias = Callable[[int], nn.Module]


def _conv(
    inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1, dilation: int = 1
) -> nn.Conv2d:
    padding = size // 2 * dilation
    return nn.Conv2d(inputs, outputs, size, stride, padding, dilation, groups, bias=False)


class _Block(nn.Module):
    """Adds a branch to its input, or to `downsample(input)` where the shape changes."""

    # The block has `planes * expansion` output channels.
    expansion = 1

    def __init__(
        self,
        inplanes: int,
        planes: int,
        stride: int = 1,
        downsample: nn.Module | None = None,
        groups: int = 1,
        base_width: int = 64,
        dilation: int = 1,
        norm_layer: _NormLayer | None = None,
    ) -> None:
        super().__init__()
        width = planes * base_width // 64 * groups
        convs = self._convolutions(inplanes, width, planes, stride, groups, dilation)
        for number, conv in enumerate(convs, 1):
            self.add_module(f"conv{number}", conv)
            self.add_module(f"bn{number}", (norm_layer or nn.BatchNorm2d)(conv.out_channels))
        self.relu = nn.ReLU(inplace=True)
        self.downsample = downsample
        self.stride = stride

    def _convolutions(
        self, inputs: int, width: int, planes: int, stride: int, groups: int, dilation: int
    ) -> list[nn.Conv2d]:
        raise NotImplementedError

    def _join(self, branch: Tensor, x: Tensor) -> Tensor:
        branch += x if self.downsample is None else self.downsample(x)
        out: Tensor = self.relu(branch)
        return out


class BasicBlock(_Block):
    """Two 3x3 convolutions and a shortcut, with `planes` output channels.

    The other arguments are those of `Bottleneck`, but `groups`, `base_width` and `dilation` must
    keep their defaults.
    """

    def _convolutions(
        self, inputs: int, width: int, planes: int, stride: int, groups: int, dilation: int
    ) -> list[nn.Conv2d]:
        if groups != 1 or width != planes:
            raise ValueError("BasicBlock: groups and base_width are for Bottleneck only")
        if dilation != 1:
            raise NotImplementedError("BasicBlock: dilation is for Bottleneck only")
        return [_conv(inputs, planes, 3, stride), _conv(planes, planes, 3)]

    def forward(self, x: Tensor) -> Tensor:
        out = self.relu(self.bn1(self.conv1(x)))
        return self._join(self.bn2(self.conv2(out)), x)


class Bottleneck(_Block):
    """A 3x3 convolution between 1x1 ones that narrow and widen the channels, and a shortcut.

    Args:
        inplanes: the number of input channels.
        planes: a quarter of the number of output channels.
        stride: the stride of the 3x3 convolution.
        downsample: brings the shortcut to the output's shape, where that differs from the input's.
        groups: the number of groups of the 3x3 convolution.
        base_width: each such group has `planes * base_width // 64` channels.
        dilation: the dilation of the 3x3 convolution.
        norm_layer: makes the normalisation for a number of channels. It defaults to
            `nn.BatchNorm2d`.
    """

    expansion = 4

    def _convolutions(
        self, inputs: int, width: int, planes: int, stride: int, groups: int, dilation: int
    ) -> list[nn.Conv2d]:
        return [
            _conv(inputs, width, 1),
            _conv(width, width, 3, stride, groups, dilation),
            _conv(width, planes * self.expansion, 1),
        ]

    def forward(self, x: Tensor) -> Tensor:
        out = self.relu(self.bn1(self.conv1(x)))
        out = self.relu(self.bn2(self.conv2(out)))
        return self._join(self.bn3(self.conv3(out)), x)


class ResNet(nn.Module):
    """A stem, the four stages `layer1` to `layer4`, and the head `fc`.

    Args:
        block: `BasicBlock` or `Bottleneck`.
        layers: the number of blocks in each stage.
        num_classes: the number of scores that it gives for each image `(3, H, W)`.
        zero_init_residual: zeroes the last scale of each branch, so blocks start as identities.
        groups: the number of groups of each bottleneck's 3x3 convolution.
        width_per_group: the channels of each such group in the first stage. Each later stage
            doubles them.
        replace_stride_with_dilation: for stages two to four, whether to keep the resolution.
        norm_layer: makes the normalisation for a number of channels; by default `nn.BatchNorm2d`.
    """

    def __init__(
        self,
        block: type[BasicBlock | Bottleneck],
        layers: Sequence[int],
        num_classes: int = 1000,
        zero_init_residual: bool = False,
        groups: int = 1,
        width_per_group: int = 64,
        replace_stride_with_dilation: Sequence[bool] | None = None,
        norm_layer: _NormLayer | None = None,
    ) -> None:
        super().__init__()
        dilate = replace_stride_with_dilation or [False] * 3
        if len(layers) != 4 or len(dilate) != 3:
            raise ValueError(
                "ResNet: layers needs 4 entries and replace_stride_with_dilation 3, "
                f"but got {layers} and {dilate}"
            )
        norm = norm_layer or nn.BatchNorm2d
        make_block = partial(block, groups=groups, base_width=width_per_group, norm_layer=norm)
        self.conv1 = _conv(3, 64, 7, stride=2)
        self.bn1 = norm(64)
        self.relu = nn.ReLU(inplace=True)
        self.maxpool = nn.MaxPool2d(3, stride=2, padding=1)

        channels, dilation = 64, 1
        for stage, depth in enumerate(layers):
            planes = 64 << stage
            outputs = planes * block.expansion
            dilated = stage > 0 and dilate[stage - 1]
            stride = 1 if stage == 0 or dilated else 2
            shortcut = None
            if stride != 1 or channels != outputs:
                shortcut = nn.Sequential(_conv(channels, outputs, 1, stride), norm(outputs))
            first = make_block(channels, planes, stride, shortcut, dilation=dilation)
            channels, dilation = outputs, dilation * 2 if dilated else dilation
            rest = (make_block(channels, planes, dilation=dilation) for _ in range(depth - 1))
            self.add_module(f"layer{stage + 1}", nn.Sequential(first, *rest))

        self.avgpool = nn.AdaptiveAvgPool2d((1, 1))
        self.fc = nn.Linear(channels, num_classes)
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")
            elif zero_init_residual and isinstance(module, _Block):
                last = module.bn3 if isinstance(module, Bottleneck) else module.bn2
                nn.init.zeros_(last.weight)

    def forward(self, x: Tensor) -> Tensor:
        x = self.maxpool(self.relu(self.bn1(self.conv1(x))))
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        scores: Tensor = self.fc(self.avgpool(x).flatten(1))
        return scores


def resnet18(weights: Weights = None, **options: Any) -> ResNet:
    """ResNet-18, in training mode. `options` are those of `ResNet`.

    Args:
        weights: a file that `faltung.load` reads, a folder that holds one, or a Hugging Face
            repository such as `"timm/resnet18.a1_in1k"`, which may end in `@revision`. The number
            of classes is then that of the weights. With None the weights are random.

    Examples:
        >>> model = ft.models.resnet18(num_classes=10).eval()
        >>> model(ft.randn(1, 3, 64, 64)).shape
        faltung.Size([1, 10])
    """
    return build(partial(ResNet, BasicBlock, [2, 2, 2, 2]), "fc", weights, options)


def resnet34(weights: Weights = None, **options: Any) -> ResNet:
    """ResNet-34. The arguments are those of `resnet18`."""
    return build(partial(ResNet, BasicBlock, [3, 4, 6, 3]), "fc", weights, options)


def resnet50(weights: Weights = None, **options: Any) -> ResNet:
    """ResNet-50, for weights such as `"timm/resnet50.a1_in1k"`.

    The arguments are those of `resnet18`.
    """
    return build(partial(ResNet, Bottleneck, [3, 4, 6, 3]), "fc", weights, options)


def resnet101(weights: Weights = None, **options: Any) -> ResNet:
    """ResNet-101. The arguments are those of `resnet18`."""
    return build(partial(ResNet, Bottleneck, [3, 4, 23, 3]), "fc", weights, options)
