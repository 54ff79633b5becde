//! Convolution. Its three passes are linear in each argument, and the derivatives of each are the
//! other two. A transposed convolution is the input gradient of its mirror.

use std::cell::Cell;

use smallvec::smallvec;

use super::check;
use crate::base::{ConvAlgorithm, ConvOptions, Dims, Layout, ParamsConv, Result};
use crate::storage::{Array, Out, Recipe, kernel, launch};
use crate::tensor::{ConvSettings, Instruction, Op, Step, Tensor, is_grad_enabled, trace};

thread_local!(static ALGORITHM: Cell<ConvAlgorithm> = const { Cell::new(ConvAlgorithm::Auto) });

/// Chooses how this thread's convolutions are computed, and returns the previous choice. Their
/// gradients keep the choice that held in the forward pass.
pub fn set_conv_algorithm(algorithm: ConvAlgorithm) -> ConvAlgorithm {
    ALGORITHM.replace(algorithm)
}

pub fn conv_algorithm() -> ConvAlgorithm {
    ALGORITHM.get()
}

impl Tensor {
    /// Cross-correlates `(N, C, L)` or `(C, L)` with a weight `(O, C / groups, K)`.
    pub fn conv1d(
        &self,
        weight: &Self,
        bias: Option<&Self>,
        options: &ConvOptions<1>,
    ) -> Result<Self> {
        let params = ParamsConv::new(&self.shape(), &weight.shape(), options)?;
        self.convolve("conv1d", params, options, None, weight, bias)
    }

    /// Cross-correlates `(N, C, H, W)` or `(C, H, W)` with a weight `(O, C / groups, KH, KW)`.
    pub fn conv2d(
        &self,
        weight: &Self,
        bias: Option<&Self>,
        options: &ConvOptions<2>,
    ) -> Result<Self> {
        let params = ParamsConv::new(&self.shape(), &weight.shape(), options)?;
        self.convolve("conv2d", params, options, None, weight, bias)
    }

    /// The transpose of [`conv1d`](Self::conv1d), with a weight `(C, O / groups, K)`.
    /// `output_padding` lengthens the output at its end.
    pub fn conv_transpose1d(
        &self,
        weight: &Self,
        bias: Option<&Self>,
        options: &ConvOptions<1>,
        output_padding: [usize; 1],
    ) -> Result<Self> {
        let params =
            ParamsConv::transposed(&self.shape(), &weight.shape(), options, output_padding)?;
        self.convolve("conv_transpose1d", params, options, Some(output_padding), weight, bias)
    }

    /// The transpose of [`conv2d`](Self::conv2d), with a weight `(C, O / groups, KH, KW)`.
    /// `output_padding` lengthens each axis of the output at its end.
    pub fn conv_transpose2d(
        &self,
        weight: &Self,
        bias: Option<&Self>,
        options: &ConvOptions<2>,
        output_padding: [usize; 2],
    ) -> Result<Self> {
        let params =
            ParamsConv::transposed(&self.shape(), &weight.shape(), options, output_padding)?;
        self.convolve("conv_transpose2d", params, options, Some(output_padding), weight, bias)
    }

