//! Views that show some of the elements. The gradient is zero outside them.

use super::check;
use crate::base::{DType, Dims, Layout, Result, Tuple, ensure};
use crate::tensor::{
    Backward, Edge, GradMode, Gradients, Instruction, Op, Size, Span, Step, Tensor, trace,
};

impl Tensor {
    /// A view of `len` neighbouring elements along an axis. `start` may count from the end.
    pub fn narrow(&self, axis: isize, start: isize, len: usize) -> Result<Self> {
        self.slice(axis, start, len, 1)
    }

    /// Like [`narrow`](Self::narrow), with the elements `step` apart.
    pub fn slice(&self, axis: isize, start: isize, len: usize, step: usize) -> Result<Self> {
        let array = self.array();
        let along = check::axis("narrow", axis, array.rank())?;
        let size = array.shape()[along];
        ensure!(step > 0, Value, "narrow: the step must be at least 1");
        let first = if start < 0 { size.wrapping_add_signed(start) } else { start as usize };
        let reach = if len == 0 { 0 } else { (len - 1).saturating_mul(step).saturating_add(1) };
        ensure!(
            first <= size && reach <= size - first,
            Index,
            "narrow: {len} elements from {start} on do not fit dimension {along} of shape {}",
            Tuple(array.shape())
        );
        let view = array.with_layout(array.layout().slice(along, first, len, step));
        let op = Op::Narrow { axis: along, start: first, step };
        let rule = padded_with_zeros(array.layout(), move |all| all.slice(axis, start, len, step));
        Ok(Step::new(op, [self]).finish_view(view, rule))
    }

    /// A view of `start:stop:step` by Python's rules: a negative bound counts from the end, and
    /// both are clamped.
    pub fn slice_between(
        &self,
        axis: isize,
        start: isize,
        stop: isize,
        step: usize,
    ) -> Result<Self> {
        let shape = self.shape();
        let along = check::axis("slice", axis, shape.len())?;
        ensure!(step > 0, Value, "slice: the step must be at least 1");
        let size = shape[along] as isize;
        let [first, end] =
            [start, stop].map(|at| if at < 0 { (at + size).max(0) } else { at.min(size) });
        let len = ((end - first).max(0) as usize).div_ceil(step);
        let describe = || {
            let [start, stop] = [start, stop].map(|bound| Size::Fixed(bound as i64));
            Instruction::Slice(Span { axis: along, start, stop, step })
        };
        trace::as_one(describe, &[Some(self)], || self.slice(axis, first, len, step))
    }

    /// A view of one position along an axis, without that axis. `index` may count from the end.
    pub fn select(&self, axis: isize, index: isize) -> Result<Self> {
        let array = self.array();
        let along = check::axis("select", axis, array.rank())?;
        let size = array.shape()[along] as isize;
        ensure!(
            (-size..size).contains(&index),
            Index,
            "index {index} is out of range for dimension {along} of size {size}"
        );
        let position = index.rem_euclid(size) as usize;
        let view = array.with_layout(array.layout().slice(along, position, 1, 1).without(&[along]));
        let rule = padded_with_zeros(array.layout(), move |all| all.select(axis, index));
        Ok(Step::new(Op::Select { axis: along, index: position }, [self]).finish_view(view, rule))
    }

    /// Views of consecutive pieces along an axis, whose sizes add up to its own.
    pub fn split(&self, sizes: &[usize], axis: isize) -> Result<Vec<Self>> {
        let array = self.array();
        let along = check::axis("split", axis, array.rank())?;
        ensure!(
            sizes.iter().try_fold(0usize, |sum, &size| sum.checked_add(size))
                == Some(array.shape()[along]),
            Value,
            "split: sizes {} do not add up to dimension {along} of shape {}",
            Tuple(sizes),
            Tuple(array.shape())
        );
        let mut start = 0;
        let piece = |&len: &usize| {
            start += len;
            array.with_layout(array.layout().slice(along, start - len, len, 1))
        };
        let pieces = sizes.iter().map(piece).collect();
        let (sizes, order) = (sizes.to_vec(), array.layout().order());
        Ok(Step::new(Op::Split { axis: along }, [self]).finish_many(pieces, true, move |back| {
            let present = back.grads.iter().flatten().next().expect("some piece has a gradient");
            let mut shape = Dims::from_slice(back.input_shape(0));
            let or_zeros = |(grad, &len): (&Option<Self>, &usize)| {
                shape[along] = len;
                grad.clone().map_or_else(|| present.zeros_in(&order, &shape), Ok)
            };
            let grads = back.grads.iter().zip(&sizes).map(or_zeros).collect::<Result<Vec<_>>>()?;
            back.each(|_| Self::cat(&grads, axis))
        }))
    }

