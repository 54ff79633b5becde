//! Ops that run along one axis and keep its length.

use super::prelude::*;
use crate::backend::{View, ViewMut};
use crate::storage::Backend;

/// A result whose rows along `axis` are contiguous, as these kernels want them.
fn rows_like(op: &str, input: &Spec, axis: &mut isize, dtype: DType) -> Result<Outputs> {
    let along = resolve_axis(op, *axis, input.rank())?;
    *axis = along as isize;
    new_output(input.sibling(input.shape(), &Layout::innermost(along, input.rank()))?.of(dtype))
}

fn along_rows(
    input: &Array,
    axis: isize,
    output: &Array,
    run: impl FnOnce(Backend, View, ViewMut) -> Result<()>,
) -> Result<()> {
    let order = Layout::innermost(axis as usize, input.rank());
    let rows = |array: &Array| array.with_layout(array.layout.permute(&order).unsqueeze(0));
    let args = (&rows(&input.arranged(&order)?), Out(&rows(output)));
    launch("scan", args, |backend, (x, y)| run(backend, x, y))
}

/// The running sums along an axis.
#[derive(Clone, Serialize, Deserialize)]
pub struct Cumsum {
    pub axis: isize,
}

impl Operator for Cumsum {
    fn name(&self) -> &str {
        "cumsum"
    }

    fn infer(&mut self, inputs: &Inputs<&Spec>) -> Result<Outputs> {
        let input = inputs.get(0)?;
        rows_like("cumsum", input, &mut self.axis, input.dtype.max(DType::I64))
    }

    fn arrange(&self, inputs: &mut Inputs<Array>) -> Result<()> {
        inputs.convert(0, inputs.get(0)?.dtype.max(DType::I64))
    }

    fn run(&self, inputs: &Inputs<Array>, outputs: &[Array]) -> Result<()> {
        along_rows(inputs.get(0)?, self.axis, &outputs[0], |backend, x, y| {
            kernel!(backend.cumsum(x, y))
        })
    }

    fn gradient(&self, back: &Backward) -> Result<Gradients> {
        back.each(|_| back.grad().flip(self.axis)?.cumsum(self.axis)?.flip(self.axis))
    }
}

/// The positions that stably sort an axis.
#[derive(Clone, Serialize, Deserialize)]
pub struct Argsort {
    pub axis: isize,
    pub descending: bool,
    /// How many positions need be in order, if not all. A graph sorts all.
    #[serde(skip)]
    first: Option<usize>,
}

impl Operator for Argsort {
    fn name(&self) -> &str {
        "argsort"
    }

    fn infer(&mut self, inputs: &Inputs<&Spec>) -> Result<Outputs> {
        rows_like("argsort", inputs.get(0)?, &mut self.axis, DType::I64)
    }

    fn run(&self, inputs: &Inputs<Array>, outputs: &[Array]) -> Result<()> {
        along_rows(inputs.get(0)?, self.axis, &outputs[0], |backend, x, y| {
            kernel!(backend.arg_sort(self.descending, self.first.unwrap_or(usize::MAX), x, y))
        })
    }
}

impl Tensor {
    /// The running sums along an axis.
    pub fn cumsum(&self, axis: isize) -> Result<Self> {
        apply(Cumsum { axis }, &[self.into()])
    }

    /// The positions that sort an axis. Equal elements keep their order, and NaN is the largest.
    pub fn argsort(&self, axis: isize, descending: bool) -> Result<Self> {
        self.partial_argsort(axis, descending, usize::MAX)
    }

    /// Like `argsort`, but only the `first` positions along the axis need be in order.
    #[doc(hidden)]
    pub fn partial_argsort(&self, axis: isize, descending: bool, first: usize) -> Result<Self> {
        apply(Argsort { axis, descending, first: Some(first) }, &[self.into()])
    }
}
