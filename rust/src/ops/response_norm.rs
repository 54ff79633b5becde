//! Response normalisation: each value is damped by the squares of its neighbours.

use super::{check, pointwise};
use crate::backend::{Pointwise, ResponseNorm};
use crate::base::{Layout, Result, Tuple, ensure, error};
use crate::storage::{Array, Out, kernel, launch_widened};
use crate::tensor::trace::is_tracing;
use crate::tensor::{Op, Step, Tensor};

const OP: &str = "response_norm";

/// Where the neighbours of a value are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Neighbourhood {
    /// A square around it in its own map.
    Map,
    /// The channels around its own, at its pixel.
    Channels,
    /// The fixed run of channels that it is in, at its pixel.
    Blocks,
}

/// The terms of `x * (offset + scale * Σ x²)^-power`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ResponseNormOptions {
    /// What the sum is over.
    pub neighbourhood: Neighbourhood,
    /// The length of a side of the window. An even one reaches further back than ahead.
    pub size: usize,
    /// Added to the scaled sum.
    pub offset: f64,
    /// The factor of the sum, which is not divided by the window's size.
    pub scale: f64,
    /// The exponent, negated.
    pub power: f64,
}

impl Tensor {
    /// Normalises `(N, C, H, W)`, or across channels any `(N, C, ...)`. Windows end at the borders.
    pub fn response_norm(&self, options: &ResponseNormOptions) -> Result<Self> {
        let ResponseNormOptions { neighbourhood, size, offset, scale, power } = *options;
        let array = self.array();
        check::float(OP, &array)?;
        ensure!(size > 0, Value, "{OP}: the size must be at least 1");
        let [height, width, inner] = match (neighbourhood, array.shape()) {
            (Neighbourhood::Map, &[_, channels, height, width]) => [height, width, channels],
            (Neighbourhood::Channels | Neighbourhood::Blocks, &[_, channels, ..]) => {
                [1, channels, 1]
            }
            (_, shape) => {
                return Err(error!(
                    Value,
                    "{OP}: expected a batch of maps (N, C, H, W), but got shape {}",
                    Tuple(shape)
                ));
            }
        };
        if is_tracing() {
            return composed(self, options);
        }
        let blocked = neighbourhood == Neighbourhood::Blocks;
        let norm = ResponseNorm { height, width, inner, size, blocked, offset, scale, power };
        let input = self.channels_last()?;
        let step = Step::new(Op::Untraced(OP), [&input]).keep(0, &[0]);
        Ok(step.finish(run(&norm, &input.array(), None)?, move |back| {
            back.first_order_only()?;
            let grad = back.grad().channels_last()?.array();
            back.each(|_| Ok(run(&norm, &back.input(0)?.array(), Some(&grad))?.into()))
        }))
    }
}

fn run(norm: &ResponseNorm, input: &Array, grad_output: Option<&Array>) -> Result<Array> {
    let result = input.sibling(input.shape(), &Layout::innermost(1, input.rank()))?;
    launch_widened(OP, (input, grad_output, Out(&result)), |backend, (x, dy, result)| {
        kernel!(backend.response_norm(norm, x, dy, result))
    })?;
    Ok(result)
}

/// The forward pass in ops that frozen and exported models have.
fn composed(input: &Tensor, options: &ResponseNormOptions) -> Result<Tensor> {
    let (size, channels) = (options.size, input.shape()[1]);
    let mut sums = input.square()?;
    let axes: &[isize] = if options.neighbourhood == Neighbourhood::Map { &[2, 3] } else { &[1] };
    for &axis in axes {
        let last = sums.transpose(axis, -1)?;
        let summed = if options.neighbourhood == Neighbourhood::Blocks {
            let padded =
                last.pad(&[[0, (channels.next_multiple_of(size) - channels) as isize]], 0)?;
            let blocks: Vec<_> = (0..channels).map(|channel| (channel / size) as i64).collect();
            let blocks = Tensor::from_slice(&blocks, &[channels])?.to_device(input.device())?;
            padded.unfold(-1, size, size)?.sum(&[-1], false)?.index_select(-1, &blocks)?
        } else {
            let padded = last.pad(&[[size / 2, (size - 1) / 2].map(|n| n as isize)], 0)?;
            padded.unfold(-1, size, 1)?.sum(&[-1], false)?
        };
        sums = summed.transpose(axis, -1)?;
    }
    let base = sums.mul(options.scale)?.add(options.offset)?;
    input.mul(&pointwise(Pointwise::Pow, &[(&base).into(), (-options.power).into()])?)
}
