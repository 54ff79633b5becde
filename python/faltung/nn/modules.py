"""The layers under the paths that PyTorch also has for them, such as `nn.modules.conv.Conv2d`.

The base classes `_BatchNorm`, `_InstanceNorm`, `_NormBase`, `_ConvNd`, `_ConvTransposeNd`, `_Loss`
and `_WeightedLoss` are here too. Those of convolutions serve `isinstance` alone.
"""

import sys
from collections.abc import Iterable
from types import ModuleType
from typing import Any

from faltung.nn import _module
from faltung.nn._arguments import Ints
from faltung.nn._layers import (
    activations,
    attention,
    containers,
    conv,
    deepnet,
    dropout,
    linear,
    losses,
    normalization,
    pooling,
    recurrent,
    shaping,
    transformer,
    windows,
)

__all__: list[str] = []


def _layers(*sources: ModuleType) -> dict[str, Any]:
    members = (member for source in sources for member in vars(source).items())
    return {
        name: member
        for name, member in members
        if isinstance(member, type)
        and issubclass(member, _module.Module)
        and not name.startswith("_")
        and name != "Layer"
    }


def _tuple_of(count: int) -> Any:
    def repeated(value: Ints) -> tuple[Any, ...]:
        return tuple(value) if isinstance(value, Iterable) else (value,) * count

    return repeated


_NORMS = _layers(normalization) | {
    "LocalResponseNorm": deepnet.LocalResponseNorm,
    "_BatchNorm": normalization._BatchNorm,
    "_InstanceNorm": normalization._InstanceNorm,
    "_NormBase": normalization._RunningNorm,
}
_PARTS = {
    "activation": _layers(activations, attention),
    "container": _layers(containers),
    "conv": _layers(conv) | {"_ConvNd": conv._ConvBase, "_ConvTransposeNd": conv._ConvTranspose},
    "dropout": _layers(dropout),
    "fold": _layers(windows),
    "loss": _layers(losses) | {"_Loss": losses._Loss, "_WeightedLoss": losses._WeightedLoss},
    "module": _layers(_module),
    "pooling": _layers(pooling),
    "rnn": _layers(recurrent),
    "transformer": _layers(transformer),
    "utils": {
        "_single": _tuple_of(1),
        "_pair": _tuple_of(2),
        "_triple": _tuple_of(3),
        "_quadruple": _tuple_of(4),
        "_ntuple": _tuple_of,
    },
    **dict.fromkeys(["batchnorm", "distance", "instancenorm", "normalization"], _NORMS),
    **dict.fromkeys(["linear", "sparse"], _layers(linear, shaping)),
    **dict.fromkeys(
        ["channelshuffle", "flatten", "padding", "pixelshuffle", "upsampling"], _layers(shaping)
    ),
}

for _name, _members in _PARTS.items():
    _part = ModuleType(f"{__name__}.{_name}")
    globals()[_name] = sys.modules[_part.__name__] = _part
    vars(_part).update(_members)
    globals().update({name: layer for name, layer in _members.items() if name[0] != "_"})
