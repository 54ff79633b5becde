//! Reductions. Throughout, no axes at all means every axis.

use std::iter::zip;

use super::check;
use crate::backend::Reduction;
use crate::base::{DType, Dims, Layout, Result, Tuple, ensure};
use crate::storage::{Array, Out, kernel, launch_as_stored};
use crate::tensor::{Instruction, Op, Step, Summary, Tensor, trace};

/// The axes of a reduction, and the shapes that follow from them.
#[derive(Clone)]
struct Axes {
    reduced: Dims,
    /// The result's shape with those axes kept at size 1.
    kept_shape: Dims,
    keep: bool,
    /// Elements behind each result.
    count: usize,
    /// Whether the result is only a step, and so is left in the dtype that it was computed in.
    unrounded: bool,
}

impl Axes {
    fn new(op: &str, shape: &[usize], axes: &[isize], keep: bool) -> Result<Self> {
        let reduced = match axes {
            [] => Layout::row_major(shape.len()),
            axes => check::distinct_axes(op, axes, shape.len())?,
        };
        let mut kept_shape = Dims::from_slice(shape);
        let count =
            reduced.iter().map(|&axis| std::mem::replace(&mut kept_shape[axis], 1)).product();
        Ok(Self { reduced, kept_shape, keep, count, unrounded: false })
    }

    fn signed(&self) -> Vec<isize> {
        self.reduced.iter().map(|&axis| axis as isize).collect()
    }

    /// Allocates the result for a kernel to fill, and drops the reduced axes afterwards.
    fn result(
        &self,
        input: &Array,
        dtype: DType,
        fill: impl FnOnce(Out) -> Result<()>,
    ) -> Result<Array> {
        let layout = Layout::dense(&self.kept_shape, &input.layout().order())?;
        let output = Array::empty(layout, dtype, input.device())?;
        fill(Out(&output))?;
        Ok(if self.keep {
            output
        } else {
            output.with_layout(output.layout().without(&self.reduced))
        })
    }

    fn check_not_empty(&self, op: &str, input: &Array) -> Result<()> {
        ensure!(
            self.count > 0,
            Value,
            "{op}: there are no elements along dimensions {} of shape {}",
            Tuple(&self.reduced),
            Tuple(input.shape())
        );
        Ok(())
    }

    fn run(&self, name: &str, op: Reduction, input: &Array) -> Result<Array> {
        let extreme = matches!(op, Reduction::Max | Reduction::Min);
        if extreme {
            self.check_not_empty(name, input)?;
        }
        let dtype = if extreme { input.dtype() } else { input.dtype().max(DType::I64) };
        let dtype = if self.unrounded { dtype.widened() } else { dtype };
        self.result(input, dtype, |output| match self.count {
            0 => output.fill(op == Reduction::Prod),
            _ => launch_as_stored(name, (input, output), |backend, (x, y)| {
                kernel!(backend.reduce(op, x, y))
            }),
        })
    }
}

impl Tensor {
    /// The sum over `axes`, or over all if there are none. `keep` leaves them in at size 1.
    pub fn sum(&self, axes: &[isize], keep: bool) -> Result<Self> {
        self.summarise(Summary::Sum, axes, keep, || self.reduce("sum", Reduction::Sum, axes, keep))
    }

    /// The product, with the arguments of [`sum`](Self::sum).
    pub fn prod(&self, axes: &[isize], keep: bool) -> Result<Self> {
        self.summarise(Summary::Prod, axes, keep, || {
            self.reduce("prod", Reduction::Prod, axes, keep)
        })
    }

    /// The largest element, with the arguments of [`sum`](Self::sum). Ties share the gradient.
    pub fn amax(&self, axes: &[isize], keep: bool) -> Result<Self> {
        self.summarise(Summary::Amax, axes, keep, || {
            self.reduce("amax", Reduction::Max, axes, keep)
        })
    }

