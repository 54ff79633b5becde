//! Reading and writing at positions that a tensor gives. A negative position is out of range.

use super::{Operand, check};
use crate::backend::{View, ViewMut};
use crate::base::{DType, Dims, Layout, Result, Tuple, ensure, resolve_axis};
use crate::storage::{Array, Backend, Out, kernel, launch_as_stored, launch_widened};
use crate::tensor::{Instruction, Op, Step, Tensor, trace};

impl Tensor {
    /// `output[.., i, ..] = self[.., index[.., i, ..], ..]` along an axis. The output has the
    /// shape of `index`.
    pub fn gather(&self, axis: isize, index: &Self) -> Result<Self> {
        let (input, positions) = (self.array(), index.array());
        let along = check::axis("gather", axis, input.rank())?;
        let reached = reach("gather", &input, along, &positions)?;
        let order = input.layout().order();
        let output = input.sibling(positions.shape(), &order)?;
        let step = Step::new(Op::Gather { axis: along }, [self, index]).keep(1, &[0]);
        launch_as_stored(
            "gather",
            (&reached, &positions, Out(&output)),
            |backend, (x, index, y)| kernel!(backend.gather(x, along, index, y)),
        )?;
        Ok(step.finish(output, move |back| {
            let zeros = back.grad().zeros_in(&order, back.input_shape(0))?;
            back.each(|_| zeros.scatter_add(axis, &back.input(1)?, back.grad()))
        }))
    }

    /// The slices along an axis at the positions of a 1-D `index`.
    pub fn index_select(&self, axis: isize, index: &Self) -> Result<Self> {
        let mut shape = self.shape();
        let along = check::axis("index_select", axis, shape.len())?;
        ensure!(
            index.rank() <= 1,
            Value,
            "index_select: the index must have one dimension, but has shape {}",
            Tuple(&index.shape())
        );
        shape[along] = index.numel();
        let column: Dims =
            (0..shape.len()).map(|i| if i == along { shape[i] } else { 1 }).collect();
        trace::as_one(
            || Instruction::IndexSelect { axis: along },
            &[Some(self), Some(index)],
            || self.gather(axis, &index.reshaped(&column)?.expanded(&shape)?),
        )
    }

    /// A copy with one axis reversed.
    pub fn flip(&self, axis: isize) -> Result<Self> {
        let shape = self.shape();
        let Some(&len) = shape.get(resolve_axis("flip", axis, shape.len())?) else {
            return self.duplicate();
        };
        let reversed = Self::arange(len as i64 - 1, -1, -1, DType::I64, self.device())?;
        let step = Step::new(Op::Untraced("flip"), [self]);
        if !step.needs(0) {
            return self.index_select(axis, &reversed);
        }
        // It is its own gradient, which is cheaper than the sums that an index needs.
        let output = self.detach().index_select(axis, &reversed)?.array();
        Ok(step.finish(output, move |back| back.each(|_| back.grad().flip(axis))))
    }

