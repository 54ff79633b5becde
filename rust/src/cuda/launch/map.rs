//! Elementwise kernels and copies.

use super::transpose;
use crate::backend::{Axes, Axis, Pointwise, Source, View, ViewMut};
use crate::base::{DType, Result, Scalar};
use crate::cuda::array::{DeviceArray, Loops, float_bits, is_aligned, longest_pack};
use crate::cuda::gpu::{Gpu, Scratch};
use crate::cuda::jit::{Kernel, KernelArgs, c_type};

/// An input, with the output's shape.
pub enum MapInput {
    Array(DeviceArray),
    Scalar(Scalar),
}

impl From<Source<'_>> for MapInput {
    fn from(source: Source) -> Self {
        match source {
            Source::View(view) => Self::Array(view.into()),
            Source::Scalar(value) => Self::Scalar(value),
        }
    }
}

/// An expression in the language of the pointwise table.
#[derive(Clone, Copy)]
pub struct Formula<'a> {
    pub inputs: &'a [&'a str],
    pub text: &'a str,
}

/// `N` counts the output too.
#[repr(C)]
struct MapArgs<const ARITY: usize, const N: usize> {
    loops: Loops<N>,
    output: u64,
    inputs: [u64; ARITY],
    constants: [u64; ARITY],
}

impl<const ARITY: usize, const N: usize> KernelArgs for MapArgs<ARITY, N> {
    const DECLARED: (&str, &str) = ("map.cu", "MapArgs");
}

impl Gpu {
    pub fn copy(&self, input: Source, output: ViewMut) -> Result<()> {
        copy(self, input.into(), &output.into())
    }

    pub fn map(
        &self,
        op: Pointwise,
        compute: DType,
        inputs: &[Source],
        output: ViewMut,
    ) -> Result<()> {
        let output = &DeviceArray::from(output);
        let formula = Formula { inputs: op.inputs(), text: op.formula() };
        match *inputs {
            [a] => apply::<1, 2>(self, formula, compute, [a].map(MapInput::from), output),
            [a, b] => apply::<2, 3>(self, formula, compute, [a, b].map(MapInput::from), output),
            [a, b, c] => {
                apply::<3, 4>(self, formula, compute, [a, b, c].map(MapInput::from), output)
            }
            [a, b, c, d] => {
                apply::<4, 5>(self, formula, compute, [a, b, c, d].map(MapInput::from), output)
            }
            _ => unreachable!("formulas have one to four inputs"),
        }
    }
}

pub fn copy(gpu: &Gpu, input: MapInput, output: &DeviceArray) -> Result<()> {
    let dtype = match &input {
        MapInput::Array(array) if transpose::try_copy(gpu, array, 1, output)? => return Ok(()),
        MapInput::Array(array) => array.dtype,
        MapInput::Scalar(Scalar::Float(_)) => DType::F64,
        MapInput::Scalar(_) => DType::I64,
    };
    let compute = if dtype.is_float() { dtype } else { DType::I64 };
    apply::<1, 2>(gpu, Formula { inputs: &["x"], text: "x" }, compute, [input], output)
}

/// The array itself if it is contiguous and aligned for vectors, or else a copy that is.
pub fn packed(gpu: &Gpu, array: DeviceArray) -> Result<Scratch> {
    if array.is_contiguous() && array.address.is_multiple_of(16) {
        return Ok(array.into());
    }
    let scratch = gpu.scratch(array.dtype, &array.shape)?;
    copy(gpu, MapInput::Array(array), &scratch)?;
    Ok(scratch)
}

/// The elements of a dense view in the order of its memory, aligned for vectors.
pub fn aligned(gpu: &Gpu, view: View) -> Result<Scratch> {
    packed(gpu, DeviceArray::from(view).strided(&[view.numel()], &[1]))
}

pub fn apply<const ARITY: usize, const N: usize>(
    gpu: &Gpu,
    formula: Formula,
    compute: DType,
    inputs: [MapInput; ARITY],
    output: &DeviceArray,
) -> Result<()> {
    const { assert!(N == ARITY + 1) };
    let compute = compute.widened();
    let arrays: [_; N] =
        std::array::from_fn(|index| match index.checked_sub(1).map(|i| &inputs[i]) {
            None => Some(output),
            Some(MapInput::Array(array)) => Some(array),
            Some(MapInput::Scalar(_)) => None,
        });
    let mut axes = Axes::merged(output.shape.iter().enumerate().map(|(axis, &size)| Axis {
        size,
        strides: arrays.map(|array| array.map_or(0, |array| array.strides[axis])),
    }));
    let inner = axes.take(0);
    let packs = |lanes: usize| {
        let fits =
            |(index, array): (usize, &Option<&DeviceArray>)| match (array, inner.strides[index]) {
                (Some(array), 1) => {
                    is_aligned(array.address, array.dtype, lanes)
                        && axes.iter().all(|outer| outer.strides[index].is_multiple_of(lanes))
                }
                (_, stride) => stride == 0,
            };
        inner.size.is_multiple_of(lanes) && arrays.iter().enumerate().all(fits)
    };
    let has_bfloat16 = arrays.iter().flatten().any(|array| array.dtype == DType::BF16);
    let lanes = longest_pack(if has_bfloat16 { DType::BF16 } else { compute }, packs);
    axes.nest(Axis { size: inner.size / lanes, strides: inner.strides.map(|step| step * lanes) });

    let types: Vec<_> =
        arrays[1..].iter().map(|array| c_type(array.map_or(compute, |a| a.dtype))).collect();
    let kernel = Kernel::new("map")
        .of(compute)
        .define("OUT", c_type(output.dtype))
        .define("ARITY", ARITY)
        .define("INPUTS", types.join(", "))
        .define("PARAMETERS", format_args!("T {}", formula.inputs.join(", T ")))
        .define("FORMULA", in_cuda(formula.text))
        .define("VEC", lanes);
    let constants = inputs.each_ref().map(|input| match input {
        MapInput::Array(_) => 0,
        MapInput::Scalar(value) if compute.is_float() => float_bits(value.to_f64(), compute),
        MapInput::Scalar(value) => value.to_i64() as u64,
    });
    let inputs = std::array::from_fn(|index| arrays[index + 1].map_or(0, |array| array.address));
    let args = MapArgs { loops: Loops::new(&axes)?, output: output.address, inputs, constants };
    gpu.launch_over(&kernel, axes.count(), &args)
}

/// Puts a formula on one line, and gives its literals the type `T`: in C++ they would be doubles.
pub fn in_cuda(formula: &str) -> String {
    let in_token = |c: char| c.is_alphanumeric() || c == '_' || c == '.';
    let mut text = String::with_capacity(2 * formula.len());
    for piece in formula.split_inclusive(|c| !in_token(c)) {
        let (token, rest) = piece.split_at(piece.trim_end_matches(|c| !in_token(c)).len());
        let [open, close] = if token.contains('.') { ["T(", ")"] } else { [""; 2] };
        text.extend([open, token, close, if rest == "\n" { " " } else { rest }]);
    }
    text
}

#[cfg(test)]
mod tests {
    #[test]
    fn literals_take_the_compute_type() {
        assert_eq!(
            super::in_cuda("log1p(x) *\n(-3.0 + y) / 6.0"),
            "log1p(x) * (-T(3.0) + y) / T(6.0)"
        );
    }
}
