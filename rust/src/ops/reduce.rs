//! Reductions. Throughout, no axes at all means every axis.

use super::elementwise;
use super::elementwise::map;
use super::prelude::*;
use super::queued;
use crate::backend::{Pointwise, Reduction};
use crate::storage::{Input, launch_as_stored};

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ReduceOp {
    Sum,
    SumSquares,
    Prod,
    Amax,
    Amin,
    Mean,
    Var,
    Norm,
    Argmax,
    Argmin,
}

/// One number for all the elements along some axes.
#[derive(Clone, Serialize, Deserialize)]
pub struct Reduce {
    pub name: ReduceOp,
    pub axes: SmallVec<[isize; 4]>,
    /// Whether those axes stay, at size 1.
    pub keep: bool,
    /// What a variance takes from the count that it divides by.
    pub correction: f64,
    /// The result with those axes kept.
    #[serde(skip)]
    kept: Option<Layout>,
    /// Elements behind each result.
    #[serde(skip)]
    count: usize,
}

impl Reduce {
    fn kept(&self) -> &Layout {
        self.kept.as_ref().expect("infer has run")
    }

    fn positions(&self, input: &Array, output: &Array) -> Result<()> {
        let (input, axis, output) = match self.axes[..] {
            [axis] => (input.clone(), axis as usize, output.with_layout(self.kept().clone())),
            _ => (input.reshaped(&[self.count])?, 0, output.reshaped(&[1])?),
        };
        launch_as_stored(self.name(), (&input, Out(&output)), |backend, (x, y)| {
            kernel!(backend.arg_extreme(self.name == ReduceOp::Argmax, x, axis, y))
        })
    }

    fn fold(&self, op: Reduction, input: &Array, output: &Array) -> Result<()> {
        if self.count == 0 {
            return Out(output).fill(op == Reduction::Prod);
        }
        launch_as_stored(self.name(), (input, Out(output)), |backend, (x, y)| {
            kernel!(backend.reduce(op, x, y))
        })
    }
}

impl Operator for Reduce {
    fn name(&self) -> &str {
        let names = [
            "sum",
            "sum_squares",
            "prod",
            "amax",
            "amin",
            "mean",
            "var",
            "norm",
            "argmax",
            "argmin",
        ];
        names[self.name as usize]
    }

    fn infer(&mut self, inputs: &Inputs<&Spec>) -> Result<Outputs> {
        use ReduceOp::*;
        let (op, input) = (self.name(), inputs.get(0)?);
        let dtype = match self.name {
            Sum | SumSquares | Prod => input.dtype.max(DType::I64),
            Amax | Amin => input.dtype,
            Mean | Var | Norm => check::float(op, input).map(|()| input.dtype)?,
            Argmax | Argmin => DType::I64,
        };
        let mut axes = check::distinct_axes(op, &self.axes, input.rank())?;
        if self.axes.is_empty() || (matches!(self.name, Argmax | Argmin) && axes.len() > 1) {
            axes = Layout::row_major(input.rank());
        }
        let mut shape = dims_of(input.shape());
        let count = axes.iter().map(|&axis| std::mem::replace(&mut shape[axis], 1)).product();
        ensure!(
            count > 0 || !matches!(self.name, Amax | Amin | Argmax | Argmin),
            Value,
            "{op}: there are no elements along dimensions {} of shape {}",
            Tuple(&axes),
            Tuple(input.shape())
        );
        let kept = Layout::dense(&shape, &input.layout.order())?;
        let layout = if self.keep { kept.clone() } else { kept.without(&axes) };
        (self.axes, self.kept, self.count) =
            (axes.iter().map(|&axis| axis as isize).collect_few(), Some(kept), count);
        new_output(Spec { layout, dtype, device: input.device })
    }

    fn has_kernel(&self, _: &Inputs<&Spec>) -> bool {
        self.name != ReduceOp::Var
    }

    fn save(&self, saving: &mut Saving) {
        match self.name {
            ReduceOp::SumSquares | ReduceOp::Prod => _ = saving.input(0, &[0]),
            ReduceOp::Amax | ReduceOp::Amin | ReduceOp::Norm => saving.input(0, &[0]).output(),
            _ => {}
        }
    }

    fn run(&self, inputs: &Inputs<Array>, outputs: &[Array]) -> Result<()> {
        let (input, output) = (inputs.get(0)?, outputs[0].with_layout(self.kept().clone()));
        if let ReduceOp::Sum | ReduceOp::Mean = self.name {
            let divisor = if self.name == ReduceOp::Mean { self.count } else { 1 };
            if queued::is_on(&output) && !input.is_empty() && queued::sums(input, &output, divisor)?
            {
                return Ok(());
            }
        }
        if postpone(self, inputs, outputs)? {
            return Ok(());
        }
        let (op, last) = match self.name {
            ReduceOp::Argmax | ReduceOp::Argmin => return self.positions(input, &outputs[0]),
            ReduceOp::Sum => return self.fold(Reduction::Sum, input, &output),
            ReduceOp::SumSquares => return self.fold(Reduction::SumSquares, input, &output),
            ReduceOp::Prod => return self.fold(Reduction::Prod, input, &output),
            ReduceOp::Amax => return self.fold(Reduction::Max, input, &output),
            ReduceOp::Amin => return self.fold(Reduction::Min, input, &output),
            ReduceOp::Mean => (Reduction::Sum, Pointwise::Div),
            ReduceOp::Norm | ReduceOp::Var => (Reduction::SumSquares, Pointwise::Sqrt),
        };
        // The sums are only a step, and so are not rounded to 16 bits.
        let sums = match output.dtype {
            dtype if dtype.is_half() => Array::allocate(output.spec().clone().of(DType::F32))?,
            _ => output.clone(),
        };
        self.fold(op, input, &sums)?;
        let (dtype, operands) =
            (sums.dtype, [Input::Array(sums), Input::Scalar((self.count as f64).into())]);
        map(last, dtype, &operands[..last.inputs().len()], Out(&output))
    }

