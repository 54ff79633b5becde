"""Resize, with all its conventions for where a new sample lies among the old ones."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from faltung import _ops
from faltung._core.tensor import Tensor
from faltung.nn import functional as F
from faltung.onnx._operators.table import Context, Ints, operator

# The old coordinates of the new positions `i`, from the scale and the old and new lengths.
_COORDINATES: dict[str, Callable[[Any, float, int, int], Any]] = {
    "asymmetric": lambda i, scale, old, new: i / scale,
    "align_corners": lambda i, scale, old, new: i * (old - 1) / max(new - 1, 1),
    "half_pixel": lambda i, scale, old, new: (i + 0.5) / scale - 0.5,
    "pytorch_half_pixel": lambda i, scale, old, new: ((i + 0.5) / scale - 0.5) * (new > 1),
    "half_pixel_symmetric": lambda i, scale, old, new: (i + (1 - new) / 2) / scale + (old - 1) / 2,
    "tf_half_pixel_for_nn": lambda i, scale, old, new: (i + 0.5) / scale,
}
_ROUNDINGS: dict[str, Callable[[Any], Any]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda place: np.ceil(place - 0.5),
    "round_prefer_ceil": lambda place: np.floor(place + 0.5),
}
# For each mode of `F.interpolate`, with and without aligned corners, the same in ONNX's terms:
# `mode`, `coordinate_transformation_mode` and `nearest_mode`.
INTERPOLATIONS = {
    ("nearest", False): ("nearest", "asymmetric", "floor"),
    ("nearest-exact", False): ("nearest", "half_pixel", "round_prefer_ceil"),
    **{
        (mode, aligned): (mode, "align_corners" if aligned else "half_pixel", "floor")
        for mode in ("linear", "cubic")
        for aligned in (False, True)
    },
}


@dataclass
class _Method:
    mode: str
    coordinates: str
    rounding: str
    cubic_a: float = -0.75
    exclude_outside: int = 0
    antialias: int = 0

    def interpolation(self, rank: int) -> dict[str, Any] | None:
        """The arguments with which `F.interpolate` does the same, faster and for any size."""
        rounding = self.rounding if self.mode == "nearest" else "floor"
        if self.exclude_outside or self.antialias or self.cubic_a != -0.75:
            return None
        for (mode, aligned), terms in INTERPOLATIONS.items():
            if terms == (self.mode, self.coordinates, rounding) and (mode, rank) != ("cubic", 1):
                if self.mode == "nearest":
                    return {"mode": mode}
                return {"mode": "bi" * (rank - 1) + mode, "align_corners": aligned}
        return None

    def along(self, x: Tensor, axis: int, new: int, scale: float) -> Tensor:
        old = int(x.shape[axis])
        places = _COORDINATES[self.coordinates](np.arange(new), scale, old, new)

        def picked(sources: Any) -> Tensor:
            indices = sources.clip(0, old - 1).astype(np.int64)
            return x.index_select(axis, _ops.tensor(indices, device=x.device))

        if self.mode == "nearest":
            # Rounded first, so that a tie stays one whatever the scale's last digit.
            return picked(_ROUNDINGS[self.rounding](places.astype(np.float32)))
        stretch = min(scale, 1) if self.antialias else 1
        reach = math.ceil((2 if self.mode == "cubic" else 1) / stretch)
        sources = np.floor(places) + np.arange(1 - reach, 1 + reach)[:, None]
        weights = self._kernel(abs(sources - places) * stretch)
        if self.exclude_outside:
            weights *= (sources >= 0) & (sources < old)
        weights = (weights / weights.sum(0)).reshape(-1, new, *[1] * (x.ndim - 1 - axis))
        terms = (picked(s) * x.new_tensor(w) for s, w in zip(sources, weights, strict=True))
        return sum(terms, next(terms))

    def _kernel(self, distance: Any) -> Any:
        if self.mode == "linear":
            return np.maximum(1 - distance, 0)
        near = ((self.cubic_a + 2) * distance - self.cubic_a - 3) * distance**2 + 1
        far = self.cubic_a * (distance - 1) * np.minimum(distance - 2, 0) ** 2
        return np.where(distance <= 1, near, far)


def _resize(
    x: Tensor, method: _Method, scales: dict[int, float], sizes: dict[int, int] | None = None
) -> Tensor:
    """Either table may lack an axis, or be empty. Both go by axis."""
    sizes = sizes or {}
    if method.mode != "nearest" and not x.is_floating_point():
        raise NotImplementedError(f"{method.mode} resizing of {x.dtype} is not supported")
    keeps_planes = all(
        scales.get(axis, 1) == 1 and sizes.get(axis, n) == n for axis, n in enumerate(x.shape[:2])
    )
    options = method.interpolation(x.ndim - 2) if x.ndim in (3, 4) and keeps_planes else None
    if options is not None and not (sizes and scales):
        spatial = range(2, x.ndim)
        if sizes:
            return F.interpolate(x, [sizes.get(axis, x.shape[axis]) for axis in spatial], **options)
        if all(scale.is_integer() for scale in scales.values()):
            return F.interpolate(x, None, [scales.get(axis, 1) for axis in spatial], **options)
    for axis in sorted(scales | sizes):
        old = x.shape[axis]
        if scales.get(axis, 1) != 1 or sizes.get(axis, old) != old:
            old = int(old)
            # In float32, as the scale is: 10 * 0.7 must give 7.
            new = int(sizes[axis] if sizes else np.float32(old) * np.float32(scales[axis]))
            x = method.along(x, axis, new, scales.get(axis, new / old))
    return x


@operator("Upsample", mode=["nearest", "linear"])
def upsample(x: Tensor, scales: Sequence[float], *, mode: str = "nearest") -> Tensor:
    # These opsets round up along the axes that shrink, and down along the others.
    shrinking = {axis: scale for axis, scale in enumerate(scales) if scale < 1}
    others = {axis: scale for axis, scale in enumerate(scales) if axis not in shrinking}
    if shrinking:
        x = _resize(x, _Method(mode, "asymmetric", "ceil"), shrinking)
    return _resize(x, _Method(mode, "asymmetric", "floor"), others)


@operator(
    "Resize",
    mode=["nearest", "linear", "cubic"],
    coordinate_transformation_mode=_COORDINATES,
    nearest_mode=_ROUNDINGS,
    keep_aspect_ratio_policy=["stretch", "not_larger", "not_smaller"],
)
def resize(
    x: Tensor,
    roi: Sequence[float] | None = None,
    scales: Sequence[float] | None = None,
    sizes: Ints | None = None,
    *,
    antialias: int = 0,
    axes: Ints | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,  # like `roi`, only for the mode that crops
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    context: Context,
) -> Tensor:
    if context.opset == 10:  # where the second input is the scales
        return upsample(x, roi or [], mode=mode)
    method = _Method(
        mode,
        coordinate_transformation_mode,
        nearest_mode,
        cubic_coeff_a,
        exclude_outside,
        antialias,
    )
    axes = [range(x.ndim)[axis] for axis in axes or range(x.ndim)]
    if not sizes:
        return _resize(x, method, dict(zip(axes, scales or [], strict=True)))
    wanted = dict(zip(axes, sizes, strict=True))
    if keep_aspect_ratio_policy == "stretch":
        return _resize(x, method, {}, wanted)
    pick = min if keep_aspect_ratio_policy == "not_larger" else max
    scale = pick(int(size) / int(x.shape[axis]) for axis, size in wanted.items())
    wanted = {axis: int(scale * int(x.shape[axis]) + 0.5) for axis in axes}
    return _resize(x, method, dict.fromkeys(axes, scale), wanted)
