//! Checks that many ops share.

use std::borrow::Cow;

use crate::base::{DType, Device, Dims, Result, Scalar, Spec, Tuple, ensure, resolve_axis};
use crate::storage::Array;

pub fn float(op: &str, input: &Spec) -> Result<()> {
    let dtype = input.dtype;
    ensure!(
        dtype.is_float(),
        Type,
        "{op}: expected floating-point input, but got {dtype}; use float()"
    );
    Ok(())
}

/// For the ops that have a kernel only on the CPU, and are composed of simpler ones otherwise.
pub fn suits_cpu_kernel(x: &&Spec) -> bool {
    x.device == Device::Cpu && !x.dtype.is_half() && !x.is_empty()
}

/// Layers do not promote: a weight of another dtype or device is nearly always a mistake.
pub fn same_dtype(op: &str, input: &Spec, name: &str, other: &Spec) -> Result<()> {
    ensure!(
        input.dtype == other.dtype,
        Type,
        "{op}: the input is {} but the {name} is {}; convert one of them with to()",
        input.dtype,
        other.dtype
    );
    same_device(op, input, name, other)
}

/// For the values that an op only needs widened: beside bfloat16 they may also be float32.
pub fn same_or_widened(op: &str, input: &Spec, name: &str, other: &Spec) -> Result<()> {
    let is_widened = other.dtype == input.dtype.widened();
    if is_widened {
        same_device(op, input, name, other)
    } else {
        same_dtype(op, input, name, other)
    }
}

pub fn same_device(op: &str, input: &Spec, name: &str, other: &Spec) -> Result<()> {
    ensure!(
        input.device == other.device,
        Device,
        "{op}: the input is on {} but the {name} is on {}; move one of them with to()",
        input.device,
        other.device
    );
    Ok(())
}

/// One value for each of `channels`, in the input's dtype.
pub fn per_channel(
    op: &str,
    input: &Spec,
    name: &str,
    values: &Spec,
    channels: usize,
) -> Result<()> {
    self::channels(op, input, name, values, channels)?;
    same_dtype(op, input, name, values)
}

/// One value for each of `channels`.
pub fn channels(op: &str, input: &Spec, name: &str, values: &Spec, channels: usize) -> Result<()> {
    ensure!(
        values.shape() == [channels],
        Value,
        "{op}: the {name} has shape {}, but ({channels},) is needed for an input of shape {}",
        Tuple(values.shape()),
        Tuple(input.shape())
    );
    Ok(())
}

/// A number that `dtype` can hold. As in PyTorch, a small negative one wraps round in uint8.
pub fn fits(op: &str, value: Scalar, dtype: DType) -> Result<()> {
    let fits = match (dtype, value) {
        (DType::U8, _) => value.to_f64().abs() < 256.0,
        (DType::I64, Scalar::Float(value)) => (i64::MIN as f64..i64::MAX as f64).contains(&value),
        (DType::I8 | DType::I16 | DType::I32, _) => {
            !value.to_f64().is_nan() && dtype.range().contains(&value.to_i64())
        }
        _ => true,
    };
    ensure!(fits, Value, "{op}: {} does not fit in {dtype}", value.to_f64());
    Ok(())
}

/// An axis that exists, which rules out a scalar.
pub fn axis(op: &str, axis: isize, rank: usize) -> Result<usize> {
    ensure!(rank > 0, Index, "{op}: the tensor has no dimensions; unsqueeze() it first");
    resolve_axis(op, axis, rank)
}

/// Resolves an axis that may count from the end, and stores the result in the op's setting.
pub fn settle_axis(op: &str, setting: &mut isize, rank: usize) -> Result<usize> {
    axis(op, *setting, rank).inspect(|&along| *setting = along as isize)
}

/// An input of a gradient's kernel, which must have the shape, dtype and device of its place.
pub fn same_spec(op: &str, given: &Spec, shape: &[usize], like: &Spec) -> Result<()> {
    ensure!(
        given.shape() == shape,
        Autograd,
        "{op}: its gradient got a tensor of shape {}, but needs {}",
        Tuple(given.shape()),
        Tuple(shape)
    );
    same_dtype(op, like, "gradient", given)
}

/// Maps with this many spatial axes as kernels take them: with a batch axis, even if they lack one.
pub fn batched(maps: &Array, spatial: usize) -> Cow<'_, Array> {
    match maps.rank() == spatial + 2 {
        true => Cow::Borrowed(maps),
        false => Cow::Owned(maps.with_layout(maps.layout.unsqueeze(0))),
    }
}

/// Why an op that trains cannot be recorded.
pub fn in_training(op: &str) -> String {
    format!("{op} runs in training mode; call eval() on its module, or pass training=self.training")
}

/// Axes without repeats, in the order given. For a scalar, 0 and -1 give no axis.
pub fn distinct_axes(op: &str, axes: &[isize], rank: usize) -> Result<Dims> {
    let mut resolved = Dims::new();
    for &axis in axes {
        let axis = resolve_axis(op, axis, rank)?;
        ensure!(!resolved.contains(&axis), Value, "{op}: dimension {axis} is named twice");
        resolved.push(axis);
    }
    resolved.retain(|axis| *axis < rank);
    Ok(resolved)
}
