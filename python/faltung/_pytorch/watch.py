"""Shows a tracer what PyTorch's function modes do not: modules, TorchScript and C++ code."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from faltung._pytorch.skeleton import Skeleton
from faltung._pytorch.tracer import Tracer
from faltung._pytorch.traces import MODEL
from faltung._pytorch.vocabulary import torch_tensors

Forward = Callable[..., Any]


class StandardForward:
    """The `forward` of a standard layer. It runs in eval mode for as long as faltung's layer can
    stand for it: that follows the mode by itself, and batch norm would refuse a batch of one.
    """

    def __init__(self, layer: torch.nn.Module, skeleton: Skeleton) -> None:
        self._layer, self._skeleton, self._mode = layer, skeleton, layer.training
        self.calls = 0

    def is_standard(self) -> bool:
        """The model may have changed the layer."""
        return self._skeleton.is_layer(self._layer) and vars(self._layer)["training"] == self._mode

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        attributes, self.calls = vars(self._layer), self.calls + 1
        training = attributes["training"]
        attributes["training"] = training and not self.is_standard()
        try:
            return type(self._layer).forward(self._layer, *args, **kwargs)
        finally:
            attributes["training"] = training


@contextmanager
def watching(model: torch.nn.Module, tracer: Tracer) -> Iterator[None]:
    """A snapshot must restore the model afterwards."""
    paths = {id(module): path for path, module in model.named_modules()}

    def training(module: torch.nn.Module) -> Any:
        if id(module) in paths and not tracer.is_busy:
            tracer.modes.setdefault(paths[id(module)], given[id(module)])
        return vars(module)["training"]

    given = {id(module): bool(module.training) for module in model.modules()}
    for path, module in model.named_modules():
        if path:
            vars(module)["forward"] = _watched(path, module.forward, tracer)
    mode = property(training, lambda module, value: vars(module).update(training=value))
    with (
        mock.patch.object(torch.nn.Module, "training", mode, create=True),
        mock.patch.object(torch.jit.ScriptFunction, "__call__", _call_source),
        _Unseen(tracer),
        tracer,
    ):
        yield


def _watched(path: str, forward: Forward, tracer: Tracer) -> Forward:
    def watched(*args: Any, **kwargs: Any) -> Any:
        if not isinstance(forward, StandardForward):
            tracer.builder.query("part", tracer.builder.first[MODEL], path)
        elif tracer.busily(forward.is_standard):
            return tracer.busily(tracer.layer, path, forward, args, kwargs)
        return forward(*args, **kwargs)

    return watched


_call_script = torch.jit.ScriptFunction.__call__


def _call_source(function: Any, *args: Any, **kwargs: Any) -> Any:
    source = getattr(function, "_torchdynamo_inline", None)
    return source(*args, **kwargs) if source else _call_script(function, *args, **kwargs)


class _Unseen(TorchDispatchMode):  # type: ignore[misc]
    """Sees the ops that no function mode does, as in `torch.Tensor([1, 2])`."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Skipping it would import it, which takes seconds."""
        return False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._tracer.is_busy:
            return op(*args, **(kwargs or {}))
        return self._tracer.busily(self._run, op, args, kwargs or {})

    def _run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result, values = op(*args, **kwargs), self._tracer.values
        known = [tensor for tensor in torch_tensors([args, kwargs]) if values.knows(tensor)]
        if known and op is torch.ops.aten.alias.default:
            return values.enter(result, values.template(args[0]), None, False)  # type: ignore[arg-type]
        if known or torch.Tag.nondeterministic_seeded in op.tags:
            values.builder.refuse(f"{op} is called from compiled code")
        for tensor in torch_tensors(result):
            if not (values.knows(tensor) or tensor.requires_grad):
                values.enter_constant(tensor.zero_() if "empty" in str(op) else tensor, is_new=True)
        return result
