"""If and Loop. Their graphs come as functions."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from faltung import _ops
from faltung._core.sizes import pin
from faltung._core.tensor import Tensor
from faltung.onnx._operators.table import Context, Passed, operator
from faltung.onnx._values import as_tensor

_Body: TypeAlias = Callable[..., list[Any]]

_REFUSAL = (
    "an If on the values of an input is recorded as both branches and a choice between their "
    "results, but {}; give the input that decides as a Python number, or run the model unfrozen"
)


def _scalar(value: Any, what: str) -> Any:
    if math.prod(value.shape) != 1:
        raise ValueError(f"{what} must have one element, but has shape {tuple(value.shape)}")
    return value.reshape(())


def _is_true(condition: Any) -> bool:
    return bool(_scalar(condition, "a condition").item())


@operator("If")
def conditional(
    condition: Passed, *, then_branch: _Body, else_branch: _Body, context: Context
) -> Any:
    if not context.is_recording_values:
        return tuple(then_branch() if _is_true(condition) else else_branch())
    condition = as_tensor(_scalar(condition, "a condition"), context.device)
    try:
        pairs = list(zip(then_branch(), else_branch(), strict=True))
    except (ValueError, IndexError) as error:
        raise NotImplementedError(_REFUSAL.format(f"one of them fails ({error})")) from error
    return tuple(_either(condition, *(as_tensor(x, context.device) for x in p)) for p in pairs)


def _either(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    # Comparing the sizes leaves guards, without which `where` could broadcast at other sizes.
    if a.dtype != b.dtype or a.ndim != b.ndim or a.shape != b.shape:
        kinds = (f"{x.dtype} of shape {tuple(x.shape)}" for x in (a, b))
        raise NotImplementedError(_REFUSAL.format(f"they give {' and '.join(kinds)}"))
    return _ops.where(condition, a, b)


@operator("Loop")
def loop(
    trips: Passed,
    condition: Passed,
    *carried: Passed,
    body: _Body,
    empty_scans: Sequence[Any],
    context: Context,
) -> Any:
    """As in runtimes, the body's condition ends the loop even if the node was given none."""
    condition = np.array(True) if condition is None else condition
    limit = math.inf if trips is None else _scalar(trips, "a trip count").item()
    limit, count, rows = pin(limit, "repeats as often as a size says"), len(carried), []
    for trip in itertools.count():
        if trip >= limit or not _is_true(condition):
            break
        condition, *results = body(np.array(trip, np.int64), condition, *carried)
        carried = tuple(results[:count])
        rows.append([as_tensor(x, context.device) for x in results[count:]])
    if rows:
        return *carried, *map(_ops.stack, zip(*rows, strict=True))
    for name, empty in zip(context.outputs[count:], empty_scans, strict=True):
        if name and empty is None:
            raise NotImplementedError(
                f"the loop makes no trip, and its body does not declare the type of {name!r}"
            )
    return *carried, *empty_scans