    fn gradient(&self, back: &Backward) -> Result<Gradients> {
        let (axes, kept) = (&self.axes, &self.kept().shape);
        let grad = back.grad().reshaped(kept)?;
        back.each(|_| match self.name {
            ReduceOp::Mean => grad.div(self.count as f64)?.expanded(back.input_shape(0)),
            ReduceOp::SumSquares => back.input(0)?.mul(&grad.mul(2)?),
            ReduceOp::Prod => {
                back.first_order_only()?;
                product_of_others(&back.input(0)?, axes)?.mul(&grad)
            }
            ReduceOp::Amax | ReduceOp::Amin => {
                let (input, extreme) = (back.input(0)?, back.output()?);
                let winners = input.eq(&extreme.reshaped(kept)?)?.add(&input.ne(&input)?)?;
                winners.choose(&grad.div(&winners.sum(axes, true)?)?, 0)
            }
            ReduceOp::Norm => {
                let norm = back.output()?.reshaped(kept)?;
                back.input(0)?.mul(&grad.div(&norm.eq(0)?.choose(f64::INFINITY, &norm)?)?)
            }
            _ => grad.expanded(back.input_shape(0)),
        })
    }

    /// Computes the variance, the only reduction without a kernel.
    fn decompose(&self, inputs: &Inputs<Tensor>) -> Result<Results> {
        let (input, axes) = (inputs.get(0)?, &self.axes);
        let sizes = input.sizes();
        let sizes: Sizes = axes.iter().map(|&axis| sizes[axis as usize].clone()).collect_few();
        let freedom = (Size::product(&sizes) - self.correction).at_least(0.0);
        one(input.in_widened(|input| {
            let deviations = input.sub(&input.mean(axes, true)?)?;
            let squares = deviations.reduce(ReduceOp::SumSquares, axes, self.keep, 0.0)?;
            elementwise(Pointwise::Div, [(&squares).into(), Arg::Number(freedom)])
        }))
    }
}

/// For each element, the product of the others along `axes`, without dividing by zero.
fn product_of_others(input: &Tensor, axes: &[isize]) -> Result<Tensor> {
    let is_zero = input.eq(0)?;
    let factors = is_zero.choose(1, input)?;
    let no_other_zero = is_zero.sum(axes, true)?.eq(&is_zero)?;
    no_other_zero.choose(&factors.prod(axes, true)?.div(&factors)?, 0)
}

macro_rules! reductions {
    ($($(#[$doc:meta])+ $name:ident = $summary:ident;)*) => {
        impl Tensor {$(
            $(#[$doc])+
            pub fn $name(&self, axes: &[isize], keep: bool) -> Result<Self> {
                self.reduce(ReduceOp::$summary, axes, keep, 0.0)
            }
        )*}
    };
}

reductions! {
    /// The sum over `axes`, or over all if there are none. `keep` leaves them in at size 1.
    sum = Sum;
    /// The product, with the arguments of [`sum`](Self::sum).
    prod = Prod;
    /// The largest element, with the arguments of [`sum`](Self::sum). Ties share the gradient.
    amax = Amax;
    /// The smallest element, with the arguments of [`sum`](Self::sum). Ties share the gradient.
    amin = Amin;
    /// The mean, with the arguments of [`sum`](Self::sum).
    mean = Mean;
    /// The Euclidean length, with the arguments of [`sum`](Self::sum). At 0 its gradient is 0.
    l2_norm = Norm;
}

impl Tensor {
    fn reduce(&self, name: ReduceOp, axes: &[isize], keep: bool, correction: f64) -> Result<Self> {
        let op = Reduce {
            name,
            axes: SmallVec::from_slice(axes),
            keep,
            correction,
            kept: None,
            count: 0,
        };
        apply(op, &[self.into()])
    }

    /// The squared distances from the mean, summed and divided by their number less `correction`.
    pub fn var(&self, axes: &[isize], correction: f64, keep: bool) -> Result<Self> {
        self.reduce(ReduceOp::Var, axes, keep, correction)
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
        self.reduce(ReduceOp::Argmax, axis.as_slice(), keep, 0.0)
    }

    /// The position of the first smallest element along an axis, or in row-major order.
    pub fn argmin(&self, axis: Option<isize>, keep: bool) -> Result<Self> {
        self.reduce(ReduceOp::Argmin, axis.as_slice(), keep, 0.0)
    }

    /// Undoes a broadcast from `shape`, by summing.
    pub(crate) fn sum_to(&self, shape: &[usize]) -> Result<Self> {
        let present: Dims = self.shape();
        let added = present.len() - shape.len();
        let grew = |&axis: &usize| axis < added || shape[axis - added] != present[axis];
        let axes: Vec<_> = (0..present.len()).filter(grew).map(|axis| axis as isize).collect();
        if axes.is_empty() { Ok(self.clone()) } else { self.sum(&axes, true)?.reshaped(shape) }
    }
}
