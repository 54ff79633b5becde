"""What the layers share."""

import math
from collections.abc import Sequence
from typing import ClassVar

from faltung import _ops
from faltung._core.types import DeviceLike
from faltung._native import dtype as DType
from faltung.nn import init
from faltung.nn._module import Module
from faltung.nn.parameter import Parameter


class Layer(Module):
    """A module whose `repr` shows the attributes named in `_repr_fields`."""

    _repr_fields: ClassVar[tuple[str, ...]] = ()

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in self._repr_fields)


def new_parameter(
    shape: Sequence[int], device: DeviceLike | None, dtype: DType | None, wanted: bool = True
) -> Parameter | None:
    """A parameter that awaits its initial values, or None if it is not `wanted`."""
    return Parameter(_ops.empty(shape, dtype=dtype, device=device)) if wanted else None


def draw_weight_and_bias(layer: Module) -> None:
    """Draws both uniformly within `1 / sqrt(fan_in)` of zero."""
    fan_in = math.prod(layer.weight._shape[1:])
    bound = 1 / math.sqrt(fan_in) if fan_in else 0.0
    init.uniform_(layer.weight, -bound, bound)
    if layer.bias is not None:
        init.uniform_(layer.bias, -bound, bound)
