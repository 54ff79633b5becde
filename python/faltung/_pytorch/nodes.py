"""What the backend needs to know of each node of Dynamo's graph."""

import enum
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule
from torch.fx import Node as FxNode
from torch.nn import Parameter

from faltung._pytorch.crossing import Allocator
from faltung._pytorch.steps import BoundCall, Template, Values
from faltung._pytorch.table import METHOD, table, written
from faltung._pytorch.vocabulary import (
    COMPLEX,
    DTYPES,
    keyword_templates,
    name_of,
    template_of,
    torch_tensors,
)

# Functions of numbers, and checks, which may run at any point.
_PLAIN = (
    *("operator.", "math.", "builtins.", "torch.sym_", "torch._check", "torch._assert"),
    "torch._C._log_api_usage_once",
)
# In the names of the ops that faltung is worth calling for.
_HEAVY = "attention conv einsum gru interpolate linear lstm matmul mm _norm pool rnn"
# These change a tensor's shape or its part in autograd, or how all ops are differentiated.
_FORCE_FALLBACK_METHODS = (
    "as_strided_ backward detach_ requires_grad_ resize_ resize_as_ retain_grad set_ squeeze_ "
    "swapaxes_ swapdims_ t_ transpose_ unsqueeze_"
)
_FORCE_FALLBACK = (
    *(METHOD + name for name in _FORCE_FALLBACK_METHODS.split()),
    *("torch.autograd.grad", "torch._functorch.", "torch._C._functorch.", "torch._C._enter_dual"),
)


class Placement(enum.Enum):
    FALTUNG = enum.auto()
    PYTORCH = enum.auto()
    # It takes and gives no tensor, and has no effect on any.
    EITHER = enum.auto()


class DynamoNode:
    """A call that may run in either library, on the values that are numbered by position."""

    def __init__(self, module: GraphModule, node: FxNode, numbers: dict[FxNode, int]) -> None:
        self.example = _example(node)
        self.reads = [numbers[source] for source in node.all_input_nodes]
        self.name, self._function, args = _call_of(module, node)
        self._node, self._numbers = node, numbers
        self.forces_fallback = self.name.startswith(_FORCE_FALLBACK)
        self.is_heavy = any(word in self.name for word in _HEAVY.split())
        self.is_checked = False

        given = torch_tensors([_example(source) for source in node.all_input_nodes])
        target = written(self.name, node.args, node.kwargs)
        self.target = numbers[target] if given and type(target) is FxNode else None
        # The values whose memory its result shows.
        self.bases = [
            numbers[source]
            for source in node.all_input_nodes
            if _storages(_example(source)) & _storages(self.example)
        ]
        # The memory that it touches in PyTorch, and whether a later node changes any of that.
        self.memory = _storages([given, self.example])
        self.precedes_write = False
        # The memory that it sees through a conjugate or a negative view.
        tensors = [*given, *torch_tensors(self.example)]
        self.mirrored = _storages([x for x in tensors if x.is_conj() or x.is_neg()])
        # False if it comes from parameters alone.
        self.follows_input = node.op == "placeholder" and not isinstance(self.example, Parameter)
        # Why an op on tensors runs in PyTorch.
        self.obstacle: str | None = None
        self.step: BoundCall | None = None
        self.place = Placement.PYTORCH
        if tensors:
            self._choose(args, tensors)
        elif self.name.startswith(_PLAIN):
            self.place = Placement.EITHER

    def _choose(self, args: tuple[Any, ...], tensors: list[torch.Tensor]) -> None:
        def known(value: Any) -> Template | None:
            return {"value": self._numbers[value]} if isinstance(value, FxNode) else None

        kwargs = dict(self._node.kwargs)
        self.obstacle = next(filter(None, map(_obstacle, tensors)), None)
        if self.obstacle is None and (self.name not in table() or kwargs.get("out") is not None):
            self.obstacle = "faltung lacks it" if self.name not in table() else "it has out="
        if self.obstacle is None:
            try:
                templates = template_of(args, known), keyword_templates(kwargs, known)
                self.step, self.place = BoundCall(table()[self.name], *templates), Placement.FALTUNG
            except NotImplementedError as error:
                self.obstacle = str(error)

    def run_in_pytorch(self, values: Values) -> Any:
        arguments = self._node.args, self._node.kwargs
        args, kwargs = torch.fx.node.map_arg(arguments, lambda node: values[self._numbers[node]])
        return self._function(*args, **kwargs)

    @functools.cached_property
    def allocators(self) -> list[Allocator]:
        """For each tensor of its result."""
        return list(map(_allocator, torch_tensors(self.example)))


