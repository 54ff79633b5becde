//! Probabilistic max pooling: noise decides the winner of each window, and leaves its value alone.

use super::index::gather;
use super::pointwise;
use super::pool::{Geometry, Windows};
use super::pool_grad::MaxPoolGrad;
use super::prelude::*;
use crate::backend::{Distribution, Pointwise};
use crate::base::PoolOptions;
use crate::storage::Generator;

const OP: &str = "prob_max_pool2d";

/// How noise and values make the keys of which the largest wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PoolNoise {
    /// `x + G` with Gumbel noise, so that the odds are the window's softmax.
    Gumbel,
    /// `x * E` with exponential noise.
    Exponential,
}

impl Tensor {
    /// The value at a random position in each window of `(N, C, H, W)` or `(C, H, W)`.
    ///
    /// There is one draw for each element, from `draws` or else from the global generator.
    pub fn prob_max_pool2d(
        &self,
        kernel: [usize; 2],
        stride: [usize; 2],
        noise: PoolNoise,
        draws: Option<&Self>,
    ) -> Result<Self> {
        let options = PoolOptions { stride, ..PoolOptions::new(kernel) };
        let (input, draws) = (self.snapshot(true), draws.map(Self::detach));
        let array = input.array();
        let geometry = Windows::from(&options).geometry(OP, &array)?;
        if let Some(draws) = draws.as_ref().map(Self::array) {
            ensure!(
                draws.shape() == array.shape(),
                Value,
                "{OP}: the noise must have the input's shape {}, but has {}",
                Tuple(array.shape()),
                Tuple(draws.shape())
            );
            check::same_or_widened(OP, &array, "noise", &draws)?;
        }
        let keys = keys(&input.detach(), noise, draws.as_ref())?;
        apply(PoolByKeys(geometry), &[(&input).into(), (&keys).into()])
    }
}

/// The values of the first input where the second is largest. It saves those positions.
#[derive(Clone)]
struct PoolByKeys(Geometry);

impl Operator for PoolByKeys {
    fn name(&self) -> &str {
        OP
    }

    fn infer(&mut self, inputs: &Inputs<&Spec>) -> Result<Outputs> {
        inputs
            .tensors()
            .try_for_each(|maps| check::same_spec(OP, maps, &self.0.shape(false), maps))?;
        let values = self.0.maps(true, inputs.get(0)?)?;
        Ok(smallvec![Output::New(values.clone()), Output::Saved(values.of(DType::I64))])
    }

    fn arrange(&self, inputs: &mut Inputs<Array>) -> Result<()> {
        (0..2).try_for_each(|input| inputs.arrange(input, &self.0.order()))
    }

    fn run(&self, inputs: &Inputs<Array>, outputs: &[Array]) -> Result<()> {
        let keys = inputs.get(1)?;
        self.0.maxima(OP, keys, &Array::allocate(self.0.maps(true, keys)?)?, Some(&outputs[1]))?;
        let [source, positions, target] = [inputs.get(0)?, &outputs[1], &outputs[0]].map(|maps| {
            let maps = check::batched(maps, 2);
            let (pixels, shape) = (maps.layout.permute(&[0, 2, 3, 1]), maps.shape());
            maps.with_layout(pixels).reshaped(&[shape[0], shape[2] * shape[3], shape[1]])
        });
        gather(&source?, 1, &positions?, &target?)
    }

    fn gradient(&self, back: &Backward) -> Result<Gradients> {
        back.each(|_| MaxPoolGrad::gradient_of(self.0, back, None))
    }
}

fn keys(values: &Tensor, noise: PoolNoise, draws: Option<&Tensor>) -> Result<Tensor> {
    let (of_draws, of_uniforms) = match noise {
        PoolNoise::Gumbel => (Pointwise::Add, Pointwise::GumbelKey),
        PoolNoise::Exponential => (Pointwise::Mul, Pointwise::ExponentialKey),
    };
    // Keys of 8 bits would often tie, which favours the first.
    let values = &values.to_dtype(values.dtype().widened())?;
    if let Some(draws) = draws {
        return pointwise(of_draws, &[values.into(), draws.into()]);
    }
    // Half a step above 0, so that the interval is open at both ends.
    let low = 0.5f64.powi(if values.dtype() == DType::F32 { 25 } else { 54 });
    let (shape, open) = (values.shape(), Distribution::Uniform { low, high: 1.0 });
    let order = Layout::innermost(shape.len() - 3, shape.len());
    let pixels: Dims = order.iter().map(|&axis| shape[axis]).collect();
    let uniforms =
        Tensor::random(open, &pixels, values.dtype(), values.device(), Generator::global())?;
    let uniforms = uniforms.transpose(-1, -2)?.transpose(-2, -3)?;
    pointwise(of_uniforms, &[values.into(), (&uniforms).into()])
}
