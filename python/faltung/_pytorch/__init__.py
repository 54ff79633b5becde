"""Running PyTorch's models: the backend of `torch.compile`, and `from_torch`.

What a converted model needs to run does not import PyTorch: `table`, `steps` and `converted`.
"""

import sys
from collections.abc import Mapping
from typing import Any

from faltung._pytorch.converted import Converted as Converted
from faltung._pytorch.converted import Part as Part


def from_torch(model: Any, example: Any, *, kwargs: Mapping[str, Any] | None = None) -> Converted:
    """A copy of a PyTorch model as a faltung `Module`, which needs neither PyTorch nor its code.

    `example` is an input of `forward`, or a tuple of its arguments, and `kwargs` has those that go
    by name. Its tensors may be PyTorch's, faltung's or NumPy's. The result takes other values and
    sizes for them, and only the same values for any other argument. It has the model's
    `state_dict` keys, nesting of results and modes. `model` is left as it was.

    One `NotImplementedError` lists all that cannot be converted, each with its file and line.
    """
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(model, torch.nn.Module):
        raise TypeError(f"from_torch: expected a torch.nn.Module, but got {type(model).__name__}")
    from faltung._pytorch.convert import convert

    return convert(model, example if isinstance(example, tuple) else (example,), kwargs or {})
