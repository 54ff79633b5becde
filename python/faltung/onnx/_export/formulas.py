"""The arithmetic of sizes in ONNX's operators, with Python's integers and floats."""

import operator
from collections.abc import Callable
from typing import Any

from faltung.onnx._export.builder import Value


def _rounded(x: Value, up: bool) -> Any:
    """By a cast, since not all runtimes have Floor and Ceil for float64."""
    whole = x.to("int64")
    beyond = (whole.to(x.dtype) < x if up else whole.to(x.dtype) > x).to("int64")
    return whole + beyond if up else whole - beyond


_STEPS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.floordiv,
    "mod": operator.mod,
    "true_div": operator.truediv,
    "pow": lambda a, b: a.then("Pow", b),
    "min": lambda a, b: a.then("Min", b),
    "max": lambda a, b: a.then("Max", b),
    "eq": lambda a, b: a.then("Equal", b).to("int64"),
    "lt": lambda a, b: (a < b).to("int64"),
    "floor": lambda a: _rounded(a, up=False),
    "ceil": lambda a: _rounded(a, up=True),
    "round": lambda a: (a.then("Round") if a.is_float else a).to("int64"),
    "trunc": lambda a: a.to("int64"),
    "single": lambda a: a.to("float32").to("float64"),
}


def computed(name: str, operands: list[Any]) -> Any:
    """One step of a formula, of which some operand is a value of the graph."""
    values = [operand for operand in operands if isinstance(operand, Value)]
    if name == "eq" and len(values) == 2 and values[0].axis_name == values[1].axis_name is not None:
        return 1
    floats = (x.is_float if isinstance(x, Value) else isinstance(x, float) for x in operands)
    dtype = "float64" if name == "true_div" or any(floats) else "int64"
    literal = values[0].builder.literal
    return _STEPS[name](
        *(x.to(dtype) if isinstance(x, Value) else literal(x, dtype) for x in operands)
    )
