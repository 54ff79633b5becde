"""Tells when PyTorch is inside the `forward` of an `autograd.Function`."""

import inspect
import traceback

import torch

from faltung._core.subclasses import with_subclasses


def running_function() -> str | None:
    """The name of that function, if there is one."""
    # Its `apply` leaves no Python frame, but turns forward-mode gradients off. `no_grad` does not.
    if torch._C._is_fwd_grad_enabled():
        return None
    names = {
        getattr(inspect.unwrap(vars(kind)["forward"]), "__code__", None): kind.__name__
        for kind in with_subclasses(torch.autograd.Function)
        if "forward" in vars(kind)
    }
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code in names:
            return names[frame.f_code]
    return None if torch.is_inference_mode_enabled() else "an autograd.Function"
