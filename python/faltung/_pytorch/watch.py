"""Shows a tracer what PyTorch's function modes do not: modules, TorchScript and C++ code."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from faltung._pytorch.converted import MODEL
from faltung._pytorch.skeleton import Skeleton
from faltung._pytorch.tracer import Tracer
from faltung._pytorch.vocabulary import torch_tensors

Forward = Callable[..., Any]


def in_eval(layer: torch.nn.Module) -> Forward:
    """faltung's layer follows the mode by itself, and batch norm would refuse a batch of one."""

    def forward(*args: Any, **kwargs: Any) -> Any:
        training, vars(layer)["training"] = vars(layer)["training"], False
        try:
            return type(layer).forward(layer, *args, **kwargs)
        finally:
            vars(layer)["training"] = training

    return forward


@contextmanager
def watching(
    model: torch.nn.Module, skeleton: Skeleton, tracer: Tracer
) -> Iterator[dict[str, bool]]:
    """Gives the modes that the model's code reads. A snapshot must restore the model afterwards."""
    paths = {id(module): path for path, module in model.named_modules()}
    modes: dict[str, bool] = {}

    def training(module: torch.nn.Module) -> Any:
        if id(module) in paths and not tracer.is_busy:
            modes.setdefault(paths[id(module)], given[id(module)])
        return vars(module)["training"]

    given = {id(module): bool(module.training) for module in model.modules()}
    for path, module in model.named_modules():
        if path:
            vars(module)["forward"] = _watched(path, module, skeleton, tracer)
    mode = property(training, lambda module, value: vars(module).update(training=value))
    with (
        mock.patch.object(torch.nn.Module, "training", mode, create=True),
        mock.patch.object(torch.jit.ScriptFunction, "__call__", _call_source),
        _Unseen(tracer),
        tracer,
    ):
        yield modes


def _watched(path: str, module: torch.nn.Module, skeleton: Skeleton, tracer: Tracer) -> Forward:
    forward, is_layer = module.forward, skeleton.is_layer(module)

    def watched(*args: Any, **kwargs: Any) -> Any:
        if not is_layer:
            tracer.draft.add("part", [tracer.draft.first[MODEL], path])
            return forward(*args, **kwargs)
        if tracer.busily(skeleton.is_layer, module) and module_mode == vars(module)["training"]:
            return tracer.busily(tracer.layer, path, forward, args, kwargs)
        return type(module).forward(module, *args, **kwargs)

    module_mode = module.training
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
            values.draft.refuse(f"{op} is called from compiled code")
        for tensor in torch_tensors(result):
            if not (values.knows(tensor) or tensor.requires_grad):
                values.enter_constant(tensor.zero_() if "empty" in str(op) else tensor, is_new=True)
        return result
