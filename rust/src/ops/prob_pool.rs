//! Probabilistic max pooling: noise decides the winner of each window, and leaves its value alone.

use super::pool::{max_pool, max_pool_grad};
use super::{check, pointwise};
use crate::backend::{Distribution, Pointwise};
use crate::base::{DType, ParamsPool, PoolOptions, Result, Tuple, ensure};
use crate::storage::{Array, Generator, Out, kernel, launch_as_stored};
use crate::tensor::{Op, Step, Tensor};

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
        let options =
            PoolOptions { kernel, stride, padding: [0; 2], dilation: [1; 2], ceil_mode: false };
        let array = self.array();
        let params = ParamsPool::sliding(OP, array.shape(), &options)?;
        check::float(OP, &array)?;
        if let Some(draws) = draws.map(Self::array) {
            ensure!(
                draws.shape() == array.shape(),
                Value,
                "{OP}: the noise must have the input's shape {}, but has {}",
                Tuple(array.shape()),
                Tuple(draws.shape())
            );
            check::same_or_widened(OP, &array, "noise", &draws)?;
        }
        self.batched(4, |input| {
            let input = input.channels_last()?;
            let (_, winners) = max_pool(OP, params, &keys(&input.detach(), noise, draws)?, true)?;
            let winners = winners.expect("the winners were asked for");
            let output = values_at(&input.array(), &winners)?;
            Ok(Step::new(Op::Untraced(OP), [&input]).holding_memory().finish(output, move |back| {
                back.each(|_| max_pool_grad(params, back.grad(), &winners, None))
            }))
        })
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
        return pointwise(of_draws, &[values.into(), (&draws.detach()).into()]);
    }
    // Half a step above 0, so that the interval is open at both ends.
    let low = 0.5f64.powi(if values.dtype() == DType::F32 { 25 } else { 54 });
    let (shape, open) = (values.shape(), Distribution::Uniform { low, high: 1.0 });
    let pixels = [0, 2, 3, 1].map(|axis| shape[axis]);
    let uniforms =
        Tensor::random(open, &pixels, values.dtype(), values.device(), Generator::global())?;
    pointwise(of_uniforms, &[values.into(), (&uniforms.permute(&[0, 3, 1, 2])?).into()])
}

/// Both are channels last, and so is the result.
fn values_at(input: &Array, winners: &Array) -> Result<Array> {
    let output = winners.empty_like(input.dtype())?;
    let [source, positions, target] = [input, winners, &output].map(|maps| {
        let (pixels, shape) = (maps.layout().permute(&[0, 2, 3, 1]), maps.shape());
        let rows = pixels.reshape(&[shape[0], shape[2] * shape[3], shape[1]]);
        maps.with_layout(rows.expect("the maps are channels last"))
    });
    launch_as_stored(OP, (&source, &positions, Out(&target)), |backend, (x, index, y)| {
        kernel!(backend.gather(x, 1, index, y))
    })?;
    Ok(output)
}
