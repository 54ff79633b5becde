//! A convolution with weights that never change, and with the ops that follow it fused in.

use std::sync::Arc;

use crate::backend::PackedWeights;
use crate::base::{ConvOptions, Dims, Layout, Result, Spec, ensure};
use crate::ops::{Conv, Epilogue, Linear};
use crate::storage::Array;
use crate::tensor::{Arg, Inputs, Operator, Output, Outputs, Results, Tensor, apply, one};

/// Fewer rows than this gain nothing from a dense layer's packed weights.
const FEW_ROWS: usize = 3;

/// Takes the activations, and perhaps a residual. A clone shares the packed weights, and so must
/// keep the same ones.
#[derive(Clone)]
pub struct Convolution {
    pub op: Conv,
    pub weight: Array,
    pub bias: Option<Array>,
    /// The bounds that the result is clamped to, after a residual is added.
    pub clamp: Option<[f64; 2]>,
    pub packed: Arc<PackedWeights>,
    /// It is a dense layer: one tap, whose channels are the last axis of an input of any rank.
    pub is_dense: bool,
    /// The order of the result's axes, unless the inputs are of a kind that the kernel does not take.
    order: Option<Dims>,
}

impl Convolution {
    pub fn new(op: Conv, weight: &Array, bias: Option<&Array>) -> Result<Self> {
        let rank = weight.rank();
        ensure!(
            rank == op.stride.len() + 2 && matches!(rank, 3..=5),
            Value,
            "{}: the weight has {rank} dimensions",
            op.name()
        );
        let (weight, bias) = (weight.clone(), bias.map(Array::contiguous).transpose()?);
        Ok(Self {
            op,
            weight,
            bias,
            clamp: None,
            packed: Arc::default(),
            is_dense: false,
            order: None,
        })
    }

    /// The same as `linear`, unless that would broadcast or has nothing to multiply.
    pub fn dense(weight: &Array, bias: Option<&Array>) -> Result<Option<Self>> {
        let is_plain = weight.rank() == 2
            && !weight.is_empty()
            && bias.is_none_or(|bias| bias.shape() == &weight.shape()[..1]);
        let make = || {
            let mut op = Conv::new(&ConvOptions::<1>::default(), None);
            op.direct = true;
            let conv = Self::new(op, &weight.with_layout(weight.layout.unsqueeze(2)), bias)?;
            Ok(Self { is_dense: true, ..conv })
        };
        is_plain.then(make).transpose()
    }

    /// The number of spatial axes.
    pub fn rank(&self) -> usize {
        self.op.stride.len()
    }

    /// The weight as its own op takes it.
    fn own_weight(&self) -> Array {
        self.weight.with_layout(self.weight.layout.without(&[2][..usize::from(self.is_dense)]))
    }
}

/// Takes the rows of a dense layer's activations, which are contiguous, for the positions of one signal.
fn as_signal(rows: &Layout) -> Result<Layout> {
    let channels = rows.shape[rows.rank() - 1];
    let signal = Layout::dense(&[1, channels, rows.numel() / channels], &[0, 2, 1])?;
    Ok(Layout { offset: rows.offset, ..signal })
}

impl Operator for Convolution {
    fn name(&self) -> &str {
        if self.is_dense { "linear" } else { self.op.name() }
    }

    fn infer(&mut self, inputs: &Inputs<&Spec>) -> Result<Outputs> {
        let (input, bias) = (*inputs.get(0)?, self.bias.as_deref());
        let with = |input, weight| {
            [Arg::Tensor(input), Arg::Tensor(weight), bias.into()].into_iter().collect()
        };
        let (outputs, mut has_kernel, weight, signal);
        if self.is_dense {
            weight = self.own_weight();
            outputs = Linear::default().infer(&with(input, weight.spec()))?;
            has_kernel = input.layout.numel() >= FEW_ROWS * weight.shape()[1];
            if has_kernel {
                signal = Spec { layout: as_signal(&input.layout)?, ..*input };
                self.op.infer(&with(&signal, &self.weight))?;
            }
        } else {
            outputs = self.op.infer(&with(input, &self.weight))?;
            has_kernel = !self.weight.is_empty();
        }
        let Output::New(sums) = &outputs[0] else { unreachable!("sums are new") };
        has_kernel &= inputs
            .optional(1)
            .is_none_or(|other| (other.shape(), other.dtype) == (sums.shape(), sums.dtype));
        let channels = if self.is_dense { sums.rank() - 1 } else { sums.rank() - 1 - self.rank() };
        self.order = has_kernel.then(|| Layout::innermost(channels, sums.rank()));
        Ok(outputs)
    }

    fn has_kernel(&self, _: &Inputs<&Spec>) -> bool {
        self.order.is_some()
    }

    fn arrange(&self, inputs: &mut Inputs<Array>) -> Result<()> {
        (0..2).try_for_each(|input| {
            inputs.arrange(input, self.order.as_ref().expect("it has a kernel"))
        })
    }

    fn run(&self, inputs: &Inputs<Array>, outputs: &[Array]) -> Result<()> {
        let for_kernel = |array: &Array| match self.is_dense {
            true => as_signal(&array.layout).map(|layout| array.with_layout(layout)),
            false => Ok(array.clone()),
        };
        let residual = inputs.optional(1).map(for_kernel).transpose()?;
        let epilogue =
            Epilogue { residual: residual.as_ref(), clamp: self.clamp, packed: Some(&self.packed) };
        let sources = [&for_kernel(inputs.get(0)?)?, &self.weight];
        self.op.run_with(sources, self.bias.as_ref(), epilogue, &for_kernel(&outputs[0])?)
    }

    fn decompose(&self, inputs: &Inputs<Tensor>) -> Result<Results> {
        let (weight, bias) = (Tensor::from(self.own_weight()), self.bias.clone().map(Tensor::from));
        let args = [inputs.get(0)?.into(), (&weight).into(), bias.as_ref().into()];
        let mut result = if self.is_dense {
            apply(Linear::default(), &args)?
        } else {
            apply(self.op.clone(), &args)?
        };
        if let Some(residual) = inputs.optional(1) {
            result = result.add(residual)?;
        }
        one(self.clamp.map_or(Ok(result.clone()), |[low, high]| result.clamp(low, high)))
    }
}
