"""Joining samples into a batch."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from faltung import _ops
from faltung._core.tensor import Tensor


def default_collate(batch: Sequence[Any]) -> Any:
    """Stacks samples along a new first dimension, field by field through tuples, lists and dicts.

    Tensors, NumPy arrays and numbers become tensors (Python floats as float64). Text stays text.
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
        return _ops.as_tensor(np.array(batch))
    if isinstance(first, Mapping):
        return {key: default_collate([sample[key] for sample in batch]) for key in first}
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
        return {key: default_convert(value) for key, value in sample.items()}
    if isinstance(sample, list | tuple):
        return _like(sample, [default_convert(value) for value in sample])
    return sample


def _like(sample: Any, fields: list[Any]) -> Any:
    """A named tuple keeps its class, and other sequences become lists."""
    return sample._make(fields) if hasattr(sample, "_fields") else fields
