"""Torch7's explicit forward and backward methods, on top of autograd."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

from faltung import _native
from faltung._core import exchange
from faltung._core.nests import map_tensors, tensors_in, with_tensors
from faltung._core.tensor import Tensor
from faltung._ops import passes
from faltung._ops.factories import zeros_like
from faltung._ops.random import Generator, default_generator
from faltung.nn._module.hooks import Hook, Hooks
from faltung.nn._module.nested import held, hidden_by, own_parameters, reachable, tree_of
from faltung.nn._module.tree import Tree

# The input's gradient, and each parameter that has one with its gradient.
_Results = tuple[Any, list[tuple[Tensor, Tensor]]]


def descend(pairs: Sequence[tuple[Tensor, Tensor]], lr: float) -> None:
    """`target -= lr * other` for each pair, outside autograd and in one fused pass."""
    targets, others = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
    _native.sgd_step(targets, others, [None] * len(pairs), lr, 0, 0, 0, False, False)


def _detach_output(_module: object, _args: object, output: Any) -> Any:
    return map_tensors(_native.detach, output)


DONT_BACKWARD = "dont_backward"
DONT_BACKWARD_HOOK = Hook("forward", _detach_output)


class Transient:
    """A base for what neither a copy nor a pickle keeps: both make it None."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def without_transients(table: dict[Any, Any]) -> dict[Any, Any]:
    """A copy without the entries whose key or value is transient."""
    return {
        k: v for k, v in table.items() if not (isinstance(k, Transient) or isinstance(v, Transient))
    }


class _ForwardPass(Transient):
    """One forward pass, and what it was computed from."""

    def __init__(self, module: Hooks, input: Any, arguments: tuple[Any, ...]) -> None:
        self.leaves: list[Tensor] = []
        was_enabled = _native.set_grad_enabled(True)
        try:
            self.output = module(map_tensors(self._enter, input), *arguments)
        finally:
            _native.set_grad_enabled(was_enabled)
        tree = tree_of(module)
        self._hidden = hidden_by(tree)
        self.parameters = own_parameters(*tree, *self._hidden)
        # Holding the inputs keeps other tensors from taking over their addresses.
        self._inputs = [_native.detach(x) for x in tensors_in([input, *arguments])]
        self._sources = _fingerprint([input, *arguments], self.parameters)

    def _enter(self, tensor: Tensor) -> Tensor:
        if not tensor.dtype.is_floating_point:
            return tensor
        leaf = _native.detach(tensor)
        leaf.requires_grad = True
        self.leaves.append(leaf)
        return _native.network_input(leaf)

    def serves(self, module: Tree, input: Any, arguments: tuple[Any, ...]) -> bool:
        parameters = own_parameters(*tree_of(module), *self._hidden)
        return self._sources == _fingerprint([input, *arguments], parameters)

    def gradients(self, seeds: Sequence[Tensor | None], of: list[Tensor]) -> list[Tensor | None]:
        pairs = zip(tensors_in(self.output), seeds, strict=True)
        used = [(y, seed) for y, seed in pairs if seed is not None and y.requires_grad]
        if not (used and of):
            return [None] * len(of)
        return passes.grad([y for y, _ in used], [seed for _, seed in used], of, True, False)


def _fingerprint(inputs: Any, parameters: Sequence[Tensor]) -> tuple[Any, ...]:
    return _state_of(inputs), [(id(p), p._version, p.requires_grad) for p in parameters]


def _state_of(value: Any) -> Any:
    """Equal for views of the same elements, as long as those are unchanged."""
    if isinstance(value, Tensor):
        place = value._storage_id, value.storage_offset(), value._shape, value._strides
        return place, _native.detach(value)._version
    if isinstance(value, list | tuple | dict):
        return list(map(_state_of, value.items() if isinstance(value, dict) else value))
    return value if isinstance(value, int | float | str) else id(value)


