//! The arguments of kernels that take more than views.

use serde::{Deserialize, Serialize};

use super::{Pointwise, View, ViewMut};
use crate::base::{Error, error};

/// How the elements along some axes become one. `Max` and `Min` give NaN if there is one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Reduction {
    /// The sum.
    Sum,
    /// The sum of squares.
    SumSquares,
    /// The product.
    Prod,
    /// The largest.
    Max,
    /// The smallest.
    Min,
}

/// The three tensors of `Σ output * weight * input`. A pass gets two, and gives the third's factor.
#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Input,
    Output,
    Weight,
}

impl Role {
    /// The other two, in the order in which the kernels take them.
    pub fn sources(self) -> [Self; 2] {
        match self {
            Self::Input => [Self::Output, Self::Weight],
            Self::Output => [Self::Input, Self::Weight],
            Self::Weight => [Self::Input, Self::Output],
        }
    }
}

/// What `gather` and `scatter` report for an index outside `0..size`.
pub fn index_error(index: i64, axis: usize, size: usize) -> Error {
    error!(Index, "index {index} is out of range for dimension {axis} of size {size}")
}

/// Dropout zeroes element `i` if word `i` of the key's stream is below this, whatever the dtype.
pub fn dropout_threshold(p: f64) -> u32 {
    (p * 2f64.powi(32)).round() as u32
}

/// What to draw random numbers from.
///
/// Every backend makes the same use of the same bits. Word `i` of a key's stream is word `i % 4`
/// of Philox block `i / 4`. Element `i` in memory of a float32 output takes word `i`, whose top 24
/// bits are a fraction `u`. A wider element takes words `2i` (low) and `2i + 1` (high) as one
/// number `n`, whose top 53 bits are `u`. Arithmetic is in the output's dtype.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Distribution {
    /// Floats in `[low, high)`: `low + u * (high - low)`, or `low` if that rounds to `high`.
    Uniform { low: f64, high: f64 },
    /// Floats from a Gaussian. With `r = std * sqrt(-2 ln(1 - u[2j]))` and `a = 2π u[2j + 1]`,
    /// elements `2j` and `2j + 1` are `mean + r cos(a)` and `mean + r sin(a)`.
    Normal { mean: f64, std: f64 },
    /// `int64` in `low..high`, which is not empty: `low + (n * (high - low) >> 64)`.
    Integer { low: i64, high: i64 },
}

/// What an average pool divides a window's sum by.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Divisor {
    /// The number of its elements inside the input.
    Inside,
    /// The number inside the padded input.
    Padded,
    /// This number, which is not 0.
    Fixed(i64),
}

/// Per channel, `y = (x - mean) * inv_std * weight + bias`.
#[derive(Clone, Copy)]
pub struct Normalization<'a> {
    pub mean: View<'a>,
    pub inv_std: View<'a>,
    pub weight: Option<View<'a>>,
    pub bias: Option<View<'a>>,
}

/// An activation that keeps values in a range: ReLU and its kin. NaN passes through, and a value
/// at or beyond a bound has no gradient.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Bounds {
    pub low: f64,
    /// Above `low`.
    pub high: Option<f64>,
}

/// An elementwise function that a batch norm's kernels apply themselves. The CPU's take only those
/// that have `bounds`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Activation {
    pub op: Pointwise,
    /// It takes the gradient, the input of `op` and the numbers.
    pub gradient: Pointwise,
    /// The operands after the first, as far as `op` has any.
    pub numbers: [f64; 2],
}

impl Activation {
    pub fn new(op: Pointwise, numbers: [f64; 2]) -> Option<Self> {
        let gradient = match op {
            Pointwise::Relu => Pointwise::ReluGrad,
            Pointwise::Hardtanh if numbers[0] < numbers[1] => Pointwise::HardtanhGrad,
            Pointwise::LeakyRelu => Pointwise::LeakyReluGrad,
            Pointwise::Silu => Pointwise::SiluGrad,
            Pointwise::Hardswish => Pointwise::HardswishGrad,
            _ => return None,
        };
        Some(Self { op, gradient, numbers })
    }

    /// If it is a clamp, whose gradient can also be found from its output.
    pub fn bounds(self) -> Option<Bounds> {
        match (self.op, self.numbers) {
            (Pointwise::Relu, _) => Some(Bounds { low: 0.0, high: None }),
            (Pointwise::Hardtanh, [low, high]) => Some(Bounds { low, high: Some(high) }),
            _ => None,
        }
    }
}

/// Moving averages: `new = old + momentum * (batch - old)`, with the unbiased variance.
pub struct RunningStatistics<'a> {
    pub mean: ViewMut<'a>,
    pub variance: ViewMut<'a>,
    pub momentum: f64,
}

