//! Views that show some of the elements. The gradient is zero outside them.

use super::prelude::*;
use crate::tensor::execute;

/// The rule of a view of some elements.
pub(super) fn padded_with_zeros(
    view: &(impl Operator + Clone),
    back: &Backward,
) -> Result<Gradients> {
    let (shape, order) = (dims_of(back.input_shape(0)), back.first_layout().order());
    back.each(|_| {
        let op = AmongZeros { view: view.clone(), shape: shape.clone(), order: order.clone() };
        apply(op, &[back.grad().into()])
    })
}

/// Zeros, of which a view shows the input.
#[derive(Clone)]
struct AmongZeros<View> {
    view: View,
    shape: Dims,
    order: Dims,
}

impl<View: Operator + Clone> Operator for AmongZeros<View> {
    fn name(&self) -> &str {
        "among_zeros"
    }

    fn infer(&mut self, inputs: &Inputs<&Spec>) -> Result<Outputs> {
        new_output(inputs.get(0)?.sibling(&self.shape, &self.order)?)
    }

    fn run(&self, inputs: &Inputs<Array>, outputs: &[Array]) -> Result<()> {
        if postpone(self, inputs, outputs)? {
            return Ok(());
        }
        let whole = &outputs[0];
        let view = execute(
            &mut self.view.clone(),
            &mut [Arg::Tensor(whole.clone())].into_iter().collect(),
        )?;
        Out(whole).fill(0)?;
        Out(&view[0]).copy_from(inputs.get(0)?)
    }

    fn gradient(&self, back: &Backward) -> Result<Gradients> {
        back.each(|_| apply(self.view.clone(), &[back.grad().into()]))
    }

    fn decompose(&self, inputs: &Inputs<Tensor>) -> Result<Results> {
        let (part, view) = (inputs.get(0)?, self.view.clone());
        let whole = part.zeros_in(&self.order, &self.shape)?;
        apply(view, &[(&whole).into()])?.copy_from(part)?;
        one(Ok(whole))
    }

    fn nominal_order(&self) -> NominalOrder {
        NominalOrder::AsStored
    }
}

/// `start:stop:step` by Python's rules: a negative bound counts from the end, and both are clamped.
#[derive(Clone, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Slice {
    pub axis: isize,
    pub start: Size,
    pub stop: Size,
    pub step: usize,
}

impl Slice {
    fn window(&mut self, whole: &Layout) -> Result<Layout> {
        let along = check::settle_axis("slice", &mut self.axis, whole.rank())?;
        ensure!(self.step > 0, Value, "slice: the step must be at least 1");
        let size = whole.shape[along] as i64;
        let [first, end] = [self.start.int()?, self.stop.int()?]
            .map(|at| if at < 0 { (at + size).max(0) } else { at.min(size) } as usize);
        Ok(whole.slice(along, first, end.saturating_sub(first).div_ceil(self.step), self.step))
    }
}

impl Operator for Slice {
    fn name(&self) -> &str {
        "slice"
    }

    fn infer(&mut self, inputs: &Inputs<&Spec>) -> Result<Outputs> {
        view_output(self.window(&inputs.get(0)?.layout)?)
    }

    fn gradient(&self, back: &Backward) -> Result<Gradients> {
        padded_with_zeros(self, back)
    }

    fn sizes(&mut self) -> Vec<&mut Size> {
        vec![&mut self.start, &mut self.stop]
    }
}

/// The first input, with the second in place of a slice. It is how a graph holds a write to a view.
#[derive(Clone, Serialize, Deserialize)]
pub struct Overwrite(pub Slice);

impl Operator for Overwrite {
    fn name(&self) -> &str {
        "overwrite"
    }

    fn infer(&mut self, inputs: &Inputs<&Spec>) -> Result<Outputs> {
        let whole = inputs.get(0)?;
        inputs.get(1)?.broadcast_layout("copy_", &self.0.window(&whole.layout)?.shape)?;
        new_output(whole.dense(whole.dtype)?)
    }

