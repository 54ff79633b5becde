//! Discrete Fourier transforms along the last axis.

use std::f64::consts::TAU;

use super::prelude::*;
use crate::backend::Transform;
use crate::base::{Recent, tabulate};
use crate::storage::Backend;

/// Takes the real parts and, unless the samples are real, the imaginary ones. A complex result has
/// the two along a new first axis.
#[derive(Clone, Serialize, Deserialize)]
pub struct Fourier {
    /// Which transform.
    pub transform: Transform,
    /// The samples of a signal.
    pub length: Size,
    /// Whether the frequencies of a real signal that have a mirror image count twice.
    pub mirrored: bool,
}

impl Fourier {
    fn samples(&self) -> Result<usize> {
        self.length.count(self.name(), "the length")
    }

    /// The last sizes of the input and of the output.
    fn widths(&self, samples: usize) -> [usize; 2] {
        let of = |halved| if self.transform == halved { samples / 2 + 1 } else { samples };
        [of(Transform::ToReal), of(Transform::FromReal)]
    }

    /// Doubles the frequencies that count twice.
    fn weighted(&self, frequencies: Tensor, samples: usize) -> Result<Tensor> {
        if !self.mirrored || samples < 3 {
            return Ok(frequencies);
        }
        let mirrored = frequencies.narrow(-1, 1, samples.div_ceil(2) - 1)?;
        frequencies.add(&mirrored.pad(&[[1, samples.is_multiple_of(2).into()]], 0)?)
    }
}

impl Operator for Fourier {
    fn name(&self) -> &str {
        "fft"
    }

    fn infer(&mut self, inputs: &Inputs<&Spec>) -> Result<Outputs> {
        let (real, samples) = (*inputs.get(0)?, self.samples()?);
        check::float(self.name(), real)?;
        ensure!(samples > 0, Value, "fft: a signal needs at least one sample");
        let [from, to] = self.widths(samples);
        ensure!(
            real.shape().last() == Some(&from),
            Value,
            "fft: the last size must be {from}, but the shape is {}",
            Tuple(real.shape())
        );
        let imaginary = inputs.optional(1).map(|part| (part.shape(), part.dtype));
        ensure!(
            imaginary
                == (self.transform != Transform::FromReal).then_some((real.shape(), real.dtype)),
            Value,
            "fft: the imaginary parts do not go with the real ones"
        );
        let parts: &[usize] = if self.transform == Transform::ToReal { &[] } else { &[2] };
        let shape = [parts, &real.shape()[..real.rank() - 1], &[to]].concat();
        new_output(Spec { layout: Layout::contiguous(&shape)?, ..*real })
    }

    fn has_kernel(&self, inputs: &Inputs<&Spec>) -> bool {
        inputs.tensors().all(|part| part.device == Device::Cpu)
    }

    fn arrange(&self, inputs: &mut Inputs<Array>) -> Result<()> {
        let order: Dims = (0..inputs.get(0)?.rank()).collect();
        (0..inputs.tensors().count()).try_for_each(|part| inputs.arrange(part, &order))
    }

    fn run(&self, inputs: &Inputs<Array>, outputs: &[Array]) -> Result<()> {
        let settings = (self.transform, self.samples()?, self.mirrored);
        let args = (inputs.get(0)?, inputs.optional(1), Out(&outputs[0]));
        launch(self.name(), args, |backend, (real, imaginary, output)| match backend {
            Backend::Cpu(cpu) => cpu.fourier(settings, [Some(real), imaginary], output),
            Backend::Cuda(_) => unreachable!("a GPU runs the decomposition"),
        })
    }

    fn gradient(&self, back: &Backward) -> Result<Gradients> {
        let transform = match self.transform {
            Transform::Forward => Transform::Inverse,
            Transform::Inverse => Transform::Forward,
            Transform::FromReal => Transform::ToReal,
            Transform::ToReal => Transform::FromReal,
        };
        let parts = |whole: &Tensor, transform| -> Result<[Option<Tensor>; 2]> {
            Ok(match transform {
                Transform::ToReal => [Some(whole.clone()), None],
                _ => [Some(whole.select(0, 0)?), Some(whole.select(0, 1)?)],
            })
        };
        let [real, imaginary] = parts(back.grad(), self.transform)?;
        let transposed = Self { transform, length: self.samples()?.into(), ..*self };
        let result = apply(transposed, &[real.as_ref().into(), imaginary.as_ref().into()])?;
        Ok(parts(&result, transform)?.into_iter().collect())
    }