    /// The smallest element, with the arguments of [`sum`](Self::sum). Ties share the gradient.
    pub fn amin(&self, axes: &[isize], keep: bool) -> Result<Self> {
        self.summarise(Summary::Amin, axes, keep, || {
            self.reduce("amin", Reduction::Min, axes, keep)
        })
    }

    /// The mean, with the arguments of [`sum`](Self::sum).
    pub fn mean(&self, axes: &[isize], keep: bool) -> Result<Self> {
        let over = self.float_axes("mean", axes, keep)?;
        let count = over.count as f64;
        self.summarise(Summary::Mean, axes, keep, || {
            self.reduce_over("mean", Reduction::Sum, over)?.div(count)?.to_dtype(self.dtype())
        })
    }

    /// The squared distances from the mean, summed and divided by their number less `correction`.
    pub fn var(&self, axes: &[isize], correction: f64, keep: bool) -> Result<Self> {
        let count = self.float_axes("var", axes, keep)?.count;
        let describe = || self.summary(Summary::Var, axes, keep, correction);
        trace::as_one(describe, &[Some(self)], || {
            self.in_widened(|input| {
                let deviations = input.sub(&input.mean(axes, true)?)?;
                let squares = deviations.reduce("var", Reduction::SumSquares, axes, keep)?;
                squares.div((count as f64 - correction).max(0.0))
            })
        })
    }

    /// The Euclidean length, with the arguments of [`sum`](Self::sum). At 0 its gradient is 0.
    pub fn l2_norm(&self, axes: &[isize], keep: bool) -> Result<Self> {
        self.summarise(Summary::Norm, axes, keep, || {
            self.length(self.float_axes("norm", axes, keep)?)
        })
    }

    fn length(&self, axes: Axes) -> Result<Self> {
        let step = Step::new(Op::L2Norm, [self]).keep(0, &[0]).keep_output();
        let norm = Self::from(axes.run("norm", Reduction::SumSquares, &self.array())?).sqrt()?;
        let norm = norm.to_dtype(self.dtype())?;
        Ok(step.finish(norm.array(), move |back| {
            let norm = back.output()?;
            let scale = back.grad().div(&norm.eq(0)?.choose(f64::INFINITY, &norm)?)?;
            back.each(|_| back.input(0)?.mul(&scale.reshaped(&axes.kept_shape)?))
        }))
    }

    /// Whether some element is not zero, with the arguments of [`sum`](Self::sum).
    pub fn any(&self, axes: &[isize], keep: bool) -> Result<Self> {
        self.to_dtype(DType::Bool)?.sum(axes, keep)?.ne(0)
    }

    /// Whether no element is zero, with the arguments of [`sum`](Self::sum).
    pub fn all(&self, axes: &[isize], keep: bool) -> Result<Self> {
        self.eq(0)?.sum(axes, keep)?.eq(0)
    }

    /// The position of the first largest element along an axis, or in row-major order.
    pub fn argmax(&self, axis: Option<isize>, keep: bool) -> Result<Self> {
        self.summarise(Summary::Argmax, axis.as_slice(), keep, || {
            self.arg_extreme("argmax", true, axis, keep)
        })
    }

    /// The position of the first smallest element along an axis, or in row-major order.
    pub fn argmin(&self, axis: Option<isize>, keep: bool) -> Result<Self> {
        self.summarise(Summary::Argmin, axis.as_slice(), keep, || {
            self.arg_extreme("argmin", false, axis, keep)
        })
    }

    /// Undoes a broadcast from `shape`, by summing.
    pub(crate) fn sum_to(&self, shape: &[usize]) -> Result<Self> {
        let present = self.shape();
        let added = present.len() - shape.len();
        let grew = |&axis: &usize| axis < added || shape[axis - added] != present[axis];
        let axes: Vec<_> = (0..present.len()).filter(grew).map(|axis| axis as isize).collect();
        if axes.is_empty() { Ok(self.clone()) } else { self.sum(&axes, true)?.reshaped(shape) }
    }

