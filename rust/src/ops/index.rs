//! Reading and writing at positions that a tensor gives. A negative position is out of range.

use super::prelude::*;
use super::{Operand, queued};
use crate::backend::{View, ViewMut};
use crate::base::dims;
use crate::storage::queue::is_capturing;
use crate::storage::{Backend, launch_as_stored, launch_widened};

/// Checks an index that has the shape of what is read or written along `axis`.
fn check_index(op: &str, whole: &Spec, axis: usize, index: &Spec) -> Result<()> {
    ensure!(
        matches!(index.dtype, DType::I32 | DType::I64),
        Type,
        "{op}: the index must be int64 or int32, not {}",
        index.dtype
    );
    let fits = |other| other == axis || index.shape()[other] <= whole.shape()[other];
    ensure!(
        index.rank() == whole.rank() && (0..whole.rank()).all(fits),
        Value,
        "{op}: the index {} must have as many dimensions as the input {}, and be no larger apart \
         from dimension {axis}",
        Tuple(index.shape()),
        Tuple(whole.shape())
    );
    ensure!(
        index.is_empty() || !whole.is_empty(),
        Index,
        "{op}: every index is out of range for dimension {axis} of size 0"
    );
    Ok(())
}

/// The first elements of `array` in the index's shape, but all of them along `whole_axis`.
fn corner(array: &Array, index: &Spec, whole_axis: Option<usize>) -> Array {
    let axes = (0..array.rank()).filter(|&axis| Some(axis) != whole_axis);
    let narrow = |layout: Layout, axis| layout.slice(axis, 0, index.shape()[axis], 1);
    array.with_layout(axes.fold(array.layout.clone(), narrow))
}

fn as_int64(index: &Array) -> Result<Array> {
    if index.dtype == DType::I64 {
        Ok(index.clone())
    } else {
        index.converted(DType::I64, index.device)
    }
}

pub(super) fn gather(input: &Array, axis: usize, index: &Array, output: &Array) -> Result<()> {
    let args = (&corner(input, index, Some(axis)), &as_int64(index)?, Out(output));
    launch_as_stored("gather", args, |backend, (x, index, y)| {
        kernel!(backend.gather(x, axis, index, y))
    })
}

/// `output[.., i, ..] = input[.., index[.., i, ..], ..]` along an axis.
#[derive(Clone, Serialize, Deserialize)]
pub struct Gather {
    pub axis: isize,
    #[serde(skip)]
    order: Dims,
}

impl Gather {
    fn spread(&self, back: &Backward, index: &Tensor) -> Result<Gradients> {
        let total = back.grad().zeros_in(&self.order, back.input_shape(0))?;
        total.scatter_in_place(self.axis, index, back.grad(), true)?;
        back.each(|_| Ok(total.clone()))
    }
}

impl Operator for Gather {
    fn name(&self) -> &str {
        "gather"
    }

    fn infer(&mut self, inputs: &Inputs<&Spec>) -> Result<Outputs> {
        let (input, index) = (inputs.get(0)?, inputs.get(1)?);
        let along = check::settle_axis("gather", &mut self.axis, input.rank())?;
        check_index("gather", input, along, index)?;
        self.order = input.layout.order();
        new_output(input.sibling(index.shape(), &self.order)?)
    }

    fn save(&self, saving: &mut Saving) {
        saving.input(1, &[0]);
    }

    fn run(&self, inputs: &Inputs<Array>, outputs: &[Array]) -> Result<()> {
        gather(inputs.get(0)?, self.axis as usize, inputs.get(1)?, &outputs[0])
    }

    fn gradient(&self, back: &Backward) -> Result<Gradients> {
        self.spread(back, &back.input(1)?)
    }
}

/// The slices along an axis at the positions of a vector: a gather whose index is repeated.
#[derive(Clone, Serialize, Deserialize)]
pub struct IndexSelect(pub Gather);

/// A vector of positions along `axis`, repeated over the other axes of `shape`.
fn repeated(index: &Layout, axis: usize, shape: &[usize]) -> Layout {
    let step = index.strides.first().copied().unwrap_or(0);
    let strides = dims(shape.len(), |other| if other == axis { step } else { 0 });
    Layout { shape: shape.into(), strides, offset: index.offset }
}

/// Whether an index is known to name each of `len` positions in turn, the same number of times.
fn repeats_each(index: &Array, len: usize) -> Result<bool> {
    let count = index.layout.numel();
    if count == 0 || !count.is_multiple_of(len) || index.is_queued() {
        return Ok(false);
    }
    let mut positions = index.to_values::<i64>()?.into_iter().enumerate();
    Ok(positions.all(|(place, position)| position == (place / (count / len)) as i64))
}

impl Operator for IndexSelect {
    fn name(&self) -> &str {
        "index_select"
    }

