"""The module that an ONNX file becomes."""

from collections import Counter
from typing import Any, TypedDict

from faltung import nn
from faltung._core.tensor import Tensor
from faltung._core.types import CPU
from faltung.onnx._run import Node, as_tensor, run
from faltung.onnx._size_operators import LONGEST, holds_floats


class Graph(TypedDict):
    """Plain data, which `faltung.save` writes as it is."""

    opset: int
    # For each input its number of dimensions, if the file says.
    inputs: dict[str, int | None]
    outputs: list[str]
    nodes: list[Node]
    # The arrays that stay on the host.
    constants: dict[str, Any]
    # For each value that is a parameter or a buffer, its dotted path.
    members: dict[str, str]


class Model(nn.Module):
    """A network from `faltung.onnx.load`.

    It takes the graph's inputs as tensors, in order or by name, and returns its output, or a tuple
    if there are several. Parameters and buffers have the names of the file's initialisers.
    """

    def __init__(self, graph: Graph) -> None:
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

    def forward(self, /, *inputs: Tensor, **named: Tensor) -> Any:
        graph = self._onnx
        values: dict[str, Any] = self._bind(inputs, named)
        values |= {name: self._at(path) for name, path in graph["members"].items()}
        device = next((tensor.device for tensor in values.values()), CPU)
        values |= graph["constants"] | {"": None}
        uses = Counter(name for node in graph["nodes"] for name in node["inputs"])
        uses.update(["", *graph["outputs"]])
        for node in graph["nodes"]:
            arguments = [values[name] for name in node["inputs"]]
            if any(map(holds_floats, arguments)):  # so their factors must be on the host too
                arguments = [
                    x.numpy(force=True) if name in graph["members"] and x.numel() <= LONGEST else x
                    for name, x in zip(node["inputs"], arguments, strict=True)
                ]
            for name in node["inputs"]:
                uses[name] -= 1
                if not uses[name]:  # so that inference holds only the live activations
                    del values[name]
            results = run(node, arguments, graph["opset"], device, self.training)
            values.update(pair for pair in zip(node["outputs"], results, strict=False) if pair[0])
        outputs = tuple(as_tensor(values[name], device) for name in graph["outputs"])
        return outputs[0] if len(outputs) == 1 else outputs

    def _at(self, path: str) -> Any:
        member: Any = self
        for name in path.split("."):
            member = vars(member)[name]
        return member

    def _bind(self, inputs: tuple[Tensor, ...], named: dict[str, Tensor]) -> dict[str, Tensor]:
        ranks = self._onnx["inputs"]
        bound = dict(zip(ranks, inputs, strict=False)) | named
        if len(inputs) + len(named) != len(ranks) or bound.keys() != ranks.keys():
            raise TypeError(
                f"the model takes the inputs {list(ranks)}, but got {len(inputs)} by position "
                f"and {list(named)} by name"
            )
        for name, tensor in bound.items():
            if not isinstance(tensor, Tensor):
                raise TypeError(f"input {name!r} must be a tensor, not a {type(tensor).__name__}")
            if ranks[name] not in (None, tensor.ndim):
                raise ValueError(
                    f"input {name!r} must have {ranks[name]} dimensions, but has shape "
                    f"{tensor._shape}"
                )
        return bound

    def extra_repr(self) -> str:
        counts = Counter(node["op"] for node in self._onnx["nodes"])
        nodes = ", ".join(f"{count} {op}" for op, count in counts.most_common())
        return f"{', '.join(self.input_names)} -> {', '.join(self.output_names)}: {nodes}"

    def _child_reprs(self) -> list[tuple[str, str]]:
        return []  # the children only hold tensors
