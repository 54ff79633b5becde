"""Quantised operators, computed in floats.

Sums of integer products are taken in float64, where they are exact.
"""

from typing import Any

from faltung import _native, _ops
from faltung._core.tensor import Tensor
from faltung.onnx._operators.table import Fixed, Ints, OptionalFixed, operator
from faltung.onnx._operators.windows import AUTO_PADS, conv

# ONNX's numbers for element types. 0 leaves the choice to the inputs.
_FLOAT, _UINT8, _FLOAT16, _BFLOAT16 = 1, 2, 10, 16
_RANGES = {_UINT8: (0, 255), 3: (-128, 127), 4: (0, 65535), 5: (-32768, 32767)}


def _facing(x: Tensor, setting: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """A scale or a zero point for all of `x`, for each slice or for each block, to broadcast."""
    if block_size:
        blocks = _ops.arange(x.shape[axis], device=x.device) // block_size
        if setting.ndim != x.ndim or setting.shape[axis] != -(-x.shape[axis] // block_size):
            raise ValueError(
                f"the scales have shape {setting._shape}, but an input of shape {x._shape} needs "
                f"one for each block of {block_size} along axis {axis}"
            )
        return setting.index_select(axis, blocks)
    if setting.numel() == 1:
        return setting.reshape(())
    if setting.shape != (x.shape[axis],):
        raise ValueError(
            f"the scales have shape {setting._shape}, but an input of shape {x._shape} needs one "
            f"in all, or one for each slice along axis {axis}"
        )
    return setting.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))


def _levels(steps: Tensor, zero: Tensor | None, kind: int, keeps_floats: bool = False) -> Tensor:
    """Rounded, shifted by the zero point and held within the range of the element type `kind`."""
    if not kind and (zero is None or zero.dtype == _native.uint8):
        kind = _UINT8
    if kind not in _RANGES:
        raise NotImplementedError("the file must declare a zero point as an 8- or 16-bit integer")
    low, high = _RANGES[kind]
    shift = steps.new_zeros(()) if zero is None else zero.to(steps.dtype)
    steps = steps.clamp(low - shift, high - shift)
    if not keeps_floats:
        return (steps.detach().round() + shift).to(
            _native.uint8 if kind == _UINT8 else _native.int64
        )
    if not steps.requires_grad:
        return steps.round() + shift
    # The gradient passes the rounding unchanged, so that the layers before it train.
    return steps + (steps.round() - steps).detach() + shift


# `saturate` concerns only 8-bit floats. `keeps_floats` is set if the result is only dequantised.
@operator("QuantizeLinear", output_dtype=[0, *_RANGES], precision=[0, _FLOAT])
def quantize(
    x: Tensor,
    scale: Fixed,
    zero: OptionalFixed = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
    keeps_floats: bool = False,
) -> Tensor:
    zero = None if zero is None else _facing(x, zero, axis, block_size)
    return _levels(x / _facing(x, scale, axis, block_size), zero, output_dtype, keeps_floats)


@operator("DequantizeLinear", output_dtype=[0, _FLOAT, _FLOAT16, _BFLOAT16])
def dequantize(
    x: Tensor,
    scale: Fixed,
    zero: OptionalFixed = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    x = x.to(scale.dtype)
    x = x if zero is None else x - _facing(x, zero, axis, block_size)
    return x * _facing(x, scale, axis, block_size)


@operator("DynamicQuantizeLinear")
def quantize_dynamically(x: Tensor) -> Any:
    x = x.detach()
    low, high = x.min().clamp(max=0), x.max().clamp(min=0)
    scale = _ops.where(high == low, 1.0, (high - low) / 255)
    zero = _levels(-low / scale, None, _UINT8)
    return _levels(x / scale, zero, _UINT8), scale, zero


def _centred(x: Tensor, zero: Tensor | None) -> Tensor:
    return x.double() if zero is None else x.double() - zero.double()


def _for_rows(setting: Tensor) -> Tensor:
    """A vector has an entry for each row of the left matrix."""
    return setting.unsqueeze(1) if setting.ndim == 1 and setting.numel() > 1 else setting


@operator("MatMulInteger")
def integer_matmul(
    a: Tensor, b: Tensor, a_zero: OptionalFixed = None, b_zero: OptionalFixed = None
) -> Tensor:
    return (_centred(a, None if a_zero is None else _for_rows(a_zero)) @ _centred(b, b_zero)).long()


@operator("QLinearMatMul")
def quantised_matmul(
    a: Tensor,
    a_scale: Fixed,
    a_zero: Fixed,
    b: Tensor,
    b_scale: Fixed,
    b_zero: Fixed,
    y_scale: Fixed,
    y_zero: Fixed,
    *,
    output_dtype: int = 0,
) -> Tensor:
    sums, factor = integer_matmul(a, b, a_zero, b_zero), _for_rows(a_scale) * b_scale / y_scale
    return _levels(sums.to(factor.dtype) * factor, y_zero, output_dtype)


@operator("ConvInteger", auto_pad=AUTO_PADS)
def integer_conv(
    x: Tensor,
    weight: Tensor,
    x_zero: OptionalFixed = None,
    weight_zero: OptionalFixed = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Tensor:
    x = _centred(x, None if x_zero is None else _facing(x, x_zero, 1))
    weight = _centred(weight, None if weight_zero is None else _facing(weight, weight_zero, 0))
    sums = conv(
        x, weight, auto_pad=auto_pad, dilations=dilations, group=group, pads=pads, strides=strides
    )
    return sums.round().long()  # Winograd's fractions can leave a sum just below itself.


@operator("QLinearConv", auto_pad=AUTO_PADS)
def quantised_conv(
    x: Tensor,
    x_scale: Fixed,
    x_zero: Fixed,
    weight: Tensor,
    weight_scale: Fixed,
    weight_zero: Fixed,
    y_scale: Fixed,
    y_zero: Fixed,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
    output_dtype: int = 0,
) -> Tensor:
    window: dict[str, Any] = {"dilations": dilations, "pads": pads, "strides": strides}
    sums = integer_conv(x, weight, x_zero, weight_zero, auto_pad=auto_pad, group=group, **window)
    sums = sums if bias is None else sums + _facing(sums, bias, 1)
    factor = _facing(sums, x_scale * weight_scale / y_scale, 1)
    return _levels(sums.to(factor.dtype) * factor, y_zero, output_dtype)
