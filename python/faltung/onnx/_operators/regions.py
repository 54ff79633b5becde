"""Sampling images at positions and in boxes, and choosing among boxes."""

import functools
import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from faltung import _native, _ops
from faltung._core.tensor import Tensor
from faltung.nn import functional as F
from faltung.onnx._operators.table import Context, Fixed, operator, single

# Opset 20 renamed them.
_SAMPLINGS = {
    "nearest": "nearest",
    **{name: f"bi{mode}" for mode in ("linear", "cubic") for name in (mode, f"bi{mode}")},
}


@operator("GridSample", mode=_SAMPLINGS, padding_mode=["zeros", "border", "reflection"])
def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Tensor:
    if not x.is_floating_point():
        raise NotImplementedError(f"only floats can be sampled, but the input is {x.dtype}")
    wide, how = _native.result_type(x, grid), (_SAMPLINGS[mode], padding_mode, bool(align_corners))
    return F.grid_sample(x.to(wide), grid.to(wide), *how).to(x.dtype)


def _neighbours(
    start: Tensor, cell: Tensor, cells: int, samples: int, size: int
) -> list[tuple[Tensor, Tensor]]:
    """Along one axis, both pixels of each sample and their weights, as (boxes, cells, samples)."""
    start, cell = start.reshape(-1, 1, 1), cell.reshape(-1, 1, 1)
    outer, inner = (_ops.arange(n, dtype=cell.dtype, device=cell.device) for n in (cells, samples))
    places = start + outer.unsqueeze(1) * cell + (inner + 0.5) * cell / samples
    is_near = (places >= -1) & (places <= size)
    places = _ops.where(is_near, places, 0.0).clamp(0, size - 1)
    before, rest = places.floor().long(), places - places.floor()
    return [(before, (1 - rest) * is_near), ((before + 1).clamp(max=size - 1), rest * is_near)]


def _pooled(x: Tensor, images: Tensor, rows: Any, columns: Any, mode: str) -> Tensor:
    """`rows` and `columns` are from `_neighbours`."""
    pixels, (height, width) = x.permute(0, 2, 3, 1).flatten(0, 2), x.shape[2:]

    def term(row: Tensor, row_weight: Tensor, column: Tensor, column_weight: Tensor) -> Tensor:
        places = (images.reshape(-1, 1, 1) * height + row)[..., None, None] * width
        places = places + column[:, None, None]
        weights = row_weight[..., None, None] * column_weight[:, None, None]
        values = pixels.index_select(0, places.flatten()).reshape(*places.shape, x.shape[1])
        return values * weights.unsqueeze(-1)

    terms = (term(*row, *column) for row, column in itertools.product(rows, columns))
    if mode == "max":  # ONNX takes the largest of a sample's four terms, and not their sum.
        return functools.reduce(_ops.maximum, terms).amax((2, 4)).permute(0, 3, 1, 2)
    return functools.reduce(_ops.add, terms).mean((2, 4)).permute(0, 3, 1, 2)


@operator(
    "RoiAlign",
    mode=["avg", "max"],
    coordinate_transformation_mode=["half_pixel", "output_half_pixel"],
)
def roi_align(
    x: Tensor,
    boxes: Fixed,
    images: Tensor,
    *,
    coordinate_transformation_mode: str | None = None,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    context: Context,
) -> Tensor:
    if x.ndim != 4 or images.ndim != 1 or boxes.shape != (images.shape[0], 4):
        raise ValueError(
            "needs images (N, C, H, W), boxes (K, 4) and K indices of images, "
            f"but got {x._shape}, {boxes._shape} and {images._shape}"
        )
    default = "half_pixel" if context.opset >= 16 else "output_half_pixel"
    is_shifted = (coordinate_transformation_mode or default) == "half_pixel"
    corners = boxes.detach() * spatial_scale - 0.5 * is_shifted
    starts, extents = corners[:, :2], corners[:, 2:] - corners[:, :2]
    counts = output_width, output_height
    cells = (extents if is_shifted else extents.clamp(min=1)) / boxes.new_tensor(counts)

    def pooled(images: Tensor, starts: Tensor, cells: Tensor, samples: Any) -> Tensor:
        columns, rows = (
            _neighbours(starts[:, a], cells[:, a], counts[a], samples[a], x.shape[3 - a])
            for a in (0, 1)
        )
        return _pooled(x, images, rows, columns, mode)

    if sampling_ratio > 0:
        return pooled(images, starts, cells, [sampling_ratio] * 2)
    # A box gets about a sample for each pixel. Those with equally many are pooled together.
    needs = cells.ceil().numpy(force=True)
    if not np.isfinite(needs).all():
        raise ValueError("the corners of boxes must be finite")
    y = x.new_zeros(len(needs), x.shape[1], output_height, output_width)
    for samples in np.unique(needs[(needs > 0).all(1)], axis=0):
        group = _ops.tensor(np.flatnonzero((needs == samples).all(1)), device=x.device)
        y[group] = pooled(images[group], starts[group], cells[group], list(map(int, samples)))
    return y


def _survivors(
    low: NDArray[Any], high: NDArray[Any], candidates: NDArray[Any], most: int, threshold: float
) -> list[int]:
    """Boxes go from the corner `low` to `high`, and `candidates` names them, the best first."""
    areas, kept = (high - low).prod(1), list[int]()
    while len(candidates) and len(kept) < most:
        best, others = candidates[0], candidates[1:]
        sides = np.minimum(high[best], high[others]) - np.maximum(low[best], low[others])
        shared = sides.clip(0).prod(1)
        candidates = others[~(shared / (areas[best] + areas[others] - shared) > threshold)]
        kept.append(best)
    return kept


@operator("NonMaxSuppression", center_point_box=[0, 1])
def non_max_suppression(
    boxes: Fixed,
    scores: Fixed,
    most: int | None = None,
    overlap: float | None = None,
    least_score: float | None = None,
    *,
    center_point_box: int = 0,
) -> Tensor:
    if scores.ndim != 3 or boxes.shape != (scores.shape[0], scores.shape[2], 4):
        raise ValueError(
            "needs boxes (N, K, 4) and scores (N, classes, K), "
            f"but got {boxes._shape} and {scores._shape}"
        )
    most, overlap, least_score = single(most) or 0, single(overlap) or 0.0, single(least_score)
    if not 0 <= overlap <= 1:
        raise ValueError(f"the threshold of overlap must be from 0 to 1, but is {overlap}")
    a, b = np.split(boxes.numpy(force=True), 2, -1)
    chosen, values = [], scores.numpy(force=True)
    with np.errstate(all="ignore"):  # Boxes without an area overlap by NaN, which suppresses none.
        ends = (a - b / 2, a + b / 2) if center_point_box else (np.minimum(a, b), np.maximum(a, b))
        for image, kind in np.ndindex(values.shape[:2]):
            row = values[image, kind]
            passing = (
                np.arange(len(row)) if least_score is None else (row > least_score).nonzero()[0]
            )
            ranked = passing[np.argsort(-row[passing], kind="stable")]
            kept = _survivors(ends[0][image], ends[1][image], ranked, most, overlap)
            chosen += [(image, kind, box) for box in kept]
    return _ops.tensor(np.array(chosen, np.int64).reshape(-1, 3), device=boxes.device)
