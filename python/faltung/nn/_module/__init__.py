"""`Module`, put together from one class per concern."""

from faltung._torch7.protocol import Protocol
from faltung._torch7.serial import Serialization
from faltung._torch7.sharing import Sharing
from faltung._torch7.training import Training
from faltung._torch7.utilities import Utilities
from faltung.nn._module.conversion import Conversion
from faltung.nn._module.hooks import Hooks
from faltung.nn._module.profiling import Profiling
from faltung.nn._module.state import State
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

    Examples:
        >>> class Residual(nn.Module):
        ...     def __init__(self, channels):
        ...         super().__init__()
        ...         self.conv = nn.Conv1d(channels, channels, 3, padding="same")
        ...
        ...     def forward(self, x):
        ...         return x + self.conv(x).relu()
    """

    # Declared again since `get_type_hints(layer)` reads only the first annotations that it finds,
    # and in the namespace of its caller, where those of the classes above do not resolve.
    training: bool
