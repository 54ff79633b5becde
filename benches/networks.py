"""Networks written the ordinary way, once for both libraries."""

from itertools import pairwise
from typing import Any


def small_image_net(lib: Any) -> Any:
    """Two 5x5 convolutions for 28x28 images."""
    nn = lib.nn
    return nn.Sequential(
        *(nn.Conv2d(1, 32, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 64, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(64 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10)),
    )


def _residual(lib: Any, body: list[Any], shortcut: list[Any], activation: list[Any]) -> Any:
    class Residual(lib.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.body, self.shortcut, self.activation = (
                lib.nn.Sequential(*layers) for layers in (body, shortcut, activation)
            )

        def forward(self, x: Any) -> Any:
            out = self.body(x)
            out += self.shortcut(x)
            return self.activation(out)

    return Residual()


def _conv_norm(
    nn: Any, c_in: int, c_out: int, size: int, stride: int = 1, **more: int
) -> list[Any]:
    conv = nn.Conv2d(c_in, c_out, size, stride, size // 2, bias=False, **more)
    return [conv, nn.BatchNorm2d(c_out)]


def resnet18(lib: Any) -> Any:
    nn = lib.nn
    layers = [*_conv_norm(nn, 3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    for c_in, c_out in pairwise([64, 64, 64, 128, 128, 256, 256, 512, 512]):
        stride = c_out // c_in
        body = [
            *_conv_norm(nn, c_in, c_out, 3, stride),
            nn.ReLU(inplace=True),
            *_conv_norm(nn, c_out, c_out, 3),
        ]
        shortcut = _conv_norm(nn, c_in, c_out, 1, stride) if stride > 1 else []
        layers.append(_residual(lib, body, shortcut, [nn.ReLU(inplace=True)]))
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000))


def resnet50(lib: Any) -> Any:
    nn = lib.nn
    layers, c_in = [*_conv_norm(nn, 3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)], 64
    for width, blocks, first_stride in [(64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)]:
        for stride in [first_stride] + [1] * (blocks - 1):
            body = [*_conv_norm(nn, c_in, width, 1), nn.ReLU(inplace=True)]
            body += [*_conv_norm(nn, width, width, 3, stride), nn.ReLU(inplace=True)]
            body += _conv_norm(nn, width, 4 * width, 1)
            shortcut = _conv_norm(nn, c_in, 4 * width, 1, stride) if c_in != 4 * width else []
            layers.append(_residual(lib, body, shortcut, [nn.ReLU(inplace=True)]))
            c_in = 4 * width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2048, 1000))


def mobilenet_v2(lib: Any) -> Any:
    nn = lib.nn
    layers, c_in = [*_conv_norm(nn, 3, 32, 3, 2), nn.ReLU6(inplace=True)], 32
    stages = [(16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)]
    for c_out, blocks, first_stride in stages:
        for stride in [first_stride] + [1] * (blocks - 1):
            wide = c_in if c_out == 16 else 6 * c_in
            body = [*_conv_norm(nn, c_in, wide, 1), nn.ReLU6(inplace=True)] if wide > c_in else []
            body += [*_conv_norm(nn, wide, wide, 3, stride, groups=wide), nn.ReLU6(inplace=True)]
            body += _conv_norm(nn, wide, c_out, 1)
            layers += [_residual(lib, body, [], [])] if c_in == c_out else body
            c_in = c_out
    head = [*_conv_norm(nn, c_in, 1280, 1), nn.ReLU6(inplace=True), nn.AdaptiveAvgPool2d(1)]
    return nn.Sequential(*layers, *head, nn.Flatten(), nn.Linear(1280, 1000))


def dilated_net(lib: Any, width: int = 64) -> Any:
    """Six residual blocks of two 1-D convolutions, with dilations from 1 to 32."""
    nn = lib.nn

    def conv(dilation: int) -> list[Any]:
        layer = nn.Conv1d(width, width, 3, padding=dilation, dilation=dilation)
        return [layer, nn.BatchNorm1d(width)]

    blocks = [
        _residual(lib, [*conv(2**level), nn.ReLU(), *conv(2**level)], [], [nn.ReLU()])
        for level in range(6)
    ]
    head = [nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(width, 10)]
    return nn.Sequential(nn.Conv1d(1, width, 7, padding=3), *blocks, *head)


def unet(lib: Any, widths: tuple[int, ...] = (32, 64, 128, 256)) -> Any:
    """A U-Net that gives each pixel one of four classes."""
    nn = lib.nn

    def twice(c_in: int, c_out: int) -> Any:
        first, second = _conv_norm(nn, c_in, c_out, 3), _conv_norm(nn, c_out, c_out, 3)
        return nn.Sequential(*first, nn.ReLU(inplace=True), *second, nn.ReLU(inplace=True))

    class Level(nn.Module):
        def __init__(self, c_in: int, width: int, *deeper: int) -> None:
            super().__init__()
            self.down = twice(c_in, width)
            inner = Level(width, *deeper) if deeper[1:] else twice(width, deeper[0])
            self.inner = nn.Sequential(
                nn.MaxPool2d(2), inner, nn.ConvTranspose2d(deeper[0], width, 2, 2)
            )
            self.up = twice(2 * width, width)

        def forward(self, x: Any) -> Any:
            skip = self.down(x)
            return self.up(lib.cat([skip, self.inner(skip)], 1))

    return nn.Sequential(Level(3, *widths), nn.Conv2d(widths[0], 4, 1))


def wavenet(lib: Any, width: int = 32, depth: int = 8) -> Any:
    """Gated causal layers with dilations 1, 2, 4 and so on, and residual and skip connections."""
    nn = lib.nn

    class Layer(nn.Module):
        def __init__(self, dilation: int) -> None:
            super().__init__()
            self.reach = dilation
            self.conv = nn.Conv1d(width, 2 * width, 2, dilation=dilation)
            self.residual, self.skip = nn.Conv1d(width, width, 1), nn.Conv1d(width, width, 1)

    class WaveNet(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.first = nn.Conv1d(1, width, 1)
            self.layers = nn.ModuleList(Layer(2**level) for level in range(depth))
            self.last = nn.Sequential(
                nn.ReLU(), nn.Conv1d(width, width, 1), nn.ReLU(), nn.Conv1d(width, 1, 1)
            )

        def forward(self, x: Any, pasts: list[Any] | None = None) -> Any:
            """With `pasts`, one buffer for each layer, it streams by hand."""
            x, skips = self.first(x), None
            for index, layer in enumerate(self.layers):
                if pasts is None:
                    padded = nn.functional.pad(x, (layer.reach, 0))
                else:
                    padded = lib.cat([pasts[index], x], 2)
                    pasts[index] = padded[..., -layer.reach :]
                signal, gate = layer.conv(padded).chunk(2, 1)
                gated = signal.tanh() * gate.sigmoid()
                x = x + layer.residual(gated)
                skips = layer.skip(gated) if skips is None else skips + layer.skip(gated)
            return self.last(skips)

    return WaveNet()
