"""From a recorded forward pass to an ONNX model."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import onnx
from onnx import helper, numpy_helper

from faltung import _native
from faltung._capture.graph import Axis, RecordedGraph
from faltung._capture.record import Model, all_axes, example_inputs, record
from faltung._core.tensor import Tensor
from faltung.onnx._export import arithmetic, movement, recurrent, windows  # noqa: F401 (RULES)
from faltung.onnx._export.builder import OPSET, Builder, Dim, Value
from faltung.onnx._export.call import RULES, Call, RecordedNode, Translation

DynamicAxes: TypeAlias = Mapping[str, Mapping[int, str] | Sequence[int]]

# The limit of protobuf, less some room for the nodes.
_MAX_BYTES = 2**31 - 2**24


def export_model(
    model: Model,
    example: Any,
    input_names: Sequence[str] | None,
    output_names: Sequence[str] | None,
    dynamic_axes: DynamicAxes | None,
) -> onnx.ModelProto:
    tensors = example_inputs(model, example, "onnx.export")
    with _named_errors():
        inputs = _names("input", input_names, len(tensors))
        axes = _dynamic_axes(dict(zip(inputs, tensors, strict=True)), dynamic_axes)
    fixed = [axis for axis in all_axes(tensors) if axis not in axes]
    graph = record(model, tensors, "onnx.export", fixed, list(RULES))
    with _named_errors():
        outputs = _names("output", output_names, len(graph.form["outputs"]))
        if unknown := (dynamic_axes or {}).keys() - {*inputs, *outputs}:
            raise ValueError(
                f"dynamic_axes has {sorted(unknown)}, but the names are {inputs + outputs}"
            )
        _require_open(graph, inputs, axes)
        return _translate(graph, inputs, outputs, axes, dynamic_axes or {})


@contextmanager
def _named_errors() -> Iterator[None]:
    try:
        yield
    except (NotImplementedError, ValueError) as error:
        error.args = (f"onnx.export: {error}",)
        raise


def _translate(
    graph: RecordedGraph,
    inputs: list[str],
    outputs: list[str],
    axes: dict[Axis, str],
    labels: DynamicAxes,
) -> onnx.ModelProto:
    recorded = list(map(RecordedNode.from_json, graph.form["nodes"]))
    if len({*inputs, *outputs}) != len(inputs) + len(outputs):
        raise ValueError(f"the names {inputs} and {outputs} must all differ")
    if sum(tensor.nbytes for tensor in graph.constants.values()) > _MAX_BYTES:
        raise NotImplementedError("weights of more than 2 GB are not supported")
    dtypes = {node.dtype for node in recorded}
    for half in dtypes & {"bfloat16", "float16"}:
        raise NotImplementedError(
            f"{half} is not supported; export model.float(), outside autocast"
        )
    for narrow in dtypes & {"int8", "int16"}:  # for which runtimes have few kernels
        raise NotImplementedError(f"{narrow} is not supported; use int32 or int64")
    builder = Builder([*inputs, *outputs, *graph.constants])
    translation = Translation(recorded, builder, all(axis == 0 for _, axis in axes))
    values, weights = translation.values, []

    for index, node in enumerate(recorded):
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

    for guard in graph.form["guards"]:
        translation.require(guard["holds"], guard["reason"])
    results = [_checked(values[index], translation.checks) for index in graph.form["outputs"]]
    for name, result in zip(outputs, results, strict=True):
        builder.nodes.append(helper.make_node("Identity", [result.name], [name], name))
    infos = [
        _output_info(name, result, labels.get(name, {}))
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


def _dynamic_axes(inputs: dict[str, Tensor], wanted: DynamicAxes | None) -> dict[Axis, str]:
    """The name of each axis of the inputs that may vary."""
    if wanted is None:
        batch = next(iter(inputs.values())).shape[:1]
        wanted = {name: [0] for name, x in inputs.items() if x.ndim and x.shape[:1] == batch}
    return {
        (place, axis): label
        for place, (name, tensor) in enumerate(inputs.items())
        for axis, label in _labels(name, wanted.get(name, ()), tensor.ndim).items()
    }


def _require_open(graph: RecordedGraph, inputs: list[str], axes: dict[Axis, str]) -> None:
    """An axis may have to change together with others of its size, as a square's sides do."""
    frozen = graph.compiled(None)
    sizes = {(place, axis): graph.form["nodes"][place]["shape"][axis] for place, axis in axes}
    for (place, axis), size in sizes.items():
        alike = [other for other in sizes if sizes[other] == size]
        named = [other for other in alike if axes[other] == axes[place, axis]]
        groups = named, [other for other in alike if other[1] == axis], alike
        if all(map(frozen.obstacle, groups)):
            raise NotImplementedError(
                f"dimension {axis} of {inputs[place]!r} cannot be dynamic, since "
                f"{frozen.obstacle(named)}; pass dynamic_axes without it ({{}} fixes all sizes)"
            )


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