def _seeds(op: str, output: Any, grad: Any) -> list[Tensor | None]:
    """The gradient of each tensor in `output`, from a nesting that matches."""
    if grad is None:
        return [None] * len(tensors_in(output))
    if isinstance(output, Tensor):
        if not isinstance(grad, Tensor):
            raise TypeError(f"{op}: grad_output must be a tensor, but got {type(grad).__name__}")
        if grad._shape != output._shape:
            raise ValueError(
                f"{op}: grad_output has shape {grad._shape}, but the output has {output._shape}"
            )
        return [_native.detach(grad)]
    if isinstance(output, dict) and isinstance(grad, dict) and grad.keys() <= output.keys():
        output, grad = list(output.values()), list(map(grad.get, output))
    if not tensors_in(output):
        return []
    if not (isinstance(grad, list | tuple) and len(grad) == len(output)) or isinstance(
        output, dict
    ):
        raise ValueError(
            f"{op}: the output is a {type(output).__name__} of {len(output)}, and grad_output "
            "must be nested in the same way"
        )
    return [seed for pair in zip(output, grad, strict=True) for seed in _seeds(op, *pair)]


@contextmanager
def preserving_state(root: Tree) -> Iterator[list[Generator]]:
    """Undoes what the block does to attributes, buffers and random streams.

    Afterwards the list holds the generators that the block drew from.
    """
    modules = reachable(root)
    attributes = [dict(vars(module)) for module in modules]
    generators = [default_generator, *(g for module in modules for g in held(Generator, module))]
    positions = {generator: generator._core.state for generator in generators}
    used: list[Generator] = []
    try:
        for module in modules:
            for name, buffer in module._present("_buffer_names"):
                vars(module)[name] = _native.clone(_native.detach(buffer))
        yield used
    finally:
        for module, saved in zip(modules, attributes, strict=True):
            vars(module).update(saved)
            members = {*module._parameter_names, *module._buffer_names, *module._child_names}
            for name in vars(module).keys() - saved.keys() - members:
                del vars(module)[name]
        for generator, position in positions.items():
            if generator._core.state != position:
                generator._core.state = position
                used.append(generator)


class Protocol(Hooks):
    """The methods by which Torch7 trains. Inputs and gradients may be nested lists of tensors.

    All results are detached, and all methods work under `no_grad`.
    """

    _names_may_be_shadowed = True
    _graph: _ForwardPass | None = None
    # The latest results of this module's own `update_output` and `update_grad_input`.
    output: Any = None
    grad_input: Any = None

    def update_output(self, input: Any) -> Any:
        """Runs the module, sets `output`, and keeps what any number of backward calls need."""
        return self._publish_output(self._run(input))

    def update_grad_input(self, input: Any, grad_output: Any) -> Any:
        """The gradient of `input`, given the gradient `grad_output` of the output.

        The result is also set as `grad_input`, and no `.grad` changes. This and the other backward
        methods run the forward pass again if the input or a parameter is not as `update_output` saw
        it. If that needs random numbers they raise `RuntimeError`.
        """
        return self._differentiate("update_grad_input", input, grad_output, parameters=False)[0]

    def acc_grad_parameters(self, input: Any, grad_output: Any, scale: float = 1) -> None:
        """Adds `scale` times each parameter's gradient, summed over the batch, to its `.grad`.

        `grad_output` is the gradient of the module's output for `input`.
        """
        _, grads = self._differentiate("acc_grad_parameters", input, grad_output, inputs=False)
        _accumulate(grads, scale)

    def backward(self, input: Any, grad_output: Any, scale: float = 1) -> Any:
        """`update_grad_input` and `acc_grad_parameters` in one pass. Returns `grad_input`.

        The arguments are those of `acc_grad_parameters`.
        """
        grad_input, grads = self._differentiate("backward", input, grad_output)
        _accumulate(grads, scale)
        return grad_input

    def acc_update_grad_parameters(self, input: Any, grad_output: Any, lr: float) -> None:
        """Takes a step of `-lr` times each parameter's gradient, without using `.grad`.

        `grad_output` is the gradient of the module's output for `input`.
        """
        op = "acc_update_grad_parameters"
        _step(self._differentiate(op, input, grad_output, inputs=False)[1], lr)

    default_acc_update_grad_parameters = acc_update_grad_parameters
    shared_acc_update_grad_parameters = acc_update_grad_parameters

    def backward_update(self, input: Any, grad_output: Any, lr: float) -> Any:
        """`update_grad_input` with the old weights, and then `acc_update_grad_parameters`.

        The arguments are those of `acc_update_grad_parameters`.
        """
        grad_input, grads = self._differentiate("backward_update", input, grad_output)
        _step(grads, lr)
        return grad_input

    def dont_backward(self) -> Self:
        """From now on the output is detached, and the backward methods do nothing."""
        self._hooks[DONT_BACKWARD] = DONT_BACKWARD_HOOK
        return self

    def _run(self, input: Any, *arguments: Any) -> _ForwardPass:
        attributes = vars(self)
        attributes.pop("_graph", None)  # frees its memory for the new one
        graph = attributes["_graph"] = _ForwardPass(self, input, arguments)
        return graph

    def _publish_output(self, graph: _ForwardPass) -> Any:
        return self._publish("output", map_tensors(_native.detach, graph.output))

    def _publish(self, name: str, result: Any) -> Any:
        # A network may well have a layer called `output`.
        if not self._is_member(name):
            vars(self)[name] = result
        return result

    def _is_member(self, name: str) -> bool:
        return (
            name in self._child_names or name in self._parameter_names or name in self._buffer_names
        )

    def _graph_for(self, op: str, input: Any) -> _ForwardPass:
        if self._graph is not None and self._graph.serves(self, input, ()):
            return self._graph
        with preserving_state(self) as drawn_from:
            graph = _ForwardPass(self, input, ())
        if drawn_from:
            raise RuntimeError(
                f"{op}: {self._get_name()} draws random numbers, so its forward pass cannot be "
                "repeated; call update_output with this very input after any change to it or to "
                "the parameters"
            )
        vars(self)["_graph"] = graph
        return graph

    def _differentiate(
        self, op: str, input: Any, grad_output: Any, *, inputs: bool = True, parameters: bool = True
    ) -> _Results:
        if DONT_BACKWARD in self._hooks:
            return None, []
        graph = self._graph_for(op, input)
        return self._gradients(op, graph, input, grad_output, inputs, parameters)

    def _gradients(
        self,
        op: str,
        graph: _ForwardPass,
        input: Any,
        grad_output: Any,
        inputs: bool,
        parameters: bool,
    ) -> _Results:
        trained: list[Tensor] = [p for p in graph.parameters if parameters and p.requires_grad]
        wanted = trained + graph.leaves if inputs else trained
        results = iter(graph.gradients(_seeds(op, graph.output, grad_output), wanted))
        grads = [(p, grad) for p, grad in zip(trained, results, strict=False) if grad is not None]
        if not inputs:
            return None, grads
        given = [grad_output, *(grad for _, grad in grads)]
        taken = {tensor._storage_id for tensor in tensors_in(given)}
        of_inputs = (
            _fresh(next(results), tensor, taken) if tensor.dtype.is_floating_point else None
            for tensor in tensors_in(input)
        )
        return self._publish("grad_input", with_tensors(input, of_inputs)), grads