    fn run(&self, inputs: &Inputs<Array>, outputs: &[Array]) -> Result<()> {
        let window = outputs[0].with_layout(self.0.clone().window(&outputs[0].layout)?);
        Out(&outputs[0]).copy_from(inputs.get(0)?)?;
        Out(&window).copy_from(&inputs.get(1)?.broadcast_to("copy_", window.shape())?)
    }

    fn sizes(&mut self) -> Vec<&mut Size> {
        self.0.sizes()
    }
}

/// One position along an axis, which may count from the end, without that axis.
#[derive(Clone, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Select {
    pub axis: isize,
    pub index: Size,
}

impl Operator for Select {
    fn name(&self) -> &str {
        "select"
    }

    fn infer(&mut self, inputs: &Inputs<&Spec>) -> Result<Outputs> {
        let whole = &inputs.get(0)?.layout;
        let along = check::settle_axis("select", &mut self.axis, whole.rank())?;
        let (index, size) = (self.index.int()?, whole.shape[along] as i64);
        ensure!(
            (-size..size).contains(&index),
            Index,
            "index {index} is out of range for dimension {along} of size {size}"
        );
        view_output(whole.slice(along, index.rem_euclid(size) as usize, 1, 1).without(&[along]))
    }

    fn gradient(&self, back: &Backward) -> Result<Gradients> {
        padded_with_zeros(self, back)
    }

    fn sizes(&mut self) -> Vec<&mut Size> {
        vec![&mut self.index]
    }
}

/// Consecutive pieces along an axis, whose lengths add up to its own.
#[derive(Clone)]
#[allow(missing_docs)]
pub struct Split {
    pub axis: isize,
    pub lengths: Sizes,
}

impl Operator for Split {
    fn name(&self) -> &str {
        "split"
    }

    fn infer(&mut self, inputs: &Inputs<&Spec>) -> Result<Outputs> {
        let (whole, lengths) =
            (&inputs.get(0)?.layout, Size::counts(&self.lengths, "split", "a size")?);
        let along = check::settle_axis("split", &mut self.axis, whole.rank())?;
        ensure!(
            lengths.iter().try_fold(0usize, |sum, &len| sum.checked_add(len))
                == Some(whole.shape[along]),
            Value,
            "split: sizes {} do not add up to dimension {along} of shape {}",
            Tuple(&lengths),
            Tuple(&whole.shape)
        );
        let mut end = 0;
        let piece = |&len: &usize| {
            end += len;
            Output::View(whole.slice(along, end - len, len, 1))
        };
        Ok(lengths.iter().map(piece).collect())
    }

    fn gradient(&self, back: &Backward) -> Result<Gradients> {
        let (mut shape, order) =
            (Dims::from_slice(back.input_shape(0)), back.first_layout().order());
        let or_zeros = |(grad, len): (&Option<Tensor>, &Size)| {
            shape[self.axis as usize] = len.int()? as usize;
            grad.clone().map_or_else(|| back.grad().zeros_in(&order, &shape), Ok)
        };
        let grads =
            back.grads.iter().zip(&self.lengths).map(or_zeros).collect::<Result<Vec<_>>>()?;
        back.each(|_| Tensor::cat(&grads, self.axis))
    }

    fn decompose(&self, inputs: &Inputs<Tensor>) -> Result<Results> {
        let (whole, reason) = (inputs.get(0)?, "split needs sizes that add up to the dimension's");
        let mut end = Size::from(0);
        let piece = |len: &Size| {
            len.is_below(0).holds(reason);
            let start = std::mem::replace(&mut end, 0.into());
            end = start.clone() + len;
            apply(Slice { axis: self.axis, start, stop: end.clone(), step: 1 }, &[whole.into()])
        };
        let pieces = self.lengths.iter().map(piece).collect();
        whole.sizes()[self.axis as usize].equals(end).holds(reason);
        pieces
    }
}

/// The windows of `size` elements, `step` apart along an axis, in a new last axis.
#[derive(Clone, Serialize, Deserialize)]
pub struct Unfold {
    pub axis: isize,
    pub size: usize,
    pub step: usize,
}

