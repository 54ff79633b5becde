"""What model files that were written for PyTorch import."""

from typing import Any

import pytest
from faltung.nn.modules.conv import _ConvNd
from faltung.nn.modules.utils import _ntuple, _pair

import faltung as ft
from faltung import nn


def test_the_longer_paths_lead_to_the_same_layers():
    assert nn.modules.activation.PReLU is nn.modules.PReLU is nn.PReLU
    assert nn.modules.module.Module is nn.Module
    assert isinstance(nn.ConvTranspose1d(1, 1, 1), _ConvNd)
    assert not isinstance(nn.InstanceNorm1d(1), nn.modules.batchnorm._BatchNorm)
    assert nn.modules.normalization.LocalResponseNorm is nn.LocalResponseNorm
    assert (_pair(3), _pair(range(1, 3)), _ntuple(4)(0)) == ((3, 3), (1, 2), (0, 0, 0, 0))


def test_torchscript_decorators_change_nothing():
    for decorator in ft.jit.script, ft.jit.unused, ft.jit.ignore, ft.jit.ignore(drop=True):
        assert decorator(ft.relu) is ft.relu


def test_no_compiler_of_pytorch_is_at_work():
    for decorator in ft.fx.wrap, ft.compiler.disable, ft.compiler.disable(recursive=False):
        assert decorator(ft.relu) is ft.relu
    assert not ft.compiler.is_compiling()


@pytest.mark.parametrize(
    ("kind", "fitting", "other"),
    [
        (ft.Tensor, ft.ones(1), None),
        (list[ft.Tensor], [ft.ones(1)], [ft.ones(1), 1]),
        (tuple[int, str], (1, ""), (1, "", "")),
        (tuple[int, ...], (1, 2, 3), [1]),
        (dict[str, list[Any]], {"": [1]}, {"": 1}),
        (list[int] | None, None, 1),
        ((str, list[int]), [1], 1),
    ],
)
def test_isinstance_looks_into_containers(kind, fitting, other):
    assert ft.jit.isinstance(fitting, kind)
    assert not ft.jit.isinstance(other, kind)


def test_assert_takes_tensors_too():
    ft._assert(ft.ones(1) == 1, "equal")
    with pytest.raises(AssertionError, match="unequal"):
        ft._assert(ft.ones(1) == 2, "unequal")


def test_questions_about_the_kind_of_a_tensor():
    x = ft.ones(3, 2)
    assert (x.is_cpu, x.is_meta, x.is_quantized, ft.is_complex(x)) == (True, False, False, False)
    assert ft.is_complex(ft.view_as_complex(x))
