//! Random tensors and dropout. The same seed gives the same values on any device.

use super::check;
use crate::backend::Distribution;
use crate::base::{Bf16, DType, Device, Dims, Layout, RandomKey, Result, ensure};
use crate::storage::{Array, Generator, Out, kernel, launch};
use crate::tensor::{Op, Step, Tensor};

impl Tensor {
    /// A tensor of independent draws.
    pub fn random(
        distribution: Distribution,
        shape: &[usize],
        dtype: DType,
        device: Device,
        generator: &Generator,
    ) -> Result<Self> {
        let drawn = drawn_dtype(distribution, dtype)?;
        let output = Array::empty(Layout::contiguous(shape)?, drawn, device)?;
        let key = generator.next_key(device)?;
        launch("random", Out(&output), |backend, y| kernel!(backend.random(distribution, key, y)))?;
        let draws = Step::new::<&Self>(Op::Random, []).finish_constant(output);
        if let (Distribution::Uniform { low, high }, DType::BF16) = (distribution, dtype) {
            // Rounding must not carry a draw out of the range.
            let first = -Bf16::floor(-low as f32).widen();
            let last = Bf16::floor((high as f32).next_down()).widen();
            if first <= last {
                return draws.clamp(first, last)?.to_dtype(dtype);
            }
        }
        draws.to_dtype(dtype)
    }

    /// Overwrites its values with independent draws.
    pub fn randomize(&self, distribution: Distribution, generator: &Generator) -> Result<()> {
        self.copy_from(&Self::random(
            distribution,
            &self.shape(),
            self.dtype(),
            self.device(),
            generator,
        )?)
    }

    /// The numbers below `count` in a random order.
    pub fn randperm(count: usize, device: Device, generator: &Generator) -> Result<Self> {
        let any = Distribution::Integer { low: 0, high: i64::MAX };
        Self::random(any, &[count], DType::I64, device, generator)?.argsort(0, false)
    }

    /// Zeroes each element with probability `p`, and scales the rest to keep the expected value.
    pub fn dropout(&self, p: f64) -> Result<Self> {
        ensure!((0.0..=1.0).contains(&p), Value, "dropout: the probability {p} is not from 0 to 1");
        let input = self.array();
        check::float("dropout", &input)?;
        match p {
            0.0 => Ok(self.clone()),
            1.0 => self.mul(0),
            _ => self.masked(
                p,
                Generator::global().next_key(input.device())?,
                input.layout().order(),
            ),
        }
    }

    /// The gradient draws the same mask again, which is cheaper than keeping it.
    fn masked(&self, p: f64, key: RandomKey, order: Dims) -> Result<Self> {
        let input = self.array().arranged(&order)?;
        let output = input.sibling(input.shape(), &order)?;
        launch("dropout", (&input, Out(&output)), |backend, (x, y)| {
            kernel!(backend.dropout(p, key, x, y))
        })?;
        Ok(Step::new(Op::Dropout, [self])
            .finish(output, move |back| back.each(|_| back.grad().masked(p, key, order.clone()))))
    }
}

/// Checks a distribution, and gives the dtype that its kernel draws in.
fn drawn_dtype(distribution: Distribution, dtype: DType) -> Result<DType> {
    let op = match distribution {
        Distribution::Uniform { low, high } => {
            let largest = if dtype == DType::F64 { f64::MAX } else { f32::MAX.into() };
            ensure!(
                low <= high && [low, high, high - low].iter().all(|end| end.abs() <= largest),
                Value,
                "uniform: {low} to {high} is not a range that {dtype} can hold"
            );
            "uniform"
        }
        Distribution::Normal { std, .. } => {
            ensure!(std >= 0.0, Value, "normal: the standard deviation {std} must not be negative");
            "normal"
        }
        Distribution::Integer { low, high } => {
            ensure!(low < high, Value, "randint: there is no integer from {low} to below {high}");
            let limit = if dtype == DType::Bool { 2 } else { 256 };
            ensure!(
                dtype.size() > 1 || (low >= 0 && high <= limit),
                Value,
                "randint: {low} to below {high} does not fit {dtype}"
            );
            return Ok(DType::I64);
        }
    };
    ensure!(dtype.is_float(), Type, "{op}: draws floating-point numbers, not {dtype}");
    Ok(dtype.widened())
}
