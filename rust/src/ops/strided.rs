//! Views that are given by strides. No graph can hold them, since it leaves layouts open.

use super::prelude::*;
use super::slice::padded_with_zeros;
use crate::tensor::Edge;

/// Any view of the input's storage.
#[derive(Clone)]
struct AsStrided(Layout);

impl Operator for AsStrided {
    fn name(&self) -> &str {
        "as_strided"
    }

    fn infer(&mut self, _: &Inputs<&Spec>) -> Result<Outputs> {
        view_output(Layout::strided(&self.0.shape, &self.0.strides, self.0.offset)?)
    }

    /// Lays the gradient out as the storage is, and reads the input's from there.
    fn gradient(&self, back: &Backward) -> Result<Gradients> {
        let (input, view) = Layout::rebased(back.first_layout(), &self.0);
        ensure!(
            !input.may_self_overlap(),
            Unsupported,
            "as_strided: there is no gradient for an input whose elements share memory"
        );
        let (grad, len) = (back.grad(), input.end().max(view.end()));
        let mut memory = Tensor::zeros(&[len], grad.dtype(), grad.device())?;
        if view.may_self_overlap() {
            let places = Tensor::arange(0, len as i64, 1, DType::I64, grad.device())?;
            let (count, places) = ([view.numel()], places.strided(view)?);
            memory = memory.scatter_add(0, &places.reshaped(&count)?, &grad.reshaped(&count)?)?;
        } else {
            memory.strided(view)?.copy_from(grad)?;
        }
        back.each(|_| memory.strided(input.clone()))
    }
}

/// The history of a view of `base`, after a write has replaced that of the base.
pub(super) fn view_history(base: &Tensor, view: &Layout) -> Option<Edge> {
    Edge::derive(AsStrided(view.clone()), &[base], &Spec { layout: view.clone(), ..*base.array() })
}

/// The main diagonal of two axes, as a new last one.
#[derive(Clone)]
struct Diagonal([isize; 2]);

impl Operator for Diagonal {
    fn name(&self) -> &str {
        "diagonal"
    }

    fn infer(&mut self, inputs: &Inputs<&Spec>) -> Result<Outputs> {
        let whole = &inputs.get(0)?.layout;
        let axes = check::distinct_axes("diagonal", &self.0, whole.rank())?;
        ensure!(axes.len() == 2, Index, "diagonal: the tensor has no dimensions");
        let mut layout = whole.without(&axes);
        layout.shape.push(whole.shape[axes[0]].min(whole.shape[axes[1]]));
        layout.strides.push(whole.strides[axes[0]] + whole.strides[axes[1]]);
        view_output(layout)
    }

    fn gradient(&self, back: &Backward) -> Result<Gradients> {
        padded_with_zeros(self, back)
    }
}

impl Tensor {
    /// A view with any strides, and an offset from the start of the storage.
    ///
    /// They refer to the layout that [`strides`](Self::strides) has reported for this memory or,
    /// if nobody has asked, to the one that it would have in PyTorch.
    pub fn as_strided(&self, shape: &[usize], strides: &[usize], offset: usize) -> Result<Self> {
        self.as_strided_from(shape, strides, Some(offset))
    }

    /// [`as_strided`](Self::as_strided), by default from this tensor's first element.
    #[doc(hidden)]
    pub fn as_strided_from(
        &self,
        shape: &[usize],
        strides: &[usize],
        offset: Option<usize>,
    ) -> Result<Self> {
        self.strided(self.resolve_strided_view(shape, strides, offset)?)
    }

    /// A view of its storage as that is laid out now.
    #[doc(hidden)]
    pub fn strided(&self, view: Layout) -> Result<Self> {
        self.keep_arrangement();
        apply(AsStrided(view), &[self.into()])
    }

    /// A view of the main diagonal of two axes, as a new last one.
    #[doc(hidden)]
    pub fn diagonal(&self, axes: [isize; 2]) -> Result<Self> {
        apply(Diagonal(axes), &[self.into()])
    }
}
