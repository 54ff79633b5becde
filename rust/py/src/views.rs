//! Views and copies.

use faltung::internal::{GridFilter, GridPadding, GridSample, Sampling};
use faltung::internal::{Layout, Pad, Resize, Select, Slice, Split, apply, apply_all};
use faltung::{PadMode, ResizeMode, ResizeOptions, Tensor};
use pyo3::prelude::*;

use crate::args::{Extent, Extents, Int, Ints, TensorOrNumber, bad_value};
use crate::call::{functions, run};
use crate::size::Number;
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

type Sides = Vec<(Extent, Extent)>;

fn pad(input: &Tensor, sides: Sides, mode: PadMode, value: Number) -> faltung::Result<Tensor> {
    let sides = sides.into_iter().map(|(before, after)| [before.0, after.0]).collect();
    apply(Pad { sides, mode, value: value.0 }, &[input.into()])
}

const STRIDED: &str = "as_strided";

functions! {
    others: to, contiguous;

    #[keeps_gil] fn detach(input: T) -> T { Ok(input.detach()) }
    fn view(input: T, shape: Extents) -> T { input.view_to(shape.0) }
    fn reshape(input: T, shape: Extents) -> T { input.reshape_to(shape.0) }
    fn flatten(input: T, start: Int, end: Int) -> T { input.flatten(start.0, end.0) }
    #[keeps_gil] fn permute(input: T, dims: Ints) -> T { input.permute(&dims.0) }
    #[keeps_gil] fn transpose(input: T, first: Int, second: Int) -> T { input.transpose(first.0, second.0) }
    #[keeps_gil] fn expand(input: T, shape: Extents) -> T { input.expand_to(shape.0) }
    #[keeps_gil] fn unsqueeze(input: T, dim: Int) -> T { input.unsqueeze(dim.0) }
    #[keeps_gil] fn select(input: T, dim: Int, index: Extent) -> T { apply(Select { axis: dim.0, index: index.0 }, &[(&*input).into()]) }
    fn diagonal(input: T, first: Int, second: Int) -> T { input.diagonal([first.0, second.0]) }
    fn as_row_major_result(input: T) -> T { Ok(input.as_row_major_result()) }
    fn rearrange(input: T) -> () { input.rearrange() }
    fn rearrange_unless_known(input: T) -> () { input.rearrange_unless_known() }

    fn squeeze(input: T, dims: Option<Ints>) -> T {
        input.squeeze(&dims.map_or_else(|| (0..input.rank() as isize).collect(), |dims| dims.0))
    }

    #[keeps_gil] fn narrow(input: T, dim: Int, start: Extent, length: Extent, step: Int) -> T {
        input.narrow_to(dim.0, start.0, length.0, step.size("narrow", "the step")?)
    }

    #[keeps_gil] fn slice(input: T, dim: Int, start: Extent, stop: Extent, step: Int) -> T {
        let step = step.size("slice", "the step")?;
        apply(Slice { axis: dim.0, start: start.0, stop: stop.0, step }, &[(&*input).into()])
    }

    fn split(input: T, sizes: Extents, dim: Int) -> Vec<T> {
        Ok(T::wrap_all(apply_all(&mut Split { axis: dim.0, lengths: sizes.0 }, &[(&*input).into()])?.into_vec()))
    }

    fn unfold(input: T, dim: Int, size: Int, step: Int) -> T {
        input.unfold(dim.0, size.size("unfold", "the size")?, step.size("unfold", "the step")?)
    }

    fn as_strided(input: T, shape: Ints, strides: Ints, offset: Int) -> T {
        let (shape, strides) = (shape.sizes(STRIDED, "a size")?, strides.sizes(STRIDED, "a stride")?);
        input.strided(Layout::strided(&shape, &strides, offset.size(STRIDED, "the offset")?)?)
    }

    fn as_strided_as_told(input: T, shape: Ints, strides: Ints, offset: Option<Int>) -> T {
        let (shape, strides) = (shape.sizes(STRIDED, "a size")?, strides.sizes(STRIDED, "a stride")?);
        input.as_strided_from(&shape, &strides, offset.map(|at| at.size(STRIDED, "the offset")).transpose()?)
    }

    fn clone(input: T) -> T { input.duplicate() }
    fn cat(inputs: Vec<T>, dim: Int) -> T { Tensor::cat(&T::unwrap_all(inputs), dim.0) }
    fn stack(inputs: Vec<T>, dim: Int) -> T { Tensor::stack(&T::unwrap_all(inputs), dim.0) }
    fn flip(input: T, dim: Int) -> T { input.flip(dim.0) }
    fn copy_(out: T, source: TensorOrNumber) -> () { out.assign(source.lend()) }

    fn constant_pad(input: T, sides: Sides, value: Number) -> T { pad(&input, sides, PadMode::Constant, value) }

    fn pad_with(input: T, sides: Sides, mode: &str) -> T {
        let mode = match mode {
            "reflect" => PadMode::Reflect,
            "replicate" => PadMode::Replicate,
            "circular" => PadMode::Circular,
            _ => return Err(bad_value(format!("pad: there is no mode '{mode}'"))),
        };
        pad(&input, sides, mode, Number(0.into()))
    }

    fn grid_sample(input: T, grid: T, mode: &str, padding: &str, align_corners: bool) -> T {
        let filter = match mode {
            "nearest" => GridFilter::Nearest,
            "bilinear" => GridFilter::Linear,
            "bicubic" => GridFilter::Cubic,
            _ => return Err(bad_value(format!("grid_sample: there is no mode '{mode}'"))),
        };
        let padding = match padding {
            "zeros" => GridPadding::Zeros,
            "border" => GridPadding::Border,
            "reflection" => GridPadding::Reflection,
            _ => return Err(bad_value(format!("grid_sample: there is no padding '{padding}'"))),
        };
        let sampling = Sampling { filter, padding, align_corners };
        apply(GridSample { sampling }, &[(&*input).into(), (&*grid).into()])
    }

    fn resize(
        input: T, sizes: Option<Extents>, scales: Option<Vec<f64>>, mode: &str, recompute: bool,
        align_corners: bool
    ) -> T {
        let mode = match mode {
            "nearest" => ResizeMode::Nearest,
            "nearest-exact" => ResizeMode::NearestExact,
            "linear" | "bilinear" | "trilinear" => ResizeMode::Linear,
            "bicubic" => ResizeMode::Cubic,
            _ => return Err(bad_value(format!("interpolate: there is no mode '{mode}'"))),
        };
        let options = ResizeOptions { mode, scales, recompute, align_corners };
        apply(Resize { sizes: sizes.map(|sizes| sizes.0), options }, &[(&*input).into()])
    }
}
