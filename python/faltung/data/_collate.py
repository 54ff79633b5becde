"""Joining samples into a batch."""

import copy
from collections.abc import Mapping, MutableMapping, MutableSequence, Sequence
from typing import Any

import numpy as np

from faltung import _native, _ops
from faltung._core.tensor import Tensor


def default_collate(batch: Sequence[Any]) -> Any:
    """Stacks samples along a new first dimension, field by field through tuples, lists and dicts.

    Tensors, NumPy arrays and numbers become tensors (Python floats as float64). Text stays text.
    Containers keep their class, but a plain tuple becomes a list.
    """
    if len(batch) == 0:
        raise ValueError("default_collate: the batch is empty")
    first = batch[0]
    if isinstance(first, str | bytes):
        return batch
    if isinstance(first, Tensor | np.ndarray):
        for sample in batch:
            if np.shape(sample) != np.shape(first):
                raise ValueError(
                    f"default_collate: samples have shapes {tuple(first.shape)} and "
                    f"{tuple(np.shape(sample))}; resize them, or pass a collate_fn that pads"
                )
    if isinstance(first, Tensor):
        return _ops.stack(list(batch))
    if isinstance(first, np.ndarray | np.generic | int | float):
        return _ops.as_tensor(list(batch), _native.float64 if isinstance(first, float) else None)
    if isinstance(first, Mapping):
        return _like(first, {key: default_collate([s[key] for s in batch]) for key in first})
    if isinstance(first, Sequence):
        if any(len(sample) != len(first) for sample in batch):
            raise ValueError("default_collate: the samples differ in their number of fields")
        return _like(first, [default_collate(field) for field in zip(*batch, strict=True)])
    raise TypeError(
        f"default_collate: cannot batch a {type(first).__name__}; "
        "return tensors, arrays, numbers or text, or pass a collate_fn"
    )


def default_convert(sample: Any) -> Any:
    """Turns the NumPy values in one sample into tensors."""
    if isinstance(sample, np.ndarray | np.generic) and sample.dtype.kind in "biuf":
        return _ops.as_tensor(sample)
    if isinstance(sample, Mapping):
        return _like(sample, {key: default_convert(value) for key, value in sample.items()})
    if isinstance(sample, Sequence) and not isinstance(sample, str | bytes | bytearray):
        return _like(sample, [default_convert(value) for value in sample])
    return sample


def _like(sample: Any, fields: dict[Any, Any] | list[Any]) -> Any:
    """`fields` in a container of the sample's class, if that class can hold them."""
    if isinstance(sample, tuple):
        return getattr(sample, "_make", list)(fields)
    mutable = MutableMapping, MutableSequence
    try:
        if not isinstance(sample, dict | list) and not (
            isinstance(sample, mutable) and hasattr(sample, "__dict__")
        ):
            return type(sample)(fields)
        clone: Any = copy.copy(sample)
        # A wrapper would otherwise write the batch into the data set's own sample.
        state = getattr(clone, "__dict__", {})
        state |= {name: copy.copy(v) for name, v in state.items() if isinstance(v, mutable)}
        for key, value in fields.items() if isinstance(fields, dict) else enumerate(fields):
            clone[key] = value
        return clone
    except (TypeError, KeyError):  # the latter from a `__getattr__` that looks up keys
        return fields
