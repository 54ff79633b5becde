"""From a recorded forward pass to an ONNX model."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import onnx
from onnx import helper, numpy_helper

from faltung import _native
from faltung._capture.record import Axis, Graph
from faltung.onnx._export import arithmetic, movement, windows  # noqa: F401 (they fill RULES)
from faltung.onnx._export.builder import OPSET, Builder, Dim, Value
from faltung.onnx._export.call import RULES, Call, Translation

DynamicAxes: TypeAlias = Mapping[str, Mapping[int, str] | Sequence[int]]

# The limit of protobuf, less some room for the nodes.
_MAX_BYTES = 2**31 - 2**24


def translate(
    graph: Graph,
    input_names: Sequence[str] | None,
    output_names: Sequence[str] | None,
    dynamic_axes: DynamicAxes | None,
) -> onnx.ModelProto:
    inputs = _names("input", input_names, sum(node.op == "input" for node in graph.nodes))
    outputs = _names("output", output_names, len(graph.outputs))
    if len({*inputs, *outputs}) != len(inputs) + len(outputs):
        raise ValueError(f"the names {inputs} and {outputs} must all differ")
    if sum(tensor.nbytes for tensor in graph.constants.values()) > _MAX_BYTES:
        raise NotImplementedError("weights of more than 2 GB are not supported")
    if any(node.dtype == "bfloat16" for node in graph.nodes):
        raise NotImplementedError(
            "bfloat16 is not supported; export model.float(), outside autocast"
        )
    axes = _dynamic_axes(graph, inputs, outputs, dynamic_axes)
    builder = Builder([*inputs, *outputs, *graph.constants])
    translation = Translation(graph, builder, all(axis == 0 for _, axis in axes))
    values, weights = translation.values, []

    for index, node in enumerate(graph.nodes):
        if node.op == "input":
            dims: list[Dim] = [
                axes.get((index, axis), size) for axis, size in enumerate(node.shape)
            ]
            value = Value(builder, inputs[index], node.dtype, dims)
        elif node.op == "constant":
            name, array = node.attrs["name"], graph.constants[node.attrs["name"]].numpy(force=True)
            if name.startswith("constant:"):  # no weight, so it should not be trained once loaded
                value = builder.literal(array, node.dtype)
            else:
                name += ":weight" * (name in inputs + outputs)
                weights.append(numpy_helper.from_array(array, name))
                value = Value(builder, name, node.dtype, list(node.shape))
        else:
            operands = [None if source is None else values[source] for source in node.inputs]
            value = RULES[node.op](Call(translation, node), *operands)
            if node.op != "number":
                value = value.to(node.dtype)
                value.dims = [None] * len(node.shape) if value.dims is None else value.dims
        values.append(value)

    for guard in graph.guards:
        translation.require(guard["holds"], guard["reason"])
    results = [_checked(values[index], translation.checks) for index in graph.outputs]
    for name, result in zip(outputs, results, strict=True):
        builder.nodes.append(helper.make_node("Identity", [result.name], [name], name))
    infos = [
        _output_info(name, result, (dynamic_axes or {}).get(name, {}))
        for name, result in zip(outputs, results, strict=True)
    ]
    nodes, used = _needed(builder.nodes, outputs)
    arguments = [value.info() for value in values[: len(inputs)]]
    body = helper.make_graph(
        nodes, "faltung", arguments, infos, [w for w in weights if w.name in used]
    )
    # This picks the oldest version of the format that has the opset, which more runtimes read.
    return helper.make_model_gen_version(
        body,
        opset_imports=[helper.make_opsetid("", OPSET)],
        producer_name="faltung",
        producer_version=_native.__version__,
    )


def _names(kind: str, given: Sequence[str] | None, count: int) -> list[str]:
    if not count:
        raise ValueError(f"the model has no {kind}")
    if given is None:
        return [kind] if count == 1 else [f"{kind}_{number}" for number in range(count)]
    names: list[Any] = [given] if isinstance(given, str) else list(given)
    if len(names) != count or not all(name and isinstance(name, str) for name in names):
        raise ValueError(f"{kind}_names needs {count} names, but got {given!r}")
    return names


def _labels(name: str, axes: Mapping[int, str] | Sequence[int], rank: int) -> dict[int, str]:
    if not all(isinstance(axis, int) and -rank <= axis < rank for axis in axes):
        raise ValueError(f"{name!r} has {rank} dimensions, so its dynamic axes cannot be {axes}")
    if isinstance(axes, Mapping):
        return {axis % rank: label for axis, label in axes.items()}
    return {axis % rank: f"{name}_{axis % rank}" if axis % rank else "batch" for axis in axes}


def _dynamic_axes(
    graph: Graph, inputs: list[str], outputs: list[str], wanted: DynamicAxes | None
) -> dict[Axis, str]:
    """The name of each axis of the inputs that may vary."""
    shapes = {name: node.shape for name, node in zip(inputs, graph.nodes, strict=False)}
    if wanted is None:
        batch = shapes[inputs[0]][:1]
        wanted = {name: [0] for name, shape in shapes.items() if shape and shape[:1] == batch}
    if unknown := wanted.keys() - {*inputs, *outputs}:
        raise ValueError(
            f"dynamic_axes has {sorted(unknown)}, but the names are {inputs + outputs}"
        )
    axes = {
        (place, axis): label
        for place, name in enumerate(inputs)
        for axis, label in _labels(name, wanted.get(name, ()), len(shapes[name])).items()
    }
    for place, axis in sorted(axes.keys() & graph.fixed.keys()):
        raise NotImplementedError(
            f"dimension {axis} of {inputs[place]!r} cannot be dynamic, since "
            f"{graph.fixed[place, axis]}; pass dynamic_axes without it ({{}} fixes all sizes)"
        )
    return axes


def _checked(result: Value, checks: list[tuple[Value, str]]) -> Value:
    """ONNX cannot assert. So a check that fails indexes out of range, in a node named for it."""
    if not checks:
        return result
    shape = result.then("Shape")
    for number, (holds, reason) in enumerate(checks):
        shape = shape + result.builder.op("Gather", [0], 1 - holds)
        result.builder.nodes[-2].name = f"check {number} of {result.name}: {reason}"
    return result.then("Reshape", shape, allowzero=1).shaped(result.shape)


def _output_info(
    name: str, result: Value, axes: Mapping[int, str] | Sequence[int]
) -> onnx.ValueInfoProto:
    labels = _labels(name, axes, len(result.shape))
    dims = [labels.get(axis) if dim is None else dim for axis, dim in enumerate(result.shape)]
    return Value(result.builder, name, result.dtype, dims).info()


def _needed(nodes: list[onnx.NodeProto], outputs: list[str]) -> tuple[list[Any], set[str]]:
    """The nodes that the outputs depend on, and the names of all values involved."""
    used, needed = set(outputs), []
    for node in reversed(nodes):
        if used.intersection(node.output):
            needed.append(node)
            used.update(node.input)
    return needed[::-1], used
