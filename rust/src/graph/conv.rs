//! A convolution with weights that never change, and with the ops that follow it fused in.

use std::sync::Arc;

use super::eval::per_axis;
use crate::backend::{ConvFusion, PackedWeights};
use crate::base::{
    ConvAlgorithm, ConvOptions, Dims, Layout, Padding, ParamsConv, ParamsConv2D, Result, Tuple,
    bail, ensure,
};
use crate::ops::{check, conv_algorithm};
use crate::storage::{Array, Out, kernel, launch};
use crate::tensor::{ConvPadding, ConvSettings, Instruction, Tensor};

/// Fewer rows than this gain nothing from a dense layer's packed weights.
const FEW_ROWS: usize = 3;

/// A clone shares the packed weights, and so must keep the same ones.
#[derive(Clone)]
pub struct Convolution {
    pub settings: ConvSettings,
    /// Present if it is transposed.
    pub output_padding: Option<Vec<usize>>,
    pub weight: Array,
    pub bias: Option<Array>,
    /// The bounds that the result is clamped to, after a residual is added.
    pub clamp: Option<[f64; 2]>,
    pub packed: Arc<PackedWeights>,
    /// It is a dense layer: one tap, whose channels are the last axis of an input of any rank.
    pub is_dense: bool,
}

impl Convolution {
    pub fn new(op: &Instruction, weight: &Array, bias: Option<&Array>) -> Result<Self> {
        let (settings, output_padding) = match op.clone() {
            Instruction::Conv(settings) => (settings, None),
            Instruction::ConvTranspose { settings, output_padding } => {
                (settings, Some(output_padding))
            }
            _ => bail!(Value, "{} is no convolution", op.name()),
        };
        ensure!(
            weight.rank() == settings.stride.len() + 2 && matches!(weight.rank(), 3 | 4),
            Value,
            "{}: the weight has {} dimensions",
            op.name(),
            weight.rank()
        );
        let (weight, bias) = (weight.clone(), bias.map(Array::contiguous).transpose()?);
        let (clamp, packed) = (None, Arc::default());
        Ok(Self { settings, output_padding, weight, bias, clamp, packed, is_dense: false })
    }

    /// The same as `linear`, unless that would broadcast or has nothing to multiply.
    pub fn dense(weight: &Array, bias: Option<&Array>) -> Result<Option<Self>> {
        let is_plain = weight.rank() == 2
            && !weight.is_empty()
            && bias.is_none_or(|bias| bias.shape() == &weight.shape()[..1]);
        let make = || {
            let filters = weight.with_layout(weight.layout().unsqueeze(2));
            let conv = Self::new(&Instruction::Conv(Self::unpadded(1, 1)), &filters, bias)?;
            Ok(Self { is_dense: true, ..conv })
        };
        is_plain.then(make).transpose()
    }

    /// The settings of a 1-D convolution by plain sums.
    pub fn unpadded(stride: usize, groups: usize) -> ConvSettings {
        let padding = ConvPadding::Sides(vec![[0; 2]]);
        ConvSettings { stride: vec![stride], padding, dilation: vec![1], groups, direct: true }
    }

    /// The number of spatial axes.
    pub fn rank(&self) -> usize {
        self.settings.stride.len()
    }

