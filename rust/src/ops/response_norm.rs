//! Response normalisation: each value is damped by the squares of its neighbours.

use super::pointwise;
use super::prelude::*;
use crate::backend::{Pointwise, ResponseNorm};
use crate::storage::launch_widened;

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
        apply(ResponseNormOp { options: *options, norm: None }, &[self.into()])
    }
}

/// Normalises its input or, given the gradient of that result too, finds the input's.
#[derive(Clone)]
struct ResponseNormOp {
    options: ResponseNormOptions,
    norm: Option<ResponseNorm>,
}

impl Operator for ResponseNormOp {
    fn name(&self) -> &str {
        OP
    }

    fn infer(&mut self, inputs: &Inputs<&Spec>) -> Result<Outputs> {
        let ResponseNormOptions { neighbourhood, size, offset, scale, power } = self.options;
        let (input, blocked) = (inputs.get(0)?, neighbourhood == Neighbourhood::Blocks);
        check::float(OP, input)?;
        ensure!(size > 0, Value, "{OP}: the size must be at least 1");
        let [height, width, inner] = match (neighbourhood, input.shape()) {
            (Neighbourhood::Map, &[_, channels, height, width]) => [height, width, channels],
            (Neighbourhood::Channels | Neighbourhood::Blocks, &[_, channels, ..]) => {
                [1, channels, 1]
            }
            (_, shape) => {
                bail!(
                    Value,
                    "{OP}: expected a batch of maps (N, C, H, W), but got shape {}",
                    Tuple(shape)
                )
            }
        };
        inputs
            .optional(1)
            .map_or(Ok(()), |grad| check::same_spec(OP, grad, input.shape(), input))?;
        self.norm =
            Some(ResponseNorm { height, width, inner, size, blocked, offset, scale, power });
        new_output(input.sibling(input.shape(), &Layout::innermost(1, input.rank()))?)
    }

    fn arrange(&self, inputs: &mut Inputs<Array>) -> Result<()> {
        let order = Layout::innermost(1, inputs.get(0)?.rank());
        (0..2).try_for_each(|input| inputs.arrange(input, &order))
    }

    fn save(&self, saving: &mut Saving) {
        saving.input(0, &[0]);
    }

    fn run(&self, inputs: &Inputs<Array>, outputs: &[Array]) -> Result<()> {
        let (norm, args) = (
            self.norm.expect("infer has run"),
            (inputs.get(0)?, inputs.optional(1), Out(&outputs[0])),
        );
        launch_widened(OP, args, |backend, (x, dy, result)| {
            kernel!(backend.response_norm(&norm, x, dy, result))
        })
    }

    fn gradient(&self, back: &Backward) -> Result<Gradients> {
        if is_grad_enabled() {
            return back.through_decomposition();
        }
        back.each(|_| apply(self.clone(), &[(&back.input(0)?).into(), back.grad().into()]))
    }

    fn decompose(&self, inputs: &Inputs<Tensor>) -> Result<Results> {
        ensure!(inputs.args.len() == 1, Unsupported, "{OP}: its gradient needs its kernel");
        one(inputs.get(0)?.in_widened(|input| damped(input, &self.options)))
    }

    fn nominal_order(&self) -> NominalOrder {
        NominalOrder::LikeImages
    }
}

fn damped(input: &Tensor, options: &ResponseNormOptions) -> Result<Tensor> {
    let (size, mut sums) = (options.size, input.square()?);
    let axes: &[isize] = if options.neighbourhood == Neighbourhood::Map { &[2, 3] } else { &[1] };
    for &axis in axes {
        let last = sums.transpose(axis, -1)?;
        let summed = if options.neighbourhood == Neighbourhood::Blocks {
            let channels = input.sizes()[1]
                .pin("response_norm cuts the channels into blocks")
                .to_i64() as usize;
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
