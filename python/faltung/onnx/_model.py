"""The module that an ONNX file becomes."""

from collections import Counter
from typing import Any, TypedDict
from weakref import WeakKeyDictionary

import numpy as np

from faltung import nn
from faltung._core.sizes import is_recording
from faltung._core.tensor import Tensor
from faltung._core.types import CPU
from faltung.onnx._nodes import ImportedNode, Step, schedule, with_nested
from faltung.onnx._repeats import without_repeats
from faltung.onnx._run import Interpreter
from faltung.onnx._values import as_tensor


class ImportedGraph(TypedDict):
    """Plain data, which `faltung.save` writes as it is."""

    opset: int
    # For each input its number of dimensions, if the file says.
    inputs: dict[str, int | None]
    outputs: list[str]
    nodes: list[ImportedNode]
    # The arrays that stay on the host.
    constants: dict[str, Any]
    # For each value that is a parameter or a buffer, its dotted path.
    members: dict[str, str]


# Kept outside the models, since their attributes are saved.
_STEPS: WeakKeyDictionary["Model", list[Step]] = WeakKeyDictionary()


class Model(nn.Module):
    """A network from `faltung.onnx.load`.

    It takes the graph's inputs as tensors, in order or by name, and returns its output, or a tuple
    if there are several. A scalar may be an int or a bool, which `freeze` takes as a constant.
    Parameters and buffers have the names of the file's initialisers. `graph` is the network as
    plain data, which `load` makes from the file.
    """

    def __init__(self, graph: ImportedGraph) -> None:
        super().__init__()
        self._onnx = graph

    @property
    def input_names(self) -> list[str]:
        """The arguments of `forward`."""
        return list(self._onnx["inputs"])

    @property
    def output_names(self) -> list[str]:
        """The names of the results."""
        return list(self._onnx["outputs"])

    def forward(self, /, *inputs: Tensor | int, **named: Tensor | int) -> Any:
        """Runs the graph on `inputs` in order, and on those that are `named`."""
        graph, values = self._onnx, self._bind(inputs, named)
        given = {name: x for name, x in values.items() if isinstance(x, Tensor)}
        members = {name: self._at(path) for name, path in graph["members"].items()}
        device = next((tensor.device for tensor in (given | members).values()), CPU)
        varying = set(given if is_recording() else ())
        interpreter = Interpreter(
            graph["opset"], device, self.training, members | graph["constants"], varying
        )
        if self not in _STEPS:
            captured = (name for node in graph["nodes"] for name in node.get("captured", ()))
            kept = {*graph["outputs"], *captured}
            nodes = without_repeats(graph["nodes"], graph["constants"], kept)
            _STEPS[self] = schedule(nodes, graph["outputs"])
        results = interpreter.run(_STEPS[self], values, graph["outputs"])
        outputs = tuple(as_tensor(result, device) for result in results)
        return outputs[0] if len(outputs) == 1 else outputs

    def _at(self, path: str) -> Any:
        member: Any = self
        for name in path.split("."):
            member = vars(member)[name]
        return member

    def _bind(self, inputs: tuple[Any, ...], named: dict[str, Any]) -> dict[str, Any]:
        ranks = self._onnx["inputs"]
        bound = dict(zip(ranks, inputs, strict=False)) | named
        if len(inputs) + len(named) != len(ranks) or bound.keys() != ranks.keys():
            raise TypeError(
                f"the model takes the inputs {list(ranks)}, but got {len(inputs)} by position "
                f"and {list(named)} by name"
            )
        for name, value in bound.items():
            if type(value) in (int, bool):
                value = bound[name] = np.array(value, bool if type(value) is bool else np.int64)
            elif not isinstance(value, Tensor):
                kind = type(value).__name__
                raise TypeError(f"input {name!r} must be a tensor, an int or a bool, not a {kind}")
            if ranks[name] not in (None, value.ndim):
                raise ValueError(
                    f"input {name!r} must have {ranks[name]} dimensions, but has shape "
                    f"{tuple(value.shape)}"
                )
        return bound

    def extra_repr(self) -> str:
        counts = Counter(node["op"] for node in with_nested(self._onnx["nodes"]))
        nodes = ", ".join(f"{count} {op}" for op, count in counts.most_common())
        return f"{', '.join(self.input_names)} -> {', '.join(self.output_names)}: {nodes}"

    def _child_reprs(self) -> list[tuple[str, str]]:
        return []  # the children only hold tensors
