//! Views that show every element: other shapes, other orders of axes, repeats.

use super::prelude::*;
use crate::tensor::observer::is_observed;

/// The elements in row-major order under another shape, in which one size may be -1: a view if the
/// strides allow, and otherwise a copy.
#[derive(Clone, Serialize, Deserialize)]
pub struct Reshape {
    pub sizes: Sizes,
}

impl Reshape {
    pub fn shape_for(&self, present: &[usize]) -> Result<Dims> {
        resolved("reshape", present, &self.sizes)
    }
}

impl Operator for Reshape {
    fn name(&self) -> &str {
        "reshape"
    }

    fn infer(&mut self, inputs: &Inputs<&Spec>) -> Result<Outputs> {
        let input = inputs.get(0)?;
        let shape = self.shape_for(input.shape())?;
        match input.layout.reshape(&shape) {
            Some(layout) => view_output(layout),
            None => new_output(input.sibling(&shape, &order_of_copy(&input.layout, &shape))?),
        }
    }

    fn run(&self, inputs: &Inputs<Array>, outputs: &[Array]) -> Result<()> {
        let (input, output) = (inputs.get(0)?, &outputs[0]);
        if input.starts_with(output) {
            return Ok(());
        }
        let layout = output.layout.reshape(input.shape()).expect("its order allows the way back");
        Out(&output.with_layout(layout)).copy_from(input)
    }

    fn gradient(&self, back: &Backward) -> Result<Gradients> {
        back.each(|input| back.grad().reshaped(back.input_shape(input)))
    }

    fn sizes(&mut self) -> Vec<&mut Size> {
        self.sizes.iter_mut().collect()
    }
}

/// Images whose channels come from the innermost axes stay channels last, as after a shuffle.
fn order_of_copy(input: &Layout, shape: &[usize]) -> Dims {
    let (rank, kept) = (shape.len(), shape.len().saturating_sub(2));
    let merged = 1..input.rank().saturating_sub(kept);
    let merges_channels = kept > 0
        && merged.len() > 1
        && (input.shape[0], &input.shape[merged.end..]) == (shape[0], &shape[2..])
        && merged.into_iter().any(|axis| input.strides[axis] == 1 && input.shape[axis] > 1);
    if merges_channels { Layout::innermost(1, rank) } else { Layout::row_major(rank) }
}

/// Replaces a size of -1 by whatever keeps the number of elements.
fn resolved(op: &str, present: &[usize], wanted: &[Size]) -> Result<Dims> {
    let wanted: SmallVec<[_; 8]> = wanted.iter().map(Size::int).try_collect_few()?;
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
             may be -1 if the others determine it",
            Tuple(present),
            Tuple(&wanted)
        ),
    };
    let shape: Dims =
        wanted.iter().map(|&size| usize::try_from(size).unwrap_or(missing)).collect_few();
    Layout::check_size(&shape).map(|()| shape)
}

/// A view whose axis `i` is the input's `axes[i]`.
#[derive(Clone, Serialize, Deserialize)]
pub struct Permute {
    pub axes: SmallVec<[isize; 4]>,
}

impl Permute {
    pub fn inverse(&self) -> Self {
        let mut axes = self.axes.clone();
        (0..).zip(&self.axes).for_each(|(place, &axis)| axes[axis as usize] = place);
        Self { axes }
    }
}

impl Operator for Permute {
    fn name(&self) -> &str {
        "permute"
    }

    fn infer(&mut self, inputs: &Inputs<&Spec>) -> Result<Outputs> {
        let (input, rank) = (inputs.get(0)?, inputs.get(0)?.rank());
        ensure!(
            self.axes.len() == rank,
            Value,
            "permute: got {} for a tensor of {rank} dimensions; name each of them once",
            Tuple(&self.axes)
        );
        let axes = check::distinct_axes("permute", &self.axes, rank)?;
        self.axes = axes.iter().map(|&axis| axis as isize).collect_few();
        view_output(input.layout.permute(&axes))
    }

    fn gradient(&self, back: &Backward) -> Result<Gradients> {
        back.each(|_| apply(self.inverse(), &[back.grad().into()]))
    }
}

/// A view that repeats axes of size 1 and adds leading ones.
#[derive(Clone, Serialize, Deserialize)]
pub struct Expand {
    pub sizes: Sizes,
}

impl Operator for Expand {
    fn name(&self) -> &str {
        "expand"
    }

    fn infer(&mut self, inputs: &Inputs<&Spec>) -> Result<Outputs> {
        let shape = Size::counts(&self.sizes, "expand", "a size")?;
        Layout::check_size(&shape)?;
        view_output(inputs.get(0)?.broadcast_layout("expand", &shape)?)
    }

    fn gradient(&self, back: &Backward) -> Result<Gradients> {
        back.each(|_| Ok(back.grad().clone()))
    }

    fn sizes(&mut self) -> Vec<&mut Size> {
        self.sizes.iter_mut().collect()
    }
}

impl Tensor {
    /// Its elements in row-major order under another shape, in which one size may be -1. The
    /// result is a view if it would be one in PyTorch, and otherwise a copy.
    pub fn reshape(&self, shape: &[isize]) -> Result<Self> {
        self.reshape_to(Size::each(shape))
    }

    /// [`reshape`](Self::reshape), for sizes with formulas.
    #[doc(hidden)]
    pub fn reshape_to(&self, sizes: Sizes) -> Result<Self> {
        let shape = resolved("reshape", &self.layout().shape, &sizes)?;
        if !self.shares_as_pytorch(|layout| can_view(layout, &shape))? {
            return self.lazy_copy(None)?.regrouped(sizes);
        }
        if is_observed() && can_view(&self.layout(), &shape) {
            // A batch that stays an axis of its own may have any stride.
            let keeps_batch = shape.first() == Some(&1) && sizes[0].constant() != Some(1);
            self.note_shared(usize::from(keeps_batch)..self.rank());
        }
        self.regrouped(sizes)
    }

