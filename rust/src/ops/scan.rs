//! Ops that run along one axis and keep its length.

use crate::backend::{View, ViewMut};
use crate::base::{DType, Layout, Result, resolve_axis};
use crate::storage::{Array, Backend, Out, kernel, launch};
use crate::tensor::{Op, Step, Tensor};

impl Tensor {
    /// The running sums along an axis.
    pub fn cumsum(&self, axis: isize) -> Result<Self> {
        let input = self.to_dtype(self.dtype().max(DType::I64))?;
        let along = resolve_axis("cumsum", axis, input.rank())?;
        let output =
            along_rows(&input.array(), along, input.dtype(), |b, x, y| kernel!(b.cumsum(x, y)))?;
        Ok(Step::new(Op::Cumsum { axis: along }, [&input]).finish(output, move |back| {
            back.each(|_| back.grad().flip(axis)?.cumsum(axis)?.flip(axis))
        }))
    }

    /// The positions that sort an axis. Equal elements keep their order, and NaN is the largest.
    pub fn argsort(&self, axis: isize, descending: bool) -> Result<Self> {
        self.partial_argsort(axis, descending, usize::MAX)
    }

    /// Like `argsort`, but only the `first` positions along the axis need be in order.
    #[doc(hidden)]
    pub fn partial_argsort(&self, axis: isize, descending: bool, first: usize) -> Result<Self> {
        let input = self.array();
        let axis = resolve_axis("argsort", axis, input.rank())?;
        let output = along_rows(&input, axis, DType::I64, |b, x, y| {
            kernel!(b.arg_sort(descending, first, x, y))
        })?;
        Ok(Step::new(Op::ArgSort { descending, axis }, [self]).finish_constant(output))
    }
}

/// Runs a kernel that wants contiguous rows, with `axis` as the row.
fn along_rows(
    input: &Array,
    axis: usize,
    dtype: DType,
    kernel: impl FnOnce(Backend, View, ViewMut) -> Result<()>,
) -> Result<Array> {
    let order = Layout::innermost(axis, input.rank());
    let input = input.arranged(&order)?;
    let output = Array::empty(Layout::dense(input.shape(), &order)?, dtype, input.device())?;
    let rows = |array: &Array| array.with_layout(array.layout().permute(&order).unsqueeze(0));
    launch("scan", (&rows(&input), Out(&rows(&output))), |backend, (x, y)| kernel(backend, x, y))?;
    Ok(output)
}