def _fresh(grad: Tensor | None, input: Tensor, taken: set[int]) -> Tensor:
    """A gradient that the caller may write to: autograd passes on views and broadcasts."""
    if grad is not None and grad._storage_id not in taken and 0 not in grad._strides:
        taken.add(grad._storage_id)
        return grad
    fresh = _native.empty_like(input, input.dtype, input.device)
    _native.copy_(fresh, 0 if grad is None else grad)
    return fresh


def _accumulate(grads: list[tuple[Tensor, Tensor]], scale: float) -> None:
    with exchange.current.accumulating():
        pairs = []
        for parameter, grad in grads:
            if (total := parameter._grad) is None:
                total = parameter._grad = zeros_like(parameter)
            pairs.append((total, grad))
        descend(pairs, -scale)


def _step(grads: list[tuple[Tensor, Tensor]], lr: float) -> None:
    descend(list(exchange.current.applying(grads)), lr)


class Criterion(Protocol):
    """The protocol of a loss, whose second argument is the target."""

    def update_output(self, input: Any, target: Any) -> Any:  # type: ignore[override]
        """The loss, also set as `output`."""
        return self._publish_output(self._run(input, target))

    def update_grad_input(self, input: Any, target: Any) -> Any:
        """The gradient of the loss (of its sum, if it is not reduced), also set as `grad_input`."""
        if DONT_BACKWARD in self._hooks:
            return None
        graph = self._graph
        # Not a quiet rerun: a reward loss has to hand out its reward.
        if graph is None or not graph.serves(self, input, (target,)):
            graph = self._run(input, target)
        ones = map_tensors(lambda y: _native.full(y._shape, 1, y.dtype, y.device), graph.output)
        return self._gradients("backward", graph, input, ones, True, False)[0]

    def backward(self, input: Any, target: Any) -> Any:  # type: ignore[override]
        """The same as `update_grad_input`."""
        return self.update_grad_input(input, target)