    /// Like [`reshape`](Self::reshape), but neither tensor ever misses a write to the other.
    ///
    /// It also works where PyTorch refuses. A tensor whose memory nobody else sees is then
    /// rearranged. Any other is copied, and writes are refused for as long as both live.
    pub fn view(&self, shape: &[isize]) -> Result<Self> {
        self.view_to(Size::each(shape))
    }

    /// [`view`](Self::view), for sizes with formulas.
    #[doc(hidden)]
    pub fn view_to(&self, sizes: Sizes) -> Result<Self> {
        let shape = resolved("view", &self.layout().shape, &sizes)?;
        if !self.shares_as_pytorch(|layout| can_view(layout, &shape))? {
            self.keep_arrangement();
        }
        if can_view(&self.layout(), &shape) {
            return self.regrouped(sizes);
        }
        if self.is_alone() && !self.layout().may_self_overlap() {
            self.adopt(&self.array().contiguous()?.into(), true)?;
            return self.regrouped(sizes);
        }
        self.rearrange()?;
        let source = self.snapshot(true);
        let copy = source.regrouped(sizes)?;
        let original = source.array();
        original.mirror(&copy.array().reshaped(original.shape())?, true).map(|()| copy)
    }

    /// A reshape for the crate's own use, which shares memory whenever that is possible.
    pub(crate) fn regrouped(&self, sizes: Sizes) -> Result<Self> {
        apply(Reshape { sizes }, &[self.into()])
    }

    pub(crate) fn reshaped(&self, shape: &[usize]) -> Result<Self> {
        self.regrouped(Size::each(shape))
    }

    /// Merges the axes from `start` to `end`, both included.
    pub fn flatten(&self, start: isize, end: isize) -> Result<Self> {
        let mut sizes = self.sizes();
        let start = resolve_axis("flatten", start, sizes.len())?;
        let end = resolve_axis("flatten", end, sizes.len())?;
        ensure!(start <= end, Value, "flatten: dimension {start} comes after dimension {end}");
        let merged: Sizes = sizes.drain(start..sizes.len().min(end + 1)).collect_few();
        sizes.insert(start, Size::product(&merged));
        self.reshape_to(sizes)
    }

    /// A view with a new axis of size 1.
    pub fn unsqueeze(&self, axis: isize) -> Result<Self> {
        let mut sizes = self.sizes();
        sizes.insert(resolve_axis("unsqueeze", axis, sizes.len() + 1)?, 1.into());
        self.regrouped(sizes)
    }

    /// A view without those of the given axes that have size 1.
    pub fn squeeze(&self, axes: &[isize]) -> Result<Self> {
        let sizes = self.sizes();
        let axes = check::distinct_axes("squeeze", axes, sizes.len())?;
        let reason = "squeeze drops a dimension only if its size is 1";
        let stays =
            |(axis, size): &(usize, Size)| !(axes.contains(axis) && size.equals(1).holds(reason));
        self.regrouped(
            sizes.into_iter().enumerate().filter(stays).map(|(_, size)| size).collect_few(),
        )
    }

    /// A view whose axis `i` is this tensor's `axes[i]`.
    pub fn permute(&self, axes: &[isize]) -> Result<Self> {
        apply(Permute { axes: axes.into() }, &[self.into()])
    }

    /// A view with two axes swapped.
    pub fn transpose(&self, first: isize, second: isize) -> Result<Self> {
        let mut axes: SmallVec<_> = (0..self.rank() as isize).collect_few();
        let first = resolve_axis("transpose", first, axes.len())?;
        let second = resolve_axis("transpose", second, axes.len())?;
        if first != second {
            axes.swap(first, second);
        }
        apply(Permute { axes }, &[self.into()])
    }

    /// A view that repeats axes of size 1 and adds leading ones. A size of -1 stays as it is.
    pub fn expand(&self, shape: &[isize]) -> Result<Self> {
        self.expand_to(Size::each(shape))
    }

    /// [`expand`](Self::expand), for sizes with formulas.
    #[doc(hidden)]
    pub fn expand_to(&self, wanted: Sizes) -> Result<Self> {
        let present = self.sizes();
        let size = |(axis, size): (usize, &Size)| match size.value().to_i64() {
            -1 if size.equals(-1).holds("expand keeps a dimension for a size of -1") => {
                present.get((axis + present.len()).checked_sub(wanted.len())?).cloned()
            }
            value => (value >= 0).then(|| size.clone()),
        };
        let sizes =
            wanted.iter().enumerate().map(size).collect::<Option<_>>().ok_or_else(|| {
                let wanted: Vec<_> = wanted.iter().map(|size| size.value().to_i64()).collect();
                error!(
                    Value,
                    "expand: shape {} cannot become {}",
                    Tuple(&self.shape()),
                    Tuple(&wanted)
                )
            })?;
        apply(Expand { sizes }, &[self.into()])
    }

    pub(crate) fn expanded(&self, shape: &[usize]) -> Result<Self> {
        apply(Expand { sizes: Size::each(shape) }, &[self.into()])
    }
}

/// Another thread may have given the tensor another size since `shape` was resolved.
fn can_view(layout: &Layout, shape: &[usize]) -> bool {
    layout.numel() == shape.iter().product::<usize>() && layout.reshape(shape).is_some()
}
