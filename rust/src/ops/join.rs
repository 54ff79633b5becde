//! Larger tensors made of smaller ones.

use super::check;
use super::operand::result_order;
use crate::base::{Layout, Result, Scalar, Tuple, bail, ensure, error};
use crate::storage::{Array, Out};
use crate::tensor::{Op, Step, Tensor};

impl Tensor {
    /// Joins tensors along an axis. Their other sizes must agree; their dtypes are promoted.
    pub fn cat(inputs: &[Self], axis: isize) -> Result<Self> {
        let Some(dtype) = inputs.iter().map(Self::dtype).max() else {
            bail!(Value, "cat: got no tensors, but needs at least one");
        };
        // A tensor of shape (0,) joins any others, which lets a loop start from nothing.
        let mut parts: Vec<_> = inputs.iter().filter(|input| input.shape()[..] != [0]).collect();
        if parts.is_empty() {
            parts.push(&inputs[0]);
        }
        let arrays: Vec<_> = parts.iter().map(|part| part.array()).collect();
        let first = &arrays[0];
        let along = check::axis("cat", axis, first.rank())?;
        let (mut shape, mut ranges) = (first.layout().shape.clone(), vec![]);
        shape[along] = 0;
        for array in &arrays {
            let agrees = |axis: usize| axis == along || array.shape()[axis] == shape[axis];
            ensure!(
                array.rank() == shape.len() && (0..shape.len()).all(agrees),
                Value,
                "cat: shapes {} and {} must be equal apart from dimension {along}",
                Tuple(first.shape()),
                Tuple(array.shape())
            );
            let (here, there) = (first.device(), array.device());
            ensure!(here == there, Device, "cat: got tensors on {here} and {there}");
            ranges.push((shape[along], array.shape()[along]));
            shape[along] = shape[along].saturating_add(array.shape()[along]);
        }

        let layout = Layout::dense(&shape, &result_order(shape.len(), arrays.iter()))?;
        let output = Array::empty(layout, dtype, first.device())?;
        for (array, &(start, len)) in arrays.iter().zip(&ranges) {
            Out(&output.with_layout(output.layout().slice(along, start, len, 1)))
                .copy_from(array)?;
        }
        Ok(Step::new(Op::Cat { axis: along }, parts).finish(output, move |back| {
            back.each(|part| back.grad().narrow(axis, ranges[part].0 as isize, ranges[part].1))
        }))
    }

    /// Joins tensors of one shape along a new axis.
    pub fn stack(inputs: &[Self], axis: isize) -> Result<Self> {
        let Some(shape) = inputs.first().map(Self::shape) else {
            bail!(Value, "stack: got no tensors, but needs at least one");
        };
        if let Some(other) = inputs.iter().map(Self::shape).find(|other| *other != shape) {
            bail!(Value, "stack: needs one shape, but got {} and {}", Tuple(&shape), Tuple(&other));
        }
        let parts = inputs.iter().map(|input| input.unsqueeze(axis));
        Self::cat(&parts.collect::<Result<Vec<_>>>()?, axis)
    }

    /// Adds `[before, after]` elements of one value to each of the last axes. Less than 0 crops.
    pub fn pad(&self, sides: &[[isize; 2]], value: impl Into<Scalar>) -> Result<Self> {
        let (array, value) = (self.array(), value.into());
        check::fits("pad", value, array.dtype())?;
        let unfit = || {
            error!(
                Value,
                "pad: the amounts {sides:?} do not fit a tensor of shape {}",
                Tuple(array.shape())
            )
        };
        let first = array.rank().checked_sub(sides.len()).ok_or_else(unfit)?;
        let mut shape = array.layout().shape.clone();
        for (size, &[before, after]) in shape[first..].iter_mut().zip(sides) {
            let padded = *size as i128 + before as i128 + after as i128;
            *size = usize::try_from(padded).map_err(|_| unfit())?;
        }

        let output = array.sibling(&shape, &array.layout().order())?;
        let (mut from, mut to) = (array.layout().clone(), output.layout().clone());
        for (axis, &[before, _]) in (first..).zip(sides) {
            let skipped = before.min(0).unsigned_abs().min(from.shape[axis]);
            let start = before.max(0).unsigned_abs().min(shape[axis]);
            let len = (from.shape[axis] - skipped).min(shape[axis] - start);
            for (start, len) in [(0, start), (start + len, shape[axis] - start - len)] {
                Out(&output.with_layout(to.slice(axis, start, len, 1))).fill(value)?;
            }
            (from, to) = (from.slice(axis, skipped, len, 1), to.slice(axis, start, len, 1));
        }
        Out(&output.with_layout(to)).copy_from(&array.with_layout(from))?;

        let reverse: Vec<_> = sides.iter().map(|side| side.map(isize::saturating_neg)).collect();
        Ok(Step::new(Op::Pad { sides: sides.to_vec(), value }, [self])
            .finish(output, move |back| back.each(|_| back.grad().pad(&reverse, 0))))
    }
}
