"""An exported model in another opset."""

import numpy as np
import onnx
from onnx import helper, numpy_helper, version_converter

# Below this, ONNX's converter lacks common operators and changes what Softmax computes. Few changes
# from 11 up to here did more than add a type or an attribute, which the checker then finds.
_LAST_CONVERTED = 16
_FIRST = 11
# Until opset 13, their second input was this attribute.
_ATTRIBUTES = {"Squeeze": "axes", "Unsqueeze": "axes", "ReduceSum": "axes", "Split": "split"}


def in_opset(proto: onnx.ModelProto, opset: int) -> onnx.ModelProto:
    own, last = proto.opset_import[0].version, onnx.defs.onnx_opset_version()
    if opset == own:
        return proto
    refusal = f"onnx.export: opset_version={opset!r} is not supported"
    if opset not in range(_FIRST, last + 1):
        raise NotImplementedError(f"{refusal}; use {_FIRST} to {last}")
    try:
        proto = version_converter.convert_version(proto, max(opset, _LAST_CONVERTED))
        proto.opset_import[0].version = opset
        if opset < 13:
            _before_13(proto.graph)
        proto.ir_version = helper.find_min_ir_version_for(proto.opset_import)
        onnx.checker.check_model(proto, full_check=True)
    except MemoryError:
        raise
    except Exception as error:  # the converter and the checker have classes of their own
        cause = str(error).partition("\n")[0]
        raise NotImplementedError(f"{refusal} for this model; use {own} ({cause})") from None
    return proto


def _before_13(graph: onnx.GraphProto) -> None:
    constants = {n.output[0]: n.attribute[0].t for n in graph.node if n.op_type == "Constant"}
    ranks = {value.name: len(value.type.tensor_type.shape.dim) for value in graph.value_info}
    empty = numpy_helper.from_array(np.zeros(0, "f4"), "resize:empty")
    for node in graph.node:
        if node.op_type in _ATTRIBUTES and node.input[1:] and node.input[1] in constants:
            values = numpy_helper.to_array(constants[node.input.pop()]).tolist()
            node.attribute.append(helper.make_attribute(_ATTRIBUTES[node.op_type], values))
        elif node.op_type == "Resize":  # whose inputs could be empty, but not left out
            node.input[:] = [name or empty.name for name in node.input]
        elif node.op_type.endswith("Softmax"):
            last = ranks.get(node.output[0], 0) - 1
            if [axis.i for axis in node.attribute] not in ([-1], [last]):  # it spanned all the rest
                raise NotImplementedError("a softmax over an inner axis needs opset 13")
    if any(empty.name in node.input for node in graph.node):
        graph.initializer.append(empty)
