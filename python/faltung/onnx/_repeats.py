"""Drops repeated arithmetic on sizes, which exporters write anew for every layer."""

import pickle
from collections.abc import Container, Hashable, Mapping, Sequence
from typing import Any

from faltung.onnx._nodes import ImportedNode
from faltung.onnx._size_operators import LONGEST, keeps_sizes


def without_repeats(
    nodes: Sequence[ImportedNode], constants: Mapping[str, Any], kept: Container[str]
) -> list[ImportedNode]:
    """The nodes that remain, which read the first of equal sizes. `kept` names stay defined.

    Tensors are not merged, since they would live longer, and two outputs could share one.
    """
    first: dict[Hashable, str] = {}
    # For all that follows from shapes and short integers alone. No node has "" as its only output.
    first_equal = {"": ""}
    for name, value in constants.items():
        if value.dtype.kind == "i" and value.size <= LONGEST:
            first_equal[name] = first.setdefault(pickle.dumps(value), name)
    remaining = []
    for given in nodes:
        node, op, name = given.copy(), given["op"], given["outputs"][0]
        node["inputs"] = inputs = [first_equal.get(source, source) for source in given["inputs"]]
        takes_sizes = all(source in first_equal for source in inputs)
        if op == "Shape" or (takes_sizes and keeps_sizes(op, node["attributes"])):
            work = op, *inputs, pickle.dumps(node["attributes"])
            first_equal[name] = first.setdefault(work, name)
            if first_equal[name] != name and name not in kept:
                continue
        remaining.append(node)
    return remaining
