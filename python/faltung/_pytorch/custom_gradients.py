"""Tells when PyTorch is inside the `forward` of an `autograd.Function`."""

import inspect
import traceback
from collections.abc import Iterator

import torch


def running_function() -> str | None:
    """The name of that function, if there is one."""
    # Its `apply` leaves no Python frame, but turns forward-mode gradients off. `no_grad` does not.
    if torch._C._is_fwd_grad_enabled():
        return None
    names = {
        getattr(inspect.unwrap(vars(kind)["forward"]), "__code__", None): kind.__name__
        for kind in _descendants(torch.autograd.Function)
        if "forward" in vars(kind)
    }
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code in names:
            return names[frame.f_code]
    return None if torch.is_inference_mode_enabled() else "an autograd.Function"


def _descendants(kind: type[object]) -> Iterator[type[object]]:
    for child in kind.__subclasses__():
        yield child
        yield from _descendants(child)
