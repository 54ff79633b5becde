//! A convolution with weights that never change, and with the ops that follow it fused in.

use std::sync::Arc;

use super::eval::per_axis;
use crate::backend::{ConvFusion, PackedWeights};
use crate::base::{
    ConvAlgorithm, ConvOptions, Dims, Layout, Padding, ParamsConv, ParamsConv2D, Result, bail,
    ensure,
};
use crate::ops::{check, conv_algorithm};
use crate::storage::{Array, Out, launch};
use crate::tensor::{ConvPadding, ConvSettings, Instruction, Tensor};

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
        Ok(Self { settings, output_padding, weight, bias, clamp: None, packed: Arc::default() })
    }

    /// The number of spatial axes.
    pub fn rank(&self) -> usize {
        self.settings.stride.len()
    }

    pub fn name(&self) -> &'static str {
        let names = [["conv1d", "conv2d"], ["conv_transpose1d", "conv_transpose2d"]];
        names[usize::from(self.output_padding.is_some())][self.rank() - 1]
    }

    pub fn run(&self, input: &Array, residual: Option<&Array>) -> Result<Array> {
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
        let mut result = Tensor::from(match weight.is_empty() {
            true => Out(&output).fill_channels(self.bias.as_ref(), 1).map(|()| result)?,
            false => Self { clamp: None, ..self.clone() }.run(input, None)?,
        });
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
            backend.conv_fused(
                params,
                x,
                w,
                ConvFusion { transposed, bias, residual, clamp, packed },
                y,
            )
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