    fn infer(&mut self, inputs: &Inputs<&Spec>) -> Result<Outputs> {
        let (input, index) = (*inputs.get(0)?, inputs.get(1)?);
        let along = check::settle_axis("index_select", &mut self.0.axis, input.rank())?;
        ensure!(
            index.rank() <= 1,
            Value,
            "index_select: the index must have one dimension, but has shape {}",
            Tuple(index.shape())
        );
        let mut shape = input.layout.shape.clone();
        shape[along] = index.layout.numel();
        let index = Spec { layout: repeated(&index.layout, along, &shape), ..**index };
        self.0.infer(&[input.into(), (&index).into()].into_iter().collect())
    }

    fn save(&self, saving: &mut Saving) {
        self.0.save(saving);
    }

    fn run(&self, inputs: &Inputs<Array>, outputs: &[Array]) -> Result<()> {
        let (along, index, output) = (self.0.axis as usize, inputs.get(1)?, &outputs[0]);
        let input = inputs.get(0)?;
        if is_capturing()
            && repeats_each(index, input.shape()[along])?
            && queued::repeat(input, output)?
        {
            return Ok(());
        }
        let index = index.with_layout(repeated(&index.layout, along, output.shape()));
        gather(input, along, &index, output)
    }

    fn gradient(&self, back: &Backward) -> Result<Gradients> {
        let index = back.input(1)?;
        let layout = repeated(&index.layout(), self.0.axis as usize, &back.grad().shape());
        self.0.spread(back, &index.strided(layout)?)
    }
}

/// A copy with one axis reversed.
#[derive(Clone)]
struct Flip(isize);

impl Operator for Flip {
    fn name(&self) -> &str {
        "flip"
    }

    fn infer(&mut self, inputs: &Inputs<&Spec>) -> Result<Outputs> {
        let input = inputs.get(0)?;
        check::settle_axis("flip", &mut self.0, input.rank())?;
        new_output(input.dense(input.dtype)?)
    }

    fn run(&self, inputs: &Inputs<Array>, outputs: &[Array]) -> Result<()> {
        let (along, output) = (self.0 as usize, &outputs[0]);
        let order = output.layout.order();
        let inner = order.iter().skip_while(|&&axis| axis != along).skip(1);
        let outer = order.iter().take_while(|&&axis| axis != along);
        let size = |&axis: &usize| output.shape()[axis];
        let shape = [outer.map(size).product(), size(&along), inner.map(size).product()];
        let runs = Layout::contiguous(&shape)?;
        let as_runs = |array: &Array| {
            array.with_layout(Layout { offset: array.layout.offset, ..runs.clone() })
        };
        let args = (&as_runs(&inputs.get(0)?.arranged(&order)?), Out(&as_runs(output)));
        launch_as_stored("flip", args, |backend, (x, y)| kernel!(backend.flip(x, y)))
    }

    fn gradient(&self, back: &Backward) -> Result<Gradients> {
        back.each(|_| back.grad().flip(self.0))
    }

    fn decompose(&self, inputs: &Inputs<Tensor>) -> Result<Results> {
        let input = inputs.get(0)?;
        let last = input.sizes()[self.0 as usize].clone() - 1;
        let positions = Tensor::range([last, (-1).into(), (-1).into()], DType::I64, input.device());
        one(input.index_select(self.0, &positions?))
    }

    fn nominal_order(&self) -> NominalOrder {
        NominalOrder::LikeInputs
    }
}

/// The first input, with the third written or added where a gather by the second would read.
#[derive(Clone, Serialize, Deserialize)]
pub struct Scatter {
    pub axis: isize,
    pub accumulate: bool,
}

impl Operator for Scatter {
    fn name(&self) -> &str {
        "scatter"
    }

    fn infer(&mut self, inputs: &Inputs<&Spec>) -> Result<Outputs> {
        let (input, index, source) = (inputs.get(0)?, inputs.get(1)?, inputs.get(2)?);
        let along = check::settle_axis("scatter", &mut self.axis, input.rank())?;
        check_index("scatter", input, along, index)?;
        ensure!(
            source.rank() == index.rank()
                && source.shape().iter().zip(index.shape()).all(|(have, want)| have >= want),
            Value,
            "scatter: the source has shape {}, but must be at least as large as the index {}",
            Tuple(source.shape()),
            Tuple(index.shape())
        );
        check::same_dtype("scatter", input, "source", source)?;
        new_output(input.dense(input.dtype)?)
    }

    fn save(&self, saving: &mut Saving) {
        saving.input(1, &[0, 2]);
    }