    pub fn name(&self) -> &'static str {
        if self.is_dense {
            return "linear";
        }
        let names = [["conv1d", "conv2d"], ["conv_transpose1d", "conv_transpose2d"]];
        names[usize::from(self.output_padding.is_some())][self.rank() - 1]
    }

    pub fn run(&self, input: &Array, residual: Option<&Array>) -> Result<Array> {
        if self.is_dense { self.multiply(input, residual) } else { self.slide(input, residual) }
    }

    /// Takes the rows of a dense layer's input for the positions of one signal.
    fn multiply(&self, input: &Array, residual: Option<&Array>) -> Result<Array> {
        let (outputs, inputs) = (self.weight.shape()[0], self.weight.shape()[1]);
        ensure!(
            input.shape().last() == Some(&inputs),
            Value,
            "linear: expected a last size of {inputs}, but got shape {}",
            Tuple(input.shape())
        );
        let (mut shape, rows) = (Dims::from_slice(input.shape()), input.layout().numel() / inputs);
        shape[input.rank() - 1] = outputs;
        if rows < FEW_ROWS || residual.is_some_and(|residual| residual.shape() != &shape[..]) {
            let weight = Tensor::from(self.weight.with_layout(self.weight.layout().without(&[2])));
            let bias = self.bias.clone().map(Tensor::from);
            let sums = Tensor::from(input.clone()).linear(&weight, bias.as_ref())?;
            return self.finish(sums.array(), residual);
        }
        let as_signal = |array: &Array, channels: usize| -> Result<Array> {
            let (array, signal) =
                (array.contiguous()?, Layout::dense(&[1, channels, rows], &[0, 2, 1])?);
            Ok(array.with_layout(Layout { offset: array.layout().offset, ..signal }))
        };
        let residual = residual.map(|residual| as_signal(residual, outputs)).transpose()?;
        let output = self.slide(&as_signal(input, inputs)?, residual.as_ref())?;
        Ok(output.with_layout(Layout::contiguous(&shape)?))
    }

    fn slide(&self, input: &Array, residual: Option<&Array>) -> Result<Array> {
        let (op, rank) = (self.name(), self.rank() + 2);
        let (params, shape) = if rank == 3 {
            self.params::<1>(input.shape())?
        } else {
            self.params::<2>(input.shape())?
        };
        check::float(op, input)?;
        check::same_dtype(op, input, "weight", &self.weight)?;
        if let Some(bias) = &self.bias {
            check::per_channel(op, input, "bias", bias, shape[1])?;
        }
        let order = Layout::innermost(1, rank);
        let unbatched = usize::from(input.rank() < rank);
        let arranged = |array: &Array| match unbatched {
            0 => array.arranged(&order),
            _ => array.with_layout(array.layout().unsqueeze(0)).arranged(&order),
        };
        let output = input.sibling(&shape, &order)?;
        let result = output.with_layout(output.layout().without(&[0][..unbatched]));
        let fits =
            |other: &Array| other.shape() == result.shape() && other.dtype() == input.dtype();
        let weight = match rank {
            3 => self.weight.with_layout(self.weight.layout().unsqueeze(2)),
            _ => self.weight.clone(),
        };
        if !weight.is_empty() && residual.is_none_or(fits) {
            let residual = residual.map(arranged).transpose()?;
            self.launch(&params, &arranged(input)?, &weight, residual.as_ref(), &output)?;
            return Ok(result);
        }

        // The residual broadcasts, or there is nothing to multiply.
        let sums = match weight.is_empty() {
            true => Out(&output).fill_channels(self.bias.as_ref(), 1).map(|()| result)?,
            false => self.unclamped().slide(input, None)?,
        };
        self.finish(sums, residual)
    }

    pub fn unclamped(&self) -> Self {
        Self { clamp: None, ..self.clone() }
    }

    /// Adds the residual and clamps, in ops of their own.
    fn finish(&self, sums: Array, residual: Option<&Array>) -> Result<Array> {
        let mut result = Tensor::from(sums);
        if let Some(residual) = residual {
            result = result.add(&Tensor::from(residual.clone()))?;
        }
        if let Some([low, high]) = self.clamp {
            result = result.clamp(low, high)?;
        }
        Ok(result.array())
    }

    /// The activations are channels last, and `weight` is this one's with two spatial axes.
    pub fn launch(
        &self,
        params: &ParamsConv2D,
        input: &Array,
        weight: &Array,
        residual: Option<&Array>,
        output: &Array,
    ) -> Result<()> {
        let args = (input, weight, self.bias.as_ref(), residual, Out(output));
        launch(self.name(), args, |backend, (x, w, bias, residual, y)| {
            let transposed = self.output_padding.is_some();
            let (clamp, packed) = (self.clamp, &*self.packed);
            kernel!(backend.conv_fused(
                params,
                x,
                w,
                ConvFusion { transposed, bias, residual, clamp, packed },
                y,
            ))
        })
    }

    /// Also gives the shape of the result, with a batch axis.
    pub fn params<const D: usize>(&self, input: &[usize]) -> Result<(ParamsConv2D, Dims)> {
        let ConvSettings { stride, padding, dilation, groups, direct } = &self.settings;
        let padding = match padding {
            ConvPadding::Sides(sides) => Padding::Sides(per_axis(sides)?),
            ConvPadding::Same => Padding::Same,
            ConvPadding::Causal => Padding::Causal,
        };
        let (stride, dilation) = (per_axis(stride)?, per_axis(dilation)?);
        let (options, weight) =
            (ConvOptions::<D> { stride, padding, dilation, groups: *groups }, self.weight.shape());
        let (params, shape) = match &self.output_padding {
            None => ParamsConv::new(input, weight, &options).map(|p| (p, p.output_shape()))?,
            Some(extra) => ParamsConv::transposed(input, weight, &options, per_axis(extra)?)
                .map(|p| (p, p.input_shape()))?,
        };
        let algorithm = if *direct { ConvAlgorithm::Direct } else { conv_algorithm() };
        Ok((params.with_algorithm(algorithm).planar(), shape))
    }
}
