//! Convolution. A transposed one is the input gradient of its mirror.

use std::cell::Cell;

use super::conv_pass::Pass;
use super::conv_planar::Epilogue;
use super::prelude::*;
use crate::backend::Role;
use crate::base::{ConvAlgorithm, ConvOptions, Padding, ParamsConv};

thread_local!(static ALGORITHM: Cell<ConvAlgorithm> = const { Cell::new(ConvAlgorithm::Auto) });

/// Chooses how this thread's convolutions are computed, and returns the previous choice. Their
/// gradients keep the choice that held in the forward pass.
pub fn set_conv_algorithm(algorithm: ConvAlgorithm) -> ConvAlgorithm {
    ALGORITHM.replace(algorithm)
}

pub fn conv_algorithm() -> ConvAlgorithm {
    ALGORITHM.get()
}

/// [`Padding`] for any number of axes.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ConvPadding {
    Same,
    Causal,
    #[serde(untagged)]
    Sides(SmallVec<[[usize; 2]; 2]>),
}

/// Takes the activations, the weight and perhaps a bias.
#[derive(Clone, Serialize, Deserialize)]
pub struct Conv {
    pub stride: Dims,
    pub padding: ConvPadding,
    pub dilation: Dims,
    pub groups: usize,
    /// Whether the direct algorithm was asked for.
    pub direct: bool,
    /// Present if it is transposed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub output_padding: Option<Dims>,
    #[serde(skip)]
    pass: Option<Pass>,
}

pub(super) fn per_axis<T: Copy, const D: usize>(values: &[T]) -> Result<[T; D]> {
    values.try_into().map_err(|_| error!(Value, "an op has settings for too many axes, or too few"))
}

impl Conv {
    pub fn new<const D: usize>(
        options: &ConvOptions<D>,
        output_padding: Option<[usize; D]>,
    ) -> Self {
        let padding = match options.padding {
            Padding::Sides(sides) => ConvPadding::Sides(SmallVec::from_slice(&sides)),
            Padding::Same => ConvPadding::Same,
            Padding::Causal => ConvPadding::Causal,
        };
        let [stride, dilation] =
            [options.stride, options.dilation].map(|all| Dims::from_slice(&all));
        let (groups, direct) = (options.groups, ALGORITHM.get() == ConvAlgorithm::Direct);
        let output_padding = output_padding.map(|extra| Dims::from_slice(&extra));
        Self { stride, padding, dilation, groups, direct, output_padding, pass: None }
    }

    fn checked<const D: usize>(&self, input: &Spec, weight: &Spec) -> Result<Pass> {
        let padding = match &self.padding {
            ConvPadding::Sides(sides) => Padding::Sides(per_axis(sides)?),
            ConvPadding::Same => Padding::Same,
            ConvPadding::Causal => Padding::Causal,
        };
        let (stride, dilation) = (per_axis(&self.stride)?, per_axis(&self.dilation)?);
        let options = ConvOptions::<D> { stride, padding, dilation, groups: self.groups };
        let (sizes, filters) = (input.shape(), weight.shape());
        let (params, role) = match &self.output_padding {
            None => (ParamsConv::new(sizes, filters, &options)?, Role::Output),
            Some(extra) => {
                (ParamsConv::transposed(sizes, filters, &options, per_axis(extra)?)?, Role::Input)
            }
        };
        let algorithm = if self.direct { ConvAlgorithm::Direct } else { ALGORITHM.get() };
        Ok(Pass::new(self.label(), params.with_algorithm(algorithm), role, input, weight))
    }

    fn pass(&self) -> &Pass {
        self.pass.as_ref().expect("infer has run")
    }

    fn label(&self) -> &'static str {
        let names = [
            ["conv1d", "conv2d", "conv3d"],
            ["conv_transpose1d", "conv_transpose2d", "conv_transpose3d"],
        ];
        names[usize::from(self.output_padding.is_some())][self.stride.len().clamp(1, 3) - 1]
    }

    /// Like `run`, for a weight that never changes, and with what follows the sums.
    pub fn run_with(
        &self,
        sources: [&Array; 2],
        bias: Option<&Array>,
        epilogue: Epilogue,
        output: &Array,
    ) -> Result<()> {
        self.pass().compute(sources, bias, epilogue, Out(output))
    }
}

impl Operator for Conv {
    fn name(&self) -> &str {
        self.label()
    }

    fn infer(&mut self, inputs: &Inputs<&Spec>) -> Result<Outputs> {
        let (op, input, weight) = (self.label(), inputs.get(0)?, inputs.get(1)?);
        let pass = match self.stride.len() {
            1 => self.checked::<1>(input, weight)?,
            2 => self.checked::<2>(input, weight)?,
            _ => self.checked::<3>(input, weight)?,
        };
        check::float(op, input)?;
        check::same_dtype(op, input, "weight", weight)?;
        let pass = self.pass.insert(pass);
        if let Some(bias) = inputs.optional(2) {
            check::per_channel(op, input, "bias", bias, pass.channels())?;
        }
        new_output(pass.result(input)?)
    }

    fn arrange(&self, inputs: &mut Inputs<Array>) -> Result<()> {
        self.pass().arrange(inputs)
    }

    fn save(&self, saving: &mut Saving) {
        self.pass().save(saving);
    }

    fn run(&self, inputs: &Inputs<Array>, outputs: &[Array]) -> Result<()> {
        self.pass().run(inputs, outputs)
    }

    fn gradient(&self, back: &Backward) -> Result<Gradients> {
        self.pass().gradient(back)
    }

    fn nominal_order(&self) -> NominalOrder {
        NominalOrder::LikeImages
    }
}

impl Tensor {
    /// Cross-correlates `(N, C, L)` or `(C, L)` with a weight `(O, C / groups, K)`.
    pub fn conv1d(
        &self,
        weight: &Self,
        bias: Option<&Self>,
        options: &ConvOptions<1>,
    ) -> Result<Self> {
        apply(Conv::new(options, None), &[self.into(), weight.into(), bias.into()])
    }

    /// Cross-correlates `(N, C, H, W)` or `(C, H, W)` with a weight `(O, C / groups, KH, KW)`.
    pub fn conv2d(
        &self,
        weight: &Self,
        bias: Option<&Self>,
        options: &ConvOptions<2>,
    ) -> Result<Self> {
        apply(Conv::new(options, None), &[self.into(), weight.into(), bias.into()])
    }

    /// Cross-correlates `(N, C, D, H, W)` or `(C, D, H, W)` with a weight
    /// `(O, C / groups, KD, KH, KW)`.
    pub fn conv3d(
        &self,
        weight: &Self,
        bias: Option<&Self>,
        options: &ConvOptions<3>,
    ) -> Result<Self> {
        apply(Conv::new(options, None), &[self.into(), weight.into(), bias.into()])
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
        apply(Conv::new(options, Some(output_padding)), &[self.into(), weight.into(), bias.into()])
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
        apply(Conv::new(options, Some(output_padding)), &[self.into(), weight.into(), bias.into()])
    }

    /// The transpose of [`conv3d`](Self::conv3d), with a weight `(C, O / groups, KD, KH, KW)`.
    /// `output_padding` lengthens each axis of the output at its end.
    pub fn conv_transpose3d(
        &self,
        weight: &Self,
        bias: Option<&Self>,
        options: &ConvOptions<3>,
        output_padding: [usize; 3],
    ) -> Result<Self> {
        apply(Conv::new(options, Some(output_padding)), &[self.into(), weight.into(), bias.into()])
    }
}
