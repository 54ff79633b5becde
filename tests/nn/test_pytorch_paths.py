"""What model files that were written for PyTorch import."""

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
