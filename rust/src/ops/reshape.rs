//! Views that show every element: other shapes, other orders of axes, repeats.

use super::check;
use crate::base::{Dims, Layout, Result, Tuple, bail, ensure, error, resolve_axis};
use crate::storage::Storage;
use crate::tensor::{Backward, Gradients, Op, Step, Tensor};

impl Tensor {
    /// Its elements in row-major order under another shape, in which one size may be -1. The
    /// result is a view if the strides allow, and otherwise a copy.
    pub fn reshape(&self, shape: &[isize]) -> Result<Self> {
        self.reshaped(&infer_shape("reshape", &self.shape(), shape)?)
    }

    /// Like [`reshape`](Self::reshape), but neither tensor ever misses a write to the other.
    ///
    /// The library picks the strides of results, so they are no reason to refuse. A tensor whose
    /// memory nobody else sees is rearranged. Any other is copied, and writes are refused for as
    /// long as both live.
    pub fn view(&self, shape: &[isize]) -> Result<Self> {
        let array = self.array();
        let shape = infer_shape("view", array.shape(), shape)?;
        if array.layout().reshape(&shape).is_some() {
            return self.reshaped(&shape);
        }
        if self.is_alone() && !array.layout().may_self_overlap() {
            self.move_to(array.contiguous()?, true);
            return self.reshaped(&shape);
        }
        let copy = self.reshaped(&shape)?;
        Storage::mirror(array.storage(), copy.array().storage());
        Ok(copy)
    }

    pub(crate) fn reshaped(&self, shape: &[usize]) -> Result<Self> {
        let (array, step) = (self.array(), Step::new(Op::Reshape, [self]));
        let (have, want) = (array.shape(), Layout::contiguous(shape)?);
        ensure!(
            want.numel() == array.layout().numel(),
            Value,
            "reshape: shape {} cannot become {}",
            Tuple(have),
            Tuple(shape)
        );
        Ok(match array.layout().reshape(shape) {
            Some(layout) => step.finish_view(array.with_layout(layout), reshape_back),
            None => step.finish(array.contiguous()?.with_layout(want), reshape_back),
        })
    }

    /// Merges the axes from `start` to `end`, both included.
    pub fn flatten(&self, start: isize, end: isize) -> Result<Self> {
        let shape = self.shape();
        let start = resolve_axis("flatten", start, shape.len())?;
        let end = resolve_axis("flatten", end, shape.len())?;
        ensure!(start <= end, Value, "flatten: dimension {start} comes after dimension {end}");
        if shape.is_empty() {
            return self.reshaped(&[1]);
        }
        let merged = [shape[start..=end].iter().product()];
        self.reshaped(&[&shape[..start], &merged, &shape[end + 1..]].concat())
    }

    /// A view with a new axis of size 1.
    pub fn unsqueeze(&self, axis: isize) -> Result<Self> {
        let array = self.array();
        let layout = array.layout().unsqueeze(resolve_axis("unsqueeze", axis, array.rank() + 1)?);
        Ok(Step::new(Op::Reshape, [self]).finish_view(array.with_layout(layout), reshape_back))
    }

    /// A view without those of the given axes that have size 1.
    pub fn squeeze(&self, axes: &[isize]) -> Result<Self> {
        let array = self.array();
        let mut axes = check::distinct_axes("squeeze", axes, array.rank())?;
        axes.retain(|axis| array.shape()[*axis] == 1);
        let layout = array.layout().without(&axes);
        Ok(Step::new(Op::Reshape, [self]).finish_view(array.with_layout(layout), reshape_back))
    }

    /// A view whose axis `i` is this tensor's `axes[i]`.
    pub fn permute(&self, axes: &[isize]) -> Result<Self> {
        let rank = self.rank();
        ensure!(
            axes.len() == rank,
            Value,
            "permute: got {} for a tensor of {rank} dimensions; name each of them once",
            Tuple(axes)
        );
        Ok(self.permuted(check::distinct_axes("permute", axes, rank)?))
    }

    /// A view with two axes swapped.
    pub fn transpose(&self, first: isize, second: isize) -> Result<Self> {
        let mut axes = Layout::row_major(self.rank());
        let first = resolve_axis("transpose", first, axes.len())?;
        let second = resolve_axis("transpose", second, axes.len())?;
        if first != second {
            axes.swap(first, second);
        }
        Ok(self.permuted(axes))
    }

    fn permuted(&self, axes: Dims) -> Self {
        let array = self.array();
        let mut inverse = axes.clone();
        axes.iter().enumerate().for_each(|(place, &axis)| inverse[axis] = place);
        let view = array.with_layout(array.layout().permute(&axes));
        Step::new(Op::Permute(axes), [self])
            .finish_view(view, move |back| back.each(|_| Ok(back.grad().permuted(inverse.clone()))))
    }

    /// A view that repeats axes of size 1 and adds leading ones. A size of -1 stays as it is.
    pub fn expand(&self, shape: &[isize]) -> Result<Self> {
        let present = self.shape();
        let size = |(axis, &size): (usize, &isize)| match size {
            -1 => present.get((axis + present.len()).checked_sub(shape.len())?).copied(),
            _ => usize::try_from(size).ok(),
        };
        let sizes: Option<Dims> = shape.iter().enumerate().map(size).collect();
        self.expanded(&sizes.ok_or_else(|| {
            error!(Value, "expand: shape {} cannot become {}", Tuple(&present), Tuple(shape))
        })?)
    }

    pub(crate) fn expanded(&self, shape: &[usize]) -> Result<Self> {
        Layout::check_size(shape)?;
        let view = self.array().broadcast_to("expand", shape)?;
        Ok(Step::new(Op::Expand, [self])
            .finish_view(view, |back| back.each(|_| Ok(back.grad().clone()))))
    }

    /// Runs `op` on it with a batch axis in front, unless it already has `rank` axes.
    pub(super) fn batched(
        &self,
        rank: usize,
        op: impl FnOnce(&Self) -> Result<Self>,
    ) -> Result<Self> {
        if self.rank() == rank { op(self) } else { op(&self.unsqueeze(0)?)?.squeeze(&[0]) }
    }
}

fn reshape_back(back: &Backward) -> Result<Gradients> {
    back.each(|input| back.grad().reshaped(back.input_shape(input)))
}

/// Replaces a size of -1 by whatever keeps the number of elements.
fn infer_shape(op: &str, present: &[usize], wanted: &[isize]) -> Result<Dims> {
    let numel: usize = present.iter().product();
    let known = wanted
        .iter()
        .filter(|&&size| size != -1)
        .try_fold(1usize, |product, &size| product.checked_mul(usize::try_from(size).ok()?));
    let unknowns = wanted.iter().filter(|&&size| size == -1).count();
    let missing = match (known, unknowns) {
        (Some(known), 0) if known == numel => 0,
        (Some(known @ 1..), 1) if numel.is_multiple_of(known) => numel / known,
        _ => bail!(
            Value,
            "{op}: shape {} cannot become {}; the sizes must multiply to {numel}, and one of them \
             may be -1 if that leaves no doubt",
            Tuple(present),
            Tuple(wanted)
        ),
    };
    let shape: Dims = wanted.iter().map(|&size| usize::try_from(size).unwrap_or(missing)).collect();
    Layout::check_size(&shape).map(|()| shape)
}