def link(nodes: Sequence[DynamoNode]) -> None:
    """Tells each node what it must know of the others."""
    for node in nodes:
        node.follows_input |= any(nodes[number].follows_input for number in node.reads)
    changed: set[int] = set()
    for node in reversed(nodes):
        node.precedes_write = not changed.isdisjoint(node.memory)
        if node.target is not None:
            changed |= _storages(nodes[node.target].example)
    _leave_changing_mirrors(nodes)


def _leave_changing_mirrors(nodes: Sequence[DynamoNode]) -> None:
    """faltung has copies for PyTorch's conjugate and negative views, which no write would reach."""
    mirrored: set[int] = set()
    changed: set[int] = set()
    for node in nodes:
        mirrored |= node.mirrored
        if node.target is not None:
            changed |= mirrored & _storages(nodes[node.target].example)
    for node in nodes:
        if node.mirrored & changed:
            node.place, node.obstacle = Placement.PYTORCH, "a conjugate view is changed in place"


def _example(node: FxNode) -> Any:
    return node.meta.get("example_value", node.meta.get("val"))


def _call_of(module: GraphModule, node: FxNode) -> tuple[str, Callable[..., Any], tuple[Any, ...]]:
    """The op's name, its function in PyTorch, and the arguments of its function in the table."""
    target, args = node.target, node.args
    if node.op == "call_method":
        return METHOD + target, lambda x, /, *a, **k: getattr(x, target)(*a, **k), args
    if node.op == "get_attr":
        return "a constant", lambda: operator.attrgetter(target)(module), args
    if node.op == "call_module":
        layer = module.get_submodule(target)
        return type(layer).__name__, layer, args
    if target is getattr and torch.is_tensor(_example(args[0])):
        return METHOD + args[1], getattr, args[:1]
    return name_of(target) if node.op == "call_function" else node.op, target, args


def _is_plain(tensor: torch.Tensor) -> bool:
    """Whether it is an ordinary tensor, which Dynamo's examples show by being of its own class."""
    is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    return (
        type(tensor).__name__ == "FakeTensor" and tensor.layout is torch.strided and not is_wrapped
    )


def _storages(example: Any) -> set[int]:
    return {x.untyped_storage()._cdata for x in torch_tensors(example) if _is_plain(x)}


def _obstacle(tensor: torch.Tensor) -> str | None:
    if tensor.device.type != "cpu":
        return f"a tensor is on {tensor.device}"
    if tensor.dtype not in DTYPES and tensor.dtype not in COMPLEX:
        return f"faltung lacks {tensor.dtype}"
    return None if _is_plain(tensor) else "a tensor is sparse, nested or of a subclass"


def _allocator(example: torch.Tensor) -> Allocator:
    make = _with_strides_of(example)
    if example.is_complex():
        # Autograd would forbid writes to a result that is a view.
        return lambda shape: torch.view_as_real(make(shape[:-1])).detach()
    return make


def _with_strides_of(example: torch.Tensor) -> Allocator:
    shape, strides = tuple(example.shape), example.stride()
    options = {"dtype": example.dtype, "device": "cpu"}
    if all(type(number) is int for number in (*shape, *strides)):
        return lambda _: torch.empty_strided(shape, strides, **options)
    # The order of the axes holds for all sizes. Reading a hint leaves Dynamo no guard.
    sizes, steps = ([n if type(n) is int else n.node.hint for n in ns] for ns in (shape, strides))
    order = list(range(len(shape)))
    if None not in (*sizes, *steps):
        order.sort(key=lambda axis: (-steps[axis], sizes[axis] == 1))
    return lambda shape: torch.empty_permuted(shape, order, **options)