    fn run(&self, inputs: &Inputs<Array>, outputs: &[Array]) -> Result<()> {
        let (along, output) = (self.axis as usize, &outputs[0]);
        Out(output).copy_from(inputs.get(0)?)?;
        let apart = |array: &Array| match array.overlaps(output) {
            true => array.copied(&array.layout.order()),
            false => Ok(array.clone()),
        };
        let (index, source) = (apart(&as_int64(inputs.get(1)?)?)?, apart(inputs.get(2)?)?);
        if index.is_empty() {
            return Ok(());
        }
        let args =
            (&corner(&source, &index, None), &index, Out(&corner(output, &index, Some(along))));
        let write = |backend: Backend, (x, index, y): (View, View, ViewMut)| {
            kernel!(backend.scatter(x, along, index, self.accumulate, y))
        };
        match self.accumulate {
            true => launch_widened("scatter", args, write),
            false => launch_as_stored("scatter", args, write),
        }
    }

    fn gradient(&self, back: &Backward) -> Result<Gradients> {
        let (axis, grad, index) = (self.axis, back.grad(), back.input(1)?);
        back.each(|input| {
            if input == 0 {
                return if self.accumulate {
                    Ok(grad.clone())
                } else {
                    grad.scatter(axis, &index, 0)
                };
            }
            let (mut used, shape) = (grad.gather(axis, &index)?, index.shape());
            if !self.accumulate {
                let turn =
                    Tensor::positions(&shape, axis as usize, grad.device())?.expanded(&shape)?;
                let last = Tensor::zeros(&grad.shape(), DType::I64, grad.device())?;
                let stayed = last.scatter(axis, &index, &turn)?.gather(axis, &index)?.eq(&turn)?;
                used = stayed.choose(&used, 0)?;
            }
            let whole = back.input_shape(2);
            let unused = whole.iter().zip(&shape).map(|(whole, part)| [0, (whole - part) as isize]);
            if whole == &shape[..] { Ok(used) } else { used.pad(&unused.collect::<Vec<_>>(), 0) }
        })
    }

    fn nominal_order(&self) -> NominalOrder {
        NominalOrder::LikeInputs
    }
}

impl Tensor {
    /// `output[.., i, ..] = self[.., index[.., i, ..], ..]` along an axis. The output has the
    /// shape of `index`.
    pub fn gather(&self, axis: isize, index: &Self) -> Result<Self> {
        apply(Gather { axis, order: Dims::new() }, &[self.into(), index.into()])
    }

    /// The slices along an axis at the positions of a 1-D `index`.
    pub fn index_select(&self, axis: isize, index: &Self) -> Result<Self> {
        apply(IndexSelect(Gather { axis, order: Dims::new() }), &[self.into(), index.into()])
    }

    /// A copy with one axis reversed.
    pub fn flip(&self, axis: isize) -> Result<Self> {
        match self.rank() {
            0 => resolve_axis("flip", axis, 0).and_then(|_| self.duplicate()),
            _ => apply(Flip(axis), &[self.into()]),
        }
    }

    /// A copy with `source` written where [`gather`](Self::gather) would read. Of several values
    /// for one position, the last stays.
    pub fn scatter<'a>(
        &self,
        axis: isize,
        index: &Self,
        source: impl Into<Operand<'a>>,
    ) -> Result<Self> {
        self.scattered(axis, index, source.into().into(), false, false)
    }

    /// Like [`scatter`](Self::scatter), but adds every value.
    pub fn scatter_add<'a>(
        &self,
        axis: isize,
        index: &Self,
        source: impl Into<Operand<'a>>,
    ) -> Result<Self> {
        self.scattered(axis, index, source.into().into(), true, false)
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
        self.scattered(axis, index, source.into().into(), accumulate, true).map(drop)
    }

    /// Any of the three, for a number that may have a formula.
    #[doc(hidden)]
    pub fn scattered(
        &self,
        axis: isize,
        index: &Self,
        source: Arg<&Self>,
        accumulate: bool,
        in_place: bool,
    ) -> Result<Self> {
        let spread = |value: Size| {
            Self::filled(Sizes::new(), Some(value), self.dtype(), self.device())?
                .expand_to(index.sizes())
        };
        let source = match source {
            Arg::Number(value) => Arg::Tensor(&spread(value)?),
            tensor => tensor,
        };
        let (op, args) = (Scatter { axis, accumulate }, [self.into(), index.into(), source]);
        if in_place {
            self.write(op, &args, |_| false).map(|()| self.clone())
        } else {
            apply(op, &args)
        }
    }

    /// The row-major positions of the elements that are not zero.
    pub fn flat_nonzero(&self) -> Result<Self> {
        self.check_readable("nonzero() or a mask as an index")?;
        let found = self.snapshot(false).to_dtype(DType::Bool)?;
        let (found, device) = (found.reshaped(&[found.numel()])?, found.device());
        let count = found.sum(&[], false)?.item()?.to_i64() as usize;
        // The n-th find goes to place n, and all the zeros to place 0.
        let places = found.cumsum(0)?.mul(&found)?;
        let positions = Self::positions(&found.shape(), 0, device)?;
        let table =
            Self::zeros(&[count + 1], DType::I64, device)?.scatter(0, &places, &positions)?;
        table.narrow(0, 1, count)?.duplicate()
    }
}