impl Operator for Unfold {
    fn name(&self) -> &str {
        "unfold"
    }

    fn infer(&mut self, inputs: &Inputs<&Spec>) -> Result<Outputs> {
        let (whole, size, step) = (&inputs.get(0)?.layout, self.size, self.step);
        let along = check::settle_axis("unfold", &mut self.axis, whole.rank())?;
        let len = whole.shape[along];
        ensure!(
            step > 0 && size <= len,
            Value,
            "unfold: got size {size} and step {step}; the size must be at most {len} and the step \
             at least 1"
        );
        let mut layout = whole.slice(along, 0, (len - size) / step + 1, step);
        layout.shape.push(size);
        layout.strides.push(whole.strides[along]);
        Layout::check_size(&layout.shape)?;
        view_output(layout)
    }

    fn gradient(&self, back: &Backward) -> Result<Gradients> {
        let Self { axis, size, step } = self.clone();
        let total = back.grad().zeros_in(&back.first_layout().order(), back.input_shape(0))?;
        let windows = total.unfold(axis, size, step)?;
        // Within `step` taps, no two windows overlap.
        for first in (0..size).step_by(step) {
            let taps = |of: &Tensor| of.narrow(-1, first as isize, step.min(size - first));
            taps(&windows)?.add_in_place(&taps(back.grad())?)?;
        }
        back.each(|_| Ok(total.clone()))
    }
}

impl Tensor {
    /// A view of `len` neighbouring elements along an axis. `start` may count from the end.
    pub fn narrow(&self, axis: isize, start: isize, len: usize) -> Result<Self> {
        self.slice(axis, start, len, 1)
    }

    /// Like [`narrow`](Self::narrow), with the elements `step` apart.
    pub fn slice(&self, axis: isize, start: isize, len: usize, step: usize) -> Result<Self> {
        self.narrow_to(axis, start.into(), len.into(), step)
    }

    /// [`slice`](Self::slice), for sizes with formulas.
    #[doc(hidden)]
    pub fn narrow_to(&self, axis: isize, start: Size, len: Size, step: usize) -> Result<Self> {
        let (sizes, count) = (self.sizes(), len.count("narrow", "the length")?);
        let along = check::axis("narrow", axis, sizes.len())?;
        ensure!(step > 0, Value, "narrow: the step must be at least 1");
        let (size, reason) = (&sizes[along], "narrow needs a range that lies inside the dimension");
        let first =
            if start.is_below(0).holds(reason) { start.clone() + size } else { start.clone() };
        let reach =
            if step == 1 { len.clone() } else { ((len.clone() - 1) * step + 1).at_least(0) };
        let stop = first.clone() + reach;
        ensure!(
            [&first, &len].iter().all(|size| !size.is_below(0).holds(reason))
                && stop.is_below(size.clone() + 1).holds(reason),
            Index,
            "narrow: {count} elements from {} on do not fit dimension {along} of shape {}",
            start.int()?,
            Tuple(&self.shape())
        );
        apply(Slice { axis, start: first, stop, step }, &[self.into()])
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
        apply(Slice { axis, start: start.into(), stop: stop.into(), step }, &[self.into()])
    }

    /// A view of one position along an axis, without that axis. `index` may count from the end.
    pub fn select(&self, axis: isize, index: isize) -> Result<Self> {
        apply(Select { axis, index: index.into() }, &[self.into()])
    }

    /// Views of consecutive pieces along an axis, whose sizes add up to its own.
    pub fn split(&self, sizes: &[usize], axis: isize) -> Result<Vec<Self>> {
        Ok(apply_all(&mut Split { axis, lengths: Size::each(sizes) }, &[self.into()])?.into_vec())
    }

    /// A view of the windows of `size` elements, `step` apart along an axis, in a new last axis.
    pub fn unfold(&self, axis: isize, size: usize, step: usize) -> Result<Self> {
        apply(Unfold { axis, size, step }, &[self.into()])
    }
}