    fn convolve<const D: usize>(
        &self,
        op: &'static str,
        params: ParamsConv<D>,
        options: &ConvOptions<D>,
        output_padding: Option<[usize; D]>,
        weight: &Self,
        bias: Option<&Self>,
    ) -> Result<Self> {
        let direction = output_padding.map_or(Direction::Forward, |_| Direction::Transposed);
        let conv = Conv { op, params: params.with_algorithm(ALGORITHM.get()) };
        let input = self.array();
        check::float(op, &input)?;
        check::same_dtype(op, &input, "weight", &weight.array())?;
        if let Some(bias) = bias {
            check::per_channel(op, &input, "bias", &bias.array(), conv.result_shape(direction)[1])?;
        }
        let describe = || {
            let settings = ConvSettings::new(options, ALGORITHM.get() == ConvAlgorithm::Direct);
            match output_padding {
                None => Instruction::Conv(settings),
                Some(extra) => {
                    Instruction::ConvTranspose { settings, output_padding: extra.into() }
                }
            }
        };
        trace::as_one(describe, &[Some(self), Some(weight), bias], || {
            self.batched(D + 2, |input| conv.apply(direction, input, weight, bias))
        })
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Direction {
    Forward,
    Transposed,
}

impl Direction {
    fn reversed(self) -> Self {
        if self == Self::Forward { Self::Transposed } else { Self::Forward }
    }
}

#[derive(Clone, Copy)]
struct Conv<const D: usize> {
    op: &'static str,
    params: ParamsConv<D>,
}

impl<const D: usize> Conv<D> {
    fn result_shape(&self, direction: Direction) -> Dims {
        match direction {
            Direction::Forward => self.params.output_shape(),
            Direction::Transposed => self.params.input_shape(),
        }
    }

    /// Kernels take a 1-D weight as a 2-D one of height one.
    fn planar(weight: &Array) -> Array {
        if D == 1 { weight.with_layout(weight.layout().unsqueeze(2)) } else { weight.clone() }
    }

    fn allocate(&self, direction: Direction, source: &Array) -> Result<Array> {
        source.sibling(&self.result_shape(direction), &Layout::innermost(1, D + 2))
    }

    fn compute(
        &self,
        direction: Direction,
        source: &Array,
        filters: &Array,
        offsets: Option<&Array>,
        output: Out,
    ) -> Result<()> {
        if filters.is_empty() {
            return output.fill_channels(offsets, 1);
        }
        let (params, args) =
            (self.params.planar(), (source, &Self::planar(filters), offsets, output));
        launch(self.op, args, |backend, (x, w, bias, y)| match direction {
            Direction::Forward => kernel!(backend.conv_forward(&params, x, w, bias, y)),
            Direction::Transposed => kernel!(backend.conv_input_grad(&params, x, w, bias, y)),
        })
    }

    /// Like `apply` without bias or history, but computed only if somebody reads it.
    fn deferred(self, direction: Direction, source: Array, weight: &Array) -> Result<Tensor> {
        // A copy, or the next update of the weights would have to compute it.
        let filters = weight.copied(&weight.layout().order())?;
        let output = self.allocate(direction, &source)?;
        Ok(output.deferred(Postponed { conv: self, direction, source, filters })?.into())
    }

    fn apply(
        self,
        direction: Direction,
        input: &Tensor,
        weight: &Tensor,
        bias: Option<&Tensor>,
    ) -> Result<Tensor> {
        let input = input.channels_last()?;
        let (source, filters) = (input.array(), weight.array());
        // Another thread may have pointed either at other data since the check.
        assert_eq!(source.shape(), &self.result_shape(direction.reversed())[..]);
        assert_eq!(filters.shape(), &self.params.weight_shape()[..]);
        let offsets = bias.map(|bias| bias.array().contiguous()).transpose()?;
        let output = self.allocate(direction, &source)?;
        let op = match direction {
            Direction::Forward => Op::Conv,
            Direction::Transposed => Op::ConvTranspose,
        };
        let is_row_major = filters.layout().is_contiguous();
        let step = Step::new(op, [Some(&input), Some(weight), bias]).keep(0, &[1]).keep(1, &[0]);
        self.compute(direction, &source, &filters, offsets.as_ref(), Out(&output))?;

        Ok(step.finish(output, move |back| {
            let grad = back.grad().channels_last()?;
            let (mut of_weight, mut of_bias) = (None, None);
            if back.needed[1] {
                let input = back.input(0)?;
                // The kernel reads all of the output's gradient anyway, and sums it on the way.
                let fused = back.needed[2] && direction == Direction::Forward && !is_grad_enabled();
                let (x, dy) =
                    if direction == Direction::Forward { (&input, &grad) } else { (&grad, &input) };
                let (weights, sums) = self.weight_grad(x, dy, is_row_major, fused)?;
                (of_weight, of_bias) = (Some(weights), sums);
            }
            if back.needed[2] && of_bias.is_none() {
                of_bias = Some(grad.sum(&[0, 2, 3][..=D], false)?);
            }
            let of_input = || match back.is_seldom_read(0) {
                true => self.deferred(direction.reversed(), grad.array(), &back.input(1)?.array()),
                false => self.apply(direction.reversed(), &grad, &back.input(1)?, None),
            };
            Ok(smallvec![back.needed[0].then(of_input).transpose()?, of_weight, of_bias])
        }))
    }

    /// The gradients of the weight and, if asked, of the bias. The latter has no history.
    fn weight_grad(
        self,
        input: &Tensor,
        grad_output: &Tensor,
        row_major: bool,
        with_bias: bool,
    ) -> Result<(Tensor, Option<Tensor>)> {
        let step = Step::new(Op::ConvWeightGrad, [input, grad_output]).keep(0, &[1]).keep(1, &[0]);
        let (x, dy, params) = (input.array(), grad_output.array(), self.params.planar());
        let order = if row_major { Layout::row_major(D + 2) } else { Layout::innermost(1, D + 2) };
        let weights = x.sibling(&self.params.weight_shape(), &order)?;
        let with_bias = with_bias && !x.is_empty();
        let sums = with_bias.then(|| x.sibling(&[params.out_channels()], &[0])).transpose()?;
        if x.is_empty() {
            Out(&weights).fill(0)?;
        } else {
            let args = (&x, &dy, Out(&Self::planar(&weights)), sums.as_ref().map(Out));
            launch(self.op, args, |backend, (x, dy, dw, db)| {
                kernel!(backend.conv_weight_grad(&params, x, dy, dw, db))
            })?;
        }
        let weights = step.finish(weights, move |back| {
            back.each(|input| match input {
                0 => self.apply(Direction::Transposed, &back.input(1)?, back.grad(), None),
                _ => self.apply(Direction::Forward, &back.input(0)?, back.grad(), None),
            })
        });
        Ok((weights, sums.map(Tensor::from)))
    }
}

struct Postponed<const D: usize> {
    conv: Conv<D>,
    direction: Direction,
    source: Array,
    filters: Array,
}

impl<const D: usize> Recipe for Postponed<D> {
    fn sources(&self) -> Vec<&Array> {
        vec![&self.source]
    }

    fn compute(&self, output: Out) -> Result<()> {
        self.conv.compute(self.direction, &self.source, &self.filters, None, output)
    }
}
