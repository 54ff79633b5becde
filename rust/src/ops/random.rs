//! Random tensors and dropout. The same seed gives the same values on any device.

use super::prelude::*;
use crate::backend::Distribution;
use crate::base::RandomKey;
use crate::storage::Generator;

/// Independent draws, in the dtype that the kernel draws in.
#[derive(Clone)]
struct Draw {
    distribution: Distribution,
    key: RandomKey,
    result: Spec,
}

impl Operator for Draw {
    fn name(&self) -> &str {
        "random"
    }

    fn infer(&mut self, _: &Inputs<&Spec>) -> Result<Outputs> {
        new_output(self.result.clone())
    }

    fn obstacle(&self) -> Option<String> {
        Some("forward draws random numbers; make them an input".into())
    }

    fn run(&self, _: &Inputs<Array>, outputs: &[Array]) -> Result<()> {
        launch("random", Out(&outputs[0]), |backend, y| {
            kernel!(backend.random(self.distribution, self.key, y))
        })
    }
}

/// Its gradient draws the same mask again, which is cheaper than keeping it.
#[derive(Clone)]
struct Dropout {
    p: f64,
    key: RandomKey,
    /// The mask follows the order in memory, which is that of the first input that it meets.
    order: Option<Dims>,
}

impl Operator for Dropout {
    fn name(&self) -> &str {
        "dropout"
    }

    fn infer(&mut self, inputs: &Inputs<&Spec>) -> Result<Outputs> {
        let input = inputs.get(0)?;
        check::float("dropout", input)?;
        new_output(
            input.sibling(input.shape(), self.order.get_or_insert_with(|| input.layout.order()))?,
        )
    }

    fn obstacle(&self) -> Option<String> {
        Some(check::in_training("dropout"))
    }

    fn arrange(&self, inputs: &mut Inputs<Array>) -> Result<()> {
        inputs.arrange(0, self.order.as_ref().expect("infer has run"))
    }

    fn run(&self, inputs: &Inputs<Array>, outputs: &[Array]) -> Result<()> {
        if postpone(self, inputs, outputs)? {
            return Ok(());
        }
        launch("dropout", (inputs.get(0)?, Out(&outputs[0])), |backend, (x, y)| {
            kernel!(backend.dropout(self.p, self.key, x, y))
        })
    }

    fn gradient(&self, back: &Backward) -> Result<Gradients> {
        back.each(|_| apply(self.clone(), &[back.grad().into()]))
    }

    fn nominal_order(&self) -> NominalOrder {
        NominalOrder::LikeInputs
    }
}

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
        let result = Spec { layout: Layout::contiguous(shape)?, dtype: drawn, device };
        let draws = apply(Draw { distribution, key: generator.next_key(device)?, result }, &[])?;
        if let Distribution::Uniform { low, high } = distribution
            && dtype.is_half()
        {
            // Rounding must not carry a draw out of the range.
            let first = -dtype.floor(-low as f32);
            let last = dtype.floor((high as f32).next_down());
            if first <= last {
                return draws.clamp(first, last)?.to_dtype(dtype);
            }
        }
        draws.to_dtype(dtype)
    }

    /// Overwrites its values with independent draws.
    pub fn randomize(&self, distribution: Distribution, generator: &Generator) -> Result<()> {
        let (shape, dtype, device) = (self.shape(), self.dtype(), self.device());
        self.copy_from(&Self::random(distribution, &shape, dtype, device, generator)?)
    }

    /// The numbers below `count` in a random order.
    pub fn randperm(count: usize, device: Device, generator: &Generator) -> Result<Self> {
        let any = Distribution::Integer { low: 0, high: i64::MAX };
        Self::random(any, &[count], DType::I64, device, generator)?.argsort(0, false)
    }

    /// Zeroes each element with probability `p`, and scales the rest to keep the expected value.
    pub fn dropout(&self, p: f64) -> Result<Self> {
        ensure!((0.0..=1.0).contains(&p), Value, "dropout: the probability {p} is not from 0 to 1");
        check::float("dropout", &self.array())?;
        match p {
            0.0 => Ok(self.clone()),
            1.0 => self.mul(0),
            _ => {
                let key = Generator::global().next_key(self.device())?;
                apply(Dropout { p, key, order: None }, &[self.into()])
            }
        }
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
            ensure!(
                dtype.is_float() || [low, high - 1].iter().all(|end| dtype.range().contains(end)),
                Value,
                "randint: {low} to below {high} does not fit {dtype}"
            );
            return Ok(DType::I64);
        }
    };
    ensure!(dtype.is_float(), Type, "{op}: draws floating-point numbers, not {dtype}");
    Ok(dtype.widened())
}
