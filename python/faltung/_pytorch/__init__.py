"""Running PyTorch's models: the backend of `torch.compile`, and `from_torch`.

What a converted model needs to run does not import PyTorch: `converted`, and all below it.
"""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from faltung._pytorch.converted import Converted as Converted
from faltung._pytorch.part import Part as Part


def from_torch(
    model: Any,
    example: Any,
    *,
    kwargs: Mapping[str, Any] | None = None,
    other_examples: Sequence[Any] = (),
) -> Converted:
    """A copy of a PyTorch model as a faltung `Module`, which needs neither PyTorch nor its code.

    `example` is an input of `forward`, or a tuple of its arguments, and `kwargs` has those that go
    by name. Its tensors may be PyTorch's, faltung's or NumPy's. The result takes other values and
    sizes for them, and only the same values for any other argument. It has the model's
    `state_dict` keys, nesting of results and modes. `model` is left as it was.

    Where `forward` branches on a size, other sizes are tried, and `other_examples` adds to those.
    An input that takes a branch which none of them took gets a `ValueError`.

    One `NotImplementedError` lists all that cannot be converted, each with its file and line.
    """
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(model, torch.nn.Module):
        raise TypeError(f"from_torch: expected a torch.nn.Module, but got {type(model).__name__}")
    from faltung._pytorch.convert import convert

    examples = [each if isinstance(each, tuple) else (each,) for each in [example, *other_examples]]
    return convert(model, [(args, dict(kwargs or {})) for args in examples])