    /// A view of the windows of `size` elements, `step` apart along an axis, in a new last axis.
    pub fn unfold(&self, axis: isize, size: usize, step: usize) -> Result<Self> {
        let array = self.array();
        let along = check::axis("unfold", axis, array.rank())?;
        let len = array.shape()[along];
        ensure!(
            step > 0 && size <= len,
            Value,
            "unfold: got size {size} and step {step}; the size must be at most {len} and the step \
             at least 1"
        );
        let mut layout = array.layout().slice(along, 0, (len - size) / step + 1, step);
        layout.shape.push(size);
        layout.strides.push(array.layout().strides[along]);
        Layout::check_size(&layout.shape)?;
        let (op, order) = (Op::Unfold { axis: along, step }, array.layout().order());
        Ok(Step::new(op, [self]).finish_view(array.with_layout(layout), move |back| {
            let total = back.grad().zeros_in(&order, back.input_shape(0))?;
            let windows = total.unfold(axis, size, step)?;
            // Within `step` taps, no two windows overlap.
            for first in (0..size).step_by(step) {
                let taps = |of: &Self| of.narrow(-1, first as isize, step.min(size - first));
                taps(&windows)?.add_in_place(&taps(back.grad())?)?;
            }
            back.each(|_| Ok(total.clone()))
        }))
    }

    /// A view with any strides, and an offset from the start of the storage.
    pub fn as_strided(&self, shape: &[usize], strides: &[usize], offset: usize) -> Result<Self> {
        let (array, layout) = (self.array(), Layout::strided(shape, strides, offset)?);
        let room = array.storage().bytes() / array.dtype().size();
        ensure!(
            layout.numel() == 0 || layout.end() <= room,
            Value,
            "as_strided: shape {}, strides {} and offset {offset} reach past a storage of {room} \
             elements",
            Tuple(shape),
            Tuple(strides)
        );
        Ok(self.strided(layout))
    }

    pub(super) fn strided(&self, layout: Layout) -> Self {
        let array = self.array();
        let rule = strided_back(array.layout(), &layout);
        Step::new(Op::AsStrided, [self]).finish_view(array.with_layout(layout), rule)
    }
}

/// The rule of a view that `window` takes from an input with the given layout.
fn padded_with_zeros<W>(
    input: &Layout,
    window: W,
) -> impl Fn(&Backward) -> Result<Gradients> + use<W>
where
    W: Fn(&Tensor) -> Result<Tensor>,
{
    let order = input.order();
    move |back| {
        let total = back.grad().zeros_in(&order, back.input_shape(0))?;
        window(&total)?.copy_from(back.grad())?;
        back.each(|_| Ok(total.clone()))
    }
}

/// The rule of any view: lay its gradient out as the storage is, and read the input's from there.
fn strided_back(input: &Layout, view: &Layout) -> impl Fn(&Backward) -> Result<Gradients> + use<> {
    let (input, view) = Layout::rebased(input, view);
    move |back| {
        ensure!(
            !input.may_self_overlap(),
            Unsupported,
            "as_strided: there is no gradient for an input whose elements share memory"
        );
        let (grad, len) = (back.grad(), input.end().max(view.end()));
        let mut memory = Tensor::zeros(&[len], grad.dtype(), grad.device())?;
        if view.may_self_overlap() {
            let places = Tensor::arange(0, len as i64, 1, DType::I64, grad.device())?;
            let places = places.strided(view.clone()).flatten(0, -1)?;
            memory = memory.scatter_add(0, &places, &grad.flatten(0, -1)?)?;
        } else {
            memory.strided(view.clone()).copy_from(grad)?;
        }
        back.each(|_| Ok(memory.strided(input.clone())))
    }
}

/// The history of a view of `base`, after a write has replaced that of the base.
pub(super) fn view_history(base: &Tensor, view: &Layout) -> Option<Edge> {
    let (_mode, array) = (GradMode::set(true), base.array());
    let rule = strided_back(array.layout(), view);
    Step::new(Op::AsStrided, [base]).into_edge(&array.with_layout(view.clone()), rule)
}
