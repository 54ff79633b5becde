"""Drops repeated arithmetic on sizes, which exporters write anew for every layer."""

import pickle
from collections.abc import Container, Hashable, Mapping, Sequence
from typing import Any

from faltung.onnx._nodes import ImportedNode
from faltung.onnx._size_operators import LONGEST, is_size_operator


def without_repeats(
    nodes: Sequence[ImportedNode], constants: Mapping[str, Any], kept: Container[str]
) -> list[ImportedNode]:
    """The nodes that remain, which read the first of equal sizes. `kept` names stay defined."""
    first: dict[Hashable, str] = {}
    # For each value that follows from shapes and short constants alone, the first that equals it.
    sizes = {"": ""}
    for name, value in constants.items():
        if value.size <= LONGEST:
            sizes[name] = first.setdefault(pickle.dumps(value), name)
    remaining = []
    for given in nodes:
        node, op, name = given.copy(), given["op"], given["outputs"][0]
        node["inputs"] = inputs = [sizes.get(source, source) for source in given["inputs"]]
        if op == "Shape" or (is_size_operator(op) and all(source in sizes for source in inputs)):
            work = op, *inputs, pickle.dumps(node["attributes"])
            sizes[name] = first.setdefault(work, name)
            if sizes[name] != name and name not in kept:
                continue
        remaining.append(node)
    return remaining
