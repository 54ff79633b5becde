"""A frozen model leaves zero padding to the convolution after it, whatever the amounts follow."""

import pytest

import faltung as ft
import faltung.nn.functional as F
from faltung import nn
from faltung._capture.frozen import from_array
from support import assert_close
from support.deploy import Forward, trained

# Each takes the height or the width, and gives what goes before and after.
SIDES = {
    "same": lambda n: ((total := (n - 1) // 2 * 2 + 3 - n) // 2, total - total // 2),
    "none for even sizes": lambda n: (0, n % 2),
    "wider than the filter": lambda n: (n % 7, n % 5),
    "crops some sizes": lambda n: (n % 3 - 1, 1),
}
LAYERS = {
    "dense": lambda: nn.Conv2d(20, 20, 3, padding=1),
    "strided": lambda: nn.Conv2d(20, 20, 3, 2),
    "depthwise": lambda: nn.Conv2d(20, 20, (3, 5), 2, groups=20),
    "pointwise": lambda: nn.Conv2d(20, 20, 1),
    "transposed": lambda: nn.ConvTranspose2d(20, 20, 3, 2),
}


def padded(x, sides="same", **options):
    return F.pad(x, (*SIDES[sides](x.shape[3]), *SIDES[sides](x.shape[2])), **options)


def frozen_and_checked(forward, device="cpu", **layers):
    """One frozen model serves all sizes, and so keeps its packed weights from one to the next."""
    model = trained(Forward(forward, **layers)).to(device).eval()
    frozen = ft.freeze(model, ft.randn(2, 20, 10, 10, device=device))
    for size in (10, 10), (9, 12), (8, 7), (31, 26), (10, 10):
        x = ft.randn(2, 20, *size, device=device)
        with ft.no_grad():
            assert_close(frozen._native.run((x,), from_array)[0], model(x))
    return frozen


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("sides", SIDES)
def test_amounts_that_follow_the_size(sides, layer, device):
    layers = {"conv": LAYERS[layer](), "norm": nn.BatchNorm2d(20)}
    frozen_and_checked(lambda m, x: m.norm(m.conv(padded(x, sides))).relu(), device, **layers)


@pytest.mark.parametrize("algorithm", ["gemm", "winograd"])
def test_packed_weights_suit_every_padding(algorithm):
    with ft.conv_algorithm(algorithm):
        frozen_and_checked(
            lambda m, x: m.conv(padded(x, "wider than the filter")), conv=LAYERS["strided"]()
        )


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.conv(padded(x, value=2.0)),
        lambda m, x: m.conv(padded(x, value=x.shape[2] - 10)),
        lambda m, x: m.conv(padded(x, mode="replicate")),
        lambda m, x: m.conv(y := padded(x)) + y,
        lambda m, x: padded(x.sin()) + m.conv(padded(x)),
    ],
)
def test_other_values_and_other_readers(forward):
    frozen_and_checked(forward, conv=LAYERS["dense"]())


@pytest.mark.parametrize("layer", [nn.Conv1d, nn.Conv3d])
def test_an_input_that_is_empty_until_it_is_padded(layer):
    model = Forward(lambda m, x: m.conv(F.pad(x, (0, 8 - x.shape[-1] % 8))), conv=layer(4, 5, 3))
    leading = (2, 4, 3, 5)[: model.conv.weight.ndim - 1]
    frozen = ft.freeze(model.eval(), ft.randn(*leading, 5))
    for length in 5, 0, 16:
        x = ft.randn(*leading, length)
        assert_close(frozen._native.run((x,), from_array)[0], model(x).detach())


def test_padding_that_a_layer_cannot_add_stays_a_kernel():
    frozen = frozen_and_checked(lambda m, x: m.conv(padded(x)), conv=LAYERS["transposed"]())
    assert frozen._native.kernels == ["pad", "conv_transpose2d"]
    frozen = frozen_and_checked(lambda m, x: m.conv(F.pad(x, (-1, 1))), conv=LAYERS["dense"]())
    assert frozen._native.kernels == ["pad", "conv2d"]


def test_the_input_is_not_copied():
    frozen = frozen_and_checked(lambda m, x: m.conv(padded(x)), conv=LAYERS["strided"]())
    x = ft.randn(1, 20, 10, 10).contiguous(memory_format=ft.channels_last)
    frozen(x)
    with ft.profile() as times:
        frozen(x)
    assert [step.name for step in times.steps] == ["conv 3x3/2 20>20 on (100, 20)"]
