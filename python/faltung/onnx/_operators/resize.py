"""Resize, with all its conventions for where a new sample lies among the old ones."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from faltung import _native, _ops
from faltung._core.sizes import as_float32, truncated
from faltung._core.tensor import Tensor
from faltung.nn import functional as F
from faltung.nn.functional._filters import cubic, triangle
from faltung.onnx._operators.table import Context, Ints, operator

# The old coordinates of the new positions `i`, from the scale and the old and new lengths.
_COORDINATES: dict[str, Callable[[Tensor, Any, Tensor, Tensor], Tensor]] = {
    "asymmetric": lambda i, scale, old, new: i / scale,
    "align_corners": lambda i, scale, old, new: i * (old - 1) / (new - 1).clamp(min=1),
    "half_pixel": lambda i, scale, old, new: (i + 0.5) / scale - 0.5,
    "pytorch_half_pixel": lambda i, scale, old, new: ((i + 0.5) / scale - 0.5) * (new > 1),
    "half_pixel_symmetric": lambda i, scale, old, new: (i + (1 - new) / 2) / scale + (old - 1) / 2,
    "tf_half_pixel_for_nn": lambda i, scale, old, new: (i + 0.5) / scale,
}
_ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "floor": _ops.floor,
    "ceil": _ops.ceil,
    "round_prefer_floor": lambda place: (place - 0.5).ceil(),
    "round_prefer_ceil": lambda place: (place + 0.5).floor(),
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
            if terms == (self.mode, self.coordinates, rounding) and (mode != "cubic" or rank == 2):
                if self.mode == "nearest":
                    return {"mode": mode}
                return {"mode": ("", "bi", "tri")[rank - 1] + mode, "align_corners": aligned}
        return None

    def along(self, x: Tensor, axis: int, new: int, scale: float | None) -> Tensor:
        """Without a scale, the lengths give it. As tensors they stay known to a recording."""
        old = x.shape[axis]
        lengths = [_ops.full((), n, dtype=_native.float64, device=x.device) for n in (old, new)]
        positions = _ops.arange(new, dtype=_native.float64, device=x.device)
        ratio = scale or lengths[1] / lengths[0]
        places = _COORDINATES[self.coordinates](positions, ratio, *lengths)

        def picked(sources: Tensor) -> Tensor:
            return x.index_select(axis, sources.clamp(min=0).minimum(lengths[0] - 1).long())

        if self.mode == "nearest":
            # A scale of the file has the digits of a float32, and a tie must survive its last one.
            return picked(_ROUNDINGS[self.rounding](places.float() if scale else _snapped(places)))
        stretch = min(scale or new / old, 1) if self.antialias else 1
        reach = math.ceil((2 if self.mode == "cubic" else 1) / stretch)
        steps = _ops.arange(1 - reach, 1 + reach, device=x.device)
        sources = places.floor() + steps.unsqueeze(1)
        weights = self._kernel((sources - places).abs() * stretch)
        if self.exclude_outside:
            weights = weights * ((sources >= 0) & (sources < lengths[0]))
        weights = (weights / weights.sum(0)).to(x.dtype)
        shape = [-1, *[1] * (x.ndim - 1 - axis)]
        terms = (picked(sources[k]) * weights[k].reshape(shape) for k in range(2 * reach))
        return sum(terms, next(terms))

    def _kernel(self, distance: Tensor) -> Tensor:
        return triangle(distance) if self.mode == "linear" else cubic(distance, self.cubic_a)


def _snapped(values: Tensor) -> Tensor:
    """Without the rounding error of float64, which can leave a whole number just below itself."""
    return (values * 2**26).round() / 2**26


def _scaled(length: int, scale: float) -> int:
    numerator, denominator = scale.as_integer_ratio()
    if denominator <= 256:
        return length * numerator // denominator
    # In float32, as the scale is: 10 * 0.7 must give 7.
    scaled: int = truncated(as_float32(as_float32(length) * as_float32(scale)))
    return scaled


def _resize(
    x: Tensor, method: _Method, scales: dict[int, float], sizes: dict[int, int] | None = None
) -> Tensor:
    """Either table may lack an axis, or be empty. Both go by axis."""
    sizes = sizes or {}
    if method.mode != "nearest" and not x.is_floating_point():
        y = _snapped(_resize(x.double(), method, scales, sizes))
        y = y.round() if method.antialias else y.trunc()  # as ONNX Runtime does
        return (y.clamp(0, 255) if x.dtype == _native.uint8 else y).to(x.dtype)
    kept = [
        axis
        for axis, n in enumerate(x.shape[:2])
        if scales.get(axis, 1) == 1 and sizes.get(axis, n) == n
    ]
    options = method.interpolation(x.ndim - 2) if x.ndim in (3, 4, 5) and kept == [0, 1] else None
    if options is not None and not (sizes and scales):
        spatial = range(2, x.ndim)
        # From sizes, PyTorch's nearest sample is now and then the one before ONNX's.
        if sizes and method.mode != "nearest":
            return F.interpolate(x, [sizes.get(axis, x.shape[axis]) for axis in spatial], **options)
        if not sizes and all(scale.is_integer() for scale in scales.values()):
            return F.interpolate(x, None, [scales.get(axis, 1) for axis in spatial], **options)
    for axis in sorted((scales | sizes).keys() - kept, reverse=True):
        if sizes or scales[axis] != 1:
            new = sizes[axis] if sizes else _scaled(x.shape[axis], scales[axis])
            x = method.along(x, axis, new, scales.get(axis))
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
    scale = pick(size / x.shape[axis] for axis, size in wanted.items())
    wanted = {axis: int(scale * x.shape[axis] + 0.5) for axis in axes}
    return _resize(x, method, dict.fromkeys(axes, scale), wanted)