    /// A copy with `source` written where [`gather`](Self::gather) would read. Of several values
    /// for one position, the last stays.
    pub fn scatter<'a>(
        &self,
        axis: isize,
        index: &Self,
        source: impl Into<Operand<'a>>,
    ) -> Result<Self> {
        self.scattered(axis, index, source.into(), false)
    }

    /// Like [`scatter`](Self::scatter), but adds every value.
    pub fn scatter_add<'a>(
        &self,
        axis: isize,
        index: &Self,
        source: impl Into<Operand<'a>>,
    ) -> Result<Self> {
        self.scattered(axis, index, source.into(), true)
    }

    /// [`scatter`](Self::scatter) or [`scatter_add`](Self::scatter_add) into its own memory. Unless
    /// a gradient is recorded, only the elements that `index` names are touched.
    pub fn scatter_in_place<'a>(
        &self,
        axis: isize,
        index: &Self,
        source: impl Into<Operand<'a>>,
        accumulate: bool,
    ) -> Result<()> {
        let (target, source) = (self.array(), source.into());
        let mut read = source.tensor().into_iter().chain([index]);
        if self.records_write(&[source]) || read.any(|other| other.array().overlaps(&target)) {
            return self.copy_from(&self.scattered(axis, index, source, accumulate)?);
        }
        let along = check::axis("scatter", axis, target.rank())?;
        target.writable("scatter_")?;
        trace::before_write(self)?;
        let source = scatter_source(&target, along, index, source)?;
        write_scattered(&target, along, index, &source, accumulate)?;
        Step::new(Op::Scatter { axis: along, accumulate }, [self, index, &source])
            .finish_in_place();
        Ok(())
    }

    /// The row-major positions of the elements that are not zero.
    pub fn flat_nonzero(&self) -> Result<Self> {
        self.check_readable("nonzero() or a mask as an index")?;
        let (found, device) = (self.to_dtype(DType::Bool)?.flatten(0, -1)?, self.device());
        let count = found.sum(&[], false)?.item()?.to_i64() as usize;
        // The n-th find goes to place n, and all the zeros to place 0.
        let places = found.cumsum(0)?.mul(&found)?;
        let positions = Self::positions(&found.shape(), 0, device)?;
        let table =
            Self::zeros(&[count + 1], DType::I64, device)?.scatter(0, &places, &positions)?;
        table.narrow(0, 1, count)?.duplicate()
    }

    fn scattered(
        &self,
        axis: isize,
        index: &Self,
        source: Operand,
        accumulate: bool,
    ) -> Result<Self> {
        let input = self.array();
        let along = check::axis("scatter", axis, input.rank())?;
        let output = input.copied(&input.layout().order())?;
        let source = scatter_source(&output, along, index, source)?;
        let step = Step::new(Op::Scatter { axis: along, accumulate }, [self, index, &source]);
        let step = step.keep(1, &[0, 2]);
        write_scattered(&output, along, index, &source, accumulate)?;
        Ok(step.finish(output, move |back| {
            let (grad, index) = (back.grad(), back.input(1)?);
            back.each(|input| match (input, accumulate) {
                (0, true) => Ok(grad.clone()),
                (0, false) => grad.scatter(axis, &index, 0),
                (_, true) => grad.gather(axis, &index),
                (_, false) => {
                    let turn = Self::positions(&index.shape(), along, grad.device())?;
                    let turn = turn.expanded(&index.shape())?;
                    let last = Self::zeros(&grad.shape(), DType::I64, grad.device())?;
                    let stayed =
                        last.scatter(axis, &index, &turn)?.gather(axis, &index)?.eq(&turn)?;
                    stayed.choose(&grad.gather(axis, &index)?, 0)
                }
            })
        }))
    }

    /// The first elements along every axis.
    fn corner(&self, shape: &[usize]) -> Result<Self> {
        let present = self.shape();
        ensure!(
            present.len() == shape.len()
                && present.iter().zip(shape).all(|(have, want)| have >= want),
            Value,
            "scatter: the source has shape {}, but must be at least as large as the index {}",
            Tuple(&present),
            Tuple(shape)
        );
        let mut larger = (0..shape.len()).filter(|&axis| present[axis] > shape[axis]);
        larger.try_fold(self.clone(), |part, axis| part.narrow(axis as isize, 0, shape[axis]))
    }
}

/// The part of `source` that a scatter into `output` reads.
fn scatter_source(output: &Array, axis: usize, index: &Tensor, source: Operand) -> Result<Tensor> {
    let positions = index.array();
    reach("scatter", output, axis, &positions)?;
    match source {
        Operand::Tensor(source) => source.corner(positions.shape()),
        Operand::Scalar(value) => {
            Tensor::full(&[], value, output.dtype(), output.device())?.expanded(positions.shape())
        }
    }
}

fn write_scattered(
    output: &Array,
    axis: usize,
    index: &Tensor,
    source: &Tensor,
    accumulate: bool,
) -> Result<()> {
    let positions = index.array();
    let reached = reach("scatter", output, axis, &positions)?;
    let values = source.array();
    check::same_dtype("scatter", output, "source", &values)?;
    if !positions.is_empty() {
        let args = (&values, &positions, Out(&reached));
        let kernel = |backend: Backend, (x, index, y): (View, View, ViewMut)| {
            kernel!(backend.scatter(x, axis, index, accumulate, y))
        };
        match accumulate {
            true => launch_widened("scatter", args, kernel)?,
            false => launch_as_stored("scatter", args, kernel)?,
        }
    }
    Ok(())
}

/// The part of `array` that an index can reach: all along `axis`, and the index's size elsewhere.
fn reach(op: &str, array: &Array, axis: usize, index: &Array) -> Result<Array> {
    ensure!(
        index.dtype() == DType::I64,
        Type,
        "{op}: the index must be int64, not {}",
        index.dtype()
    );
    let others = || (0..array.rank()).filter(|&other| other != axis);
    ensure!(
        index.rank() == array.rank() && others().all(|i| index.shape()[i] <= array.shape()[i]),
        Value,
        "{op}: the index {} must have as many dimensions as the input {}, and be no larger apart \
         from dimension {axis}",
        Tuple(index.shape()),
        Tuple(array.shape())
    );
    ensure!(
        index.is_empty() || !array.is_empty(),
        Index,
        "{op}: every index is out of range for dimension {axis} of size 0"
    );
    let narrow = |layout: Layout, i| layout.slice(i, 0, index.shape()[i], 1);
    Ok(array.with_layout(others().fold(array.layout().clone(), narrow)))
}