/// A sparse matrix by rows. Output `i` is the sum of `weights[t] * input[sources[t]]` for `t` from
/// `starts[i]` up to `starts[i + 1]`. The weights have the dtype that is computed in, and the others
/// are `I64`.
#[derive(Clone, Copy)]
pub struct Taps<'a> {
    pub starts: View<'a>,
    pub sources: View<'a>,
    pub weights: View<'a>,
    /// The first and the end of some outputs that are known to be copies of neighbouring inputs.
    pub copies: [usize; 2],
}

/// The results of a norm's backward pass.
pub struct NormGradients<'a> {
    pub input: Option<ViewMut<'a>>,
    pub weight: ViewMut<'a>,
    pub bias: ViewMut<'a>,
}

/// The settings of stochastic gradient descent, with PyTorch's meanings.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct SgdOptions {
    /// The learning rate.
    pub lr: f64,
    /// How much of the velocity survives a step.
    pub momentum: f64,
    /// How much of the gradient is kept out of the velocity.
    pub dampening: f64,
    /// Adds this multiple of the parameter to its gradient.
    pub weight_decay: f64,
    /// Steps along the gradient plus the decayed velocity.
    pub nesterov: bool,
    /// Climbs instead of descending.
    pub maximize: bool,
}

/// One parameter of an SGD step.
pub struct SgdSlot<'a> {
    pub parameter: ViewMut<'a>,
    pub gradient: View<'a>,
    /// Present if there is momentum.
    pub velocity: Option<ViewMut<'a>>,
    /// The velocity holds nothing yet, and starts as the gradient.
    pub first: bool,
}

/// The settings of Adam and AdamW, with PyTorch's meanings.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AdamOptions {
    /// The learning rate.
    pub lr: f64,
    /// The decay rates of the gradient's mean and of its mean square.
    pub betas: [f64; 2],
    /// Added to the root of the mean square.
    pub eps: f64,
    /// The strength of the pull towards zero.
    pub weight_decay: f64,
    /// Shrinks the parameter itself, as AdamW does, instead of adding to its gradient.
    pub decoupled: bool,
    /// Divides by the largest mean square so far.
    pub amsgrad: bool,
    /// Climbs instead of descending.
    pub maximize: bool,
}

impl AdamOptions {
    /// The factor on the parameter, and the multiple of it that is added to the gradient.
    pub(crate) fn decay(&self) -> (f64, f64) {
        if self.decoupled {
            (1.0 - self.lr * self.weight_decay, 0.0)
        } else {
            (1.0, self.weight_decay)
        }
    }

    /// What makes up for averages that start at 0: the step size, and the factor on the root of
    /// the mean square.
    pub(crate) fn corrections(&self, step: u64) -> [f64; 2] {
        let [first, second] = self.betas.map(|beta| 1.0 - beta.powf(step as f64));
        [self.lr / first, 1.0 / second.sqrt()]
    }
}

impl Default for AdamOptions {
    fn default() -> Self {
        Self {
            lr: 1e-3,
            betas: [0.9, 0.999],
            eps: 1e-8,
            weight_decay: 0.0,
            decoupled: false,
            amsgrad: false,
            maximize: false,
        }
    }
}

/// One parameter of an Adam step.
pub struct AdamSlot<'a> {
    pub parameter: ViewMut<'a>,
    pub gradient: View<'a>,
    pub mean: ViewMut<'a>,
    pub mean_square: ViewMut<'a>,
    /// Present with `amsgrad`.
    pub max_mean_square: Option<ViewMut<'a>>,
    /// The number of this step, from 1.
    pub step: u64,
}

/// `x * (offset + scale * Σ x²)^-power` over dense images `[height][width][inner]`, where the sum
/// runs over a square of `size` pixels a side. Channels are neighbours in an image of height 1.
#[derive(Clone, Copy, Debug)]
pub struct ResponseNorm {
    pub height: usize,
    pub width: usize,
    pub inner: usize,
    pub size: usize,
    /// Whether the windows are fixed runs of `size`. Then `height` and `inner` are 1.
    pub blocked: bool,
    pub offset: f64,
    pub scale: f64,
    pub power: f64,
}

impl ResponseNorm {
    /// How far a sliding window reaches back and ahead along a side of this length.
    pub fn reach(&self, side: usize) -> [usize; 2] {
        [self.size / 2, (self.size - 1) / 2].map(|reach| reach.min(side - 1))
    }
}

/// A discrete Fourier transform, without any division by its length.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Transform {
    /// From complex samples to all their frequencies.
    Forward,
    /// The same with the other sign in the exponent.
    Inverse,
    /// From real samples to the frequencies from zero to half the rate.
    FromReal,
    /// The real part of `Inverse`, where those are the only frequencies.
    ToReal,
}