    fn decompose(&self, inputs: &Inputs<Tensor>) -> Result<Results> {
        self.length.pin("a Fourier transform by matrices needs a fixed length");
        let samples = self.samples()?;
        let [from, to] = self.widths(samples).map(|width| width as isize);
        let (real, imaginary) = (inputs.get(0)?.clone(), inputs.optional(1).cloned());
        // Exchanging the parts before and after turns the transform into its inverse.
        one(match (self.transform, imaginary) {
            (Transform::ToReal, Some(imaginary)) => {
                let all = |part| self.weighted(part, samples)?.pad(&[[0, to - from]], 0);
                let [_, real] = by_matrices(all(imaginary)?, Some(all(real)?), samples)?;
                Ok(real)
            }
            (Transform::Inverse, Some(imaginary)) => {
                let [imaginary, real] = by_matrices(imaginary, Some(real), samples)?;
                Tensor::stack(&[real, imaginary], 0)
            }
            (Transform::FromReal, _) => {
                let all = Tensor::stack(&by_matrices(real, None, samples)?, 0)?;
                self.weighted(all.narrow(-1, 0, to as usize)?, samples)
            }
            (_, imaginary) => Tensor::stack(&by_matrices(real, imaginary, samples)?, 0),
        })
    }

    fn sizes(&mut self) -> Vec<&mut Size> {
        vec![&mut self.length]
    }
}

/// One step of Cooley and Tukey's method: with `samples = outer * inner`, two matrix products that
/// cost `outer + inner` for each sample.
fn by_matrices(real: Tensor, imaginary: Option<Tensor>, samples: usize) -> Result<[Tensor; 2]> {
    let outer = (1..=samples.isqrt()).rfind(|&outer| samples.is_multiple_of(outer)).unwrap_or(1);
    let (inner, sizes) = (samples / outer, real.sizes());
    let ending = |last: &[usize]| [&sizes[..sizes.len() - 1], &Size::each(last)].concat().into();
    let twiddles = |shape, period| twiddles(shape, period, real.dtype(), real.device());
    let crosswise = |part: &Tensor| part.reshape_to(ending(&[outer, inner]))?.transpose(-1, -2);
    let product = |x: &Tensor, matrix: &Tensor| x.linear(matrix, None);

    let (first, second) = (crosswise(&real)?, imaginary.as_ref().map(crosswise).transpose()?);
    let [a, b] = times(&first, second.as_ref(), twiddles([outer; 2], outer)?, product)?;
    let [a, b] = times(&a, Some(&b), twiddles([inner, outer], samples)?, |x, wave| x.mul(wave))?;
    let (a, b) = (a.transpose(-1, -2)?, b.transpose(-1, -2)?);
    let [a, b] = times(&a, Some(&b), twiddles([inner; 2], inner)?, product)?;
    let flat = |part: Tensor| part.transpose(-1, -2)?.reshape_to(ending(&[samples]));
    Ok([flat(a)?, flat(b)?])
}

/// A product of complex values, from that of real ones.
fn times(
    real: &Tensor,
    imaginary: Option<&Tensor>,
    [cos, sin]: [Tensor; 2],
    product: impl Fn(&Tensor, &Tensor) -> Result<Tensor>,
) -> Result<[Tensor; 2]> {
    let (a, b) = (product(real, &cos)?, product(real, &sin)?);
    let Some(imaginary) = imaginary else { return Ok([a, b]) };
    Ok([a.sub(&product(imaginary, &sin)?)?, b.add(&product(imaginary, &cos)?)?])
}

/// The two parts of `exp(-2 pi i * row * column / period)`.
fn twiddles(shape: [usize; 2], period: usize, dtype: DType, device: Device) -> Result<[Tensor; 2]> {
    type Key = ([usize; 2], usize, DType, Device);
    static RECENT: Recent<Key, [Array; 2]> = Recent::new();
    let [rows, columns] = shape;
    let part = |function: fn(f64) -> f64| {
        let angle =
            |at: usize| -TAU * ((at / columns) * (at % columns) % period) as f64 / period as f64;
        let values = tabulate(rows * columns, |at| function(angle(at)))?;
        Array::from_values(&values, Layout::contiguous(&shape)?)?.converted(dtype, device)
    };
    let make = || Ok(([part(f64::cos)?, part(f64::sin)?], 2 * rows * columns * dtype.size()));
    Ok(RECENT.get_or_make((shape, period, dtype, device), make)?.map(Tensor::from))
}
