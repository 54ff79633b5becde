//! Views and copies.

use faltung::{PadMode, ResizeMode, ResizeOptions, Tensor};
use pyo3::prelude::*;

use crate::args::{Int, Ints, Number, Operand, bad_value};
use crate::call::{functions, run};
use crate::tensor::T;
use crate::types::{Dt, PyDevice};

/// Runs an op that may have nothing to do, and then gives back the very same Python object.
fn or_itself<'py>(
    input: Bound<'py, PyAny>,
    op: impl FnOnce(&Tensor) -> faltung::Result<Tensor> + Send,
) -> PyResult<Bound<'py, PyAny>> {
    let tensor: T = input.extract()?;
    let result = run(input.py(), || op(&tensor))?;
    if result.is(&tensor) { Ok(input) } else { T(result).into_pyobject(input.py()) }
}

#[pyfunction]
#[pyo3(signature = (input, dtype, device, /))]
fn to(input: Bound<PyAny>, dtype: Dt, device: PyDevice) -> PyResult<Bound<PyAny>> {
    or_itself(input, |input| input.to(dtype.0, device.get()))
}

#[pyfunction]
#[pyo3(signature = (input, channels_last, /))]
fn contiguous(input: Bound<PyAny>, channels_last: bool) -> PyResult<Bound<PyAny>> {
    or_itself(input, if channels_last { Tensor::channels_last } else { Tensor::contiguous })
}

functions! {
    others: to, contiguous;

    fn detach(input: T) -> T { Ok(input.detach()) }
    fn view(input: T, shape: Ints) -> T { input.view(&shape.0) }
    fn reshape(input: T, shape: Ints) -> T { input.reshape(&shape.0) }
    fn flatten(input: T, start: Int, end: Int) -> T { input.flatten(start.0, end.0) }
    fn permute(input: T, dims: Ints) -> T { input.permute(&dims.0) }
    fn transpose(input: T, first: Int, second: Int) -> T { input.transpose(first.0, second.0) }
    fn expand(input: T, shape: Ints) -> T { input.expand(&shape.0) }
    fn unsqueeze(input: T, dim: Int) -> T { input.unsqueeze(dim.0) }
    fn select(input: T, dim: Int, index: Int) -> T { input.select(dim.0, index.0) }

    fn squeeze(input: T, dims: Option<Ints>) -> T {
        input.squeeze(&dims.map_or_else(|| (0..input.rank() as isize).collect(), |dims| dims.0))
    }

    fn narrow(input: T, dim: Int, start: Int, length: Int, step: Int) -> T {
        let (length, step) = (length.size("narrow", "the length")?, step.size("narrow", "the step")?);
        input.slice(dim.0, start.0, length, step)
    }

    fn slice(input: T, dim: Int, start: Int, stop: Int, step: Int) -> T {
        input.slice_between(dim.0, start.0, stop.0, step.size("slice", "the step")?)
    }

    fn split(input: T, sizes: Ints, dim: Int) -> Vec<T> {
        input.split(&sizes.sizes("split", "a size")?, dim.0).map(T::wrap_all)
    }

    fn unfold(input: T, dim: Int, size: Int, step: Int) -> T {
        input.unfold(dim.0, size.size("unfold", "the size")?, step.size("unfold", "the step")?)
    }

    fn as_strided(input: T, shape: Ints, strides: Ints, offset: Int) -> T {
        let op = "as_strided";
        let (shape, strides) = (shape.sizes(op, "a size")?, strides.sizes(op, "a stride")?);
        input.as_strided(&shape, &strides, offset.size(op, "the offset")?)
    }

    fn clone(input: T) -> T { input.duplicate() }
    fn cat(inputs: Vec<T>, dim: Int) -> T { Tensor::cat(&T::unwrap_all(inputs), dim.0) }
    fn stack(inputs: Vec<T>, dim: Int) -> T { Tensor::stack(&T::unwrap_all(inputs), dim.0) }
    fn flip(input: T, dim: Int) -> T { input.flip(dim.0) }
    fn copy_(out: T, source: Operand) -> () { out.copy_from(source.lend()) }

    fn constant_pad(input: T, sides: Vec<(Int, Int)>, value: Number) -> T {
        let sides: Vec<_> = sides.into_iter().map(|(before, after)| [before.0, after.0]).collect();
        input.pad(&sides, value.0)
    }

    fn pad_with(input: T, sides: Vec<(Int, Int)>, mode: &str) -> T {
        let sides: Vec<_> = sides.into_iter().map(|(before, after)| [before.0, after.0]).collect();
        input.pad_with(&sides, match mode {
            "reflect" => PadMode::Reflect,
            "replicate" => PadMode::Replicate,
            "circular" => PadMode::Circular,
            _ => return Err(bad_value(format!("pad: there is no mode '{mode}'"))),
        })
    }

    fn resize(
        input: T, sizes: Option<Ints>, scales: Option<Vec<f64>>, mode: &str, recompute: bool,
        align_corners: bool
    ) -> T {
        let mode = match mode {
            "nearest" => ResizeMode::Nearest,
            "nearest-exact" => ResizeMode::NearestExact,
            "linear" | "bilinear" => ResizeMode::Linear,
            "bicubic" => ResizeMode::Cubic,
            _ => return Err(bad_value(format!("interpolate: there is no mode '{mode}'"))),
        };
        let sizes = sizes.map(|sizes| sizes.sizes("interpolate", "a size")).transpose()?;
        input.resize(sizes.as_deref(), &ResizeOptions { mode, scales, recompute, align_corners })
    }
}