    /// Runs `body`, which a trace sees as one op.
    fn summarise(
        &self,
        name: Summary,
        axes: &[isize],
        keep: bool,
        body: impl FnOnce() -> Result<Self>,
    ) -> Result<Self> {
        trace::as_one(|| self.summary(name, axes, keep, 0.0), &[Some(self)], body)
    }

    fn summary(&self, name: Summary, axes: &[isize], keep: bool, correction: f64) -> Instruction {
        let axes = Axes::new("", &self.shape(), axes, keep).expect("the op has taken these axes");
        Instruction::Reduce { name, axes: axes.reduced.to_vec(), keep, correction }
    }

    /// For the ops that go on computing with a sum.
    fn float_axes(&self, op: &str, axes: &[isize], keep: bool) -> Result<Axes> {
        let array = self.array();
        check::float(op, &array)?;
        Ok(Axes { unrounded: true, ..Axes::new(op, array.shape(), axes, keep)? })
    }

    fn reduce(&self, name: &str, op: Reduction, axes: &[isize], keep: bool) -> Result<Self> {
        self.reduce_over(name, op, Axes::new(name, &self.shape(), axes, keep)?)
    }

    fn reduce_over(&self, name: &str, op: Reduction, axes: Axes) -> Result<Self> {
        let input = self.array();
        // Another thread may have pointed it at other data since the axes were checked.
        let fits = |(&kept, &size)| kept == 1 || kept == size;
        assert!(
            input.rank() == axes.kept_shape.len() && zip(&axes.kept_shape, input.shape()).all(fits)
        );
        let step = Step::new(Op::Reduce(op), [self]);
        let step = match op {
            Reduction::Sum => step,
            Reduction::SumSquares | Reduction::Prod => step.keep(0, &[0]),
            Reduction::Max | Reduction::Min => step.keep(0, &[0]).keep_output(),
        };
        let (output, dtype) = (axes.run(name, op, &input)?, input.dtype());
        Ok(step.finish(output, move |back| {
            let grad = back.grad().to_dtype(dtype)?.reshaped(&axes.kept_shape)?;
            back.each(|_| match op {
                Reduction::Sum => grad.expanded(back.input_shape(0)),
                Reduction::SumSquares => back.input(0)?.mul(&grad.mul(2)?),
                Reduction::Prod => {
                    back.first_order_only()?;
                    product_of_others(&back.input(0)?, &axes.signed())?.mul(&grad)
                }
                Reduction::Max | Reduction::Min => {
                    let (input, extreme) = (back.input(0)?, back.output()?);
                    let is_nan = input.ne(&input)?;
                    let winners = input.eq(&extreme.reshaped(&axes.kept_shape)?)?.add(&is_nan)?;
                    winners.choose(&grad.div(&winners.sum(&axes.signed(), true)?)?, 0)
                }
            })
        }))
    }

    fn arg_extreme(
        &self,
        name: &str,
        largest: bool,
        axis: Option<isize>,
        keep: bool,
    ) -> Result<Self> {
        let input = self.array();
        let axes = Axes::new(name, input.shape(), axis.as_slice(), keep)?;
        axes.check_not_empty(name, &input)?;
        let &[axis] = &axes.reduced[..] else {
            let position = self.flatten(0, -1)?.arg_extreme(name, largest, Some(0), false)?;
            return if keep { position.reshaped(&axes.kept_shape) } else { Ok(position) };
        };
        let output = axes.result(&input, DType::I64, |output| {
            launch_as_stored(name, (&input, output), |backend, (x, y)| {
                kernel!(backend.arg_extreme(largest, x, axis, y))
            })
        })?;
        Ok(Step::new(Op::ArgExtreme { largest }, [self]).finish_constant(output))
    }
}

/// For each element, the product of the others along `axes`, without dividing by zero.
fn product_of_others(input: &Tensor, axes: &[isize]) -> Result<Tensor> {
    let is_zero = input.eq(0)?;
    let factors = is_zero.choose(1, input)?;
    let no_other_zero = is_zero.sum(axes, true)?.eq(&is_zero)?;
    no_other_zero.choose(&factors.prod(axes, true)?.div(&factors)?, 0)
}
