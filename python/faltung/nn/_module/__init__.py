"""`Module`, put together from one class per concern."""

from faltung.nn._module.conversion import Conversion
from faltung.nn._module.hooks import Hooks
from faltung.nn._module.profiling import Profiling
from faltung.nn._module.protocol import Protocol
from faltung.nn._module.serial import Serialization
from faltung.nn._module.sharing import Sharing
from faltung.nn._module.state import State
from faltung.nn._module.training import Training
from faltung.nn._module.utilities import Utilities
from faltung.nn._module.weight_norm import WeightNorm

__all__ = ["Module"]


class Module(
    Serialization,
    Protocol,
    Profiling,
    Hooks,
    Training,
    Sharing,
    Utilities,
    WeightNorm,
    State,
    Conversion,
):
    """The base of all layers and networks.

    A subclass calls `super().__init__()`, assigns its layers and parameters to attributes, and
    defines `forward`. Calling the module runs `forward` and any hooks.

    >>> class Residual(nn.Module):
    ...     def __init__(self, channels):
    ...         super().__init__()
    ...         self.conv = nn.Conv1d(channels, channels, 3, padding="same")
    ...
    ...     def forward(self, x):
    ...         return x + self.conv(x).relu()
    """
