//! The same values in other memory.

use super::prelude::*;
use crate::storage::LazyCopy;

/// A copy, which may have another dtype, device or order of axes. A graph holds only the dtype.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Cast {
    #[serde(skip)]
    target: Option<(DType, Device)>,
    #[serde(skip)]
    order: Option<Dims>,
    /// It is made only if either side is written.
    #[serde(skip)]
    is_lazy: bool,
}

impl Operator for Cast {
    fn name(&self) -> &str {
        "cast"
    }

    fn infer(&mut self, inputs: &Inputs<&Spec>) -> Result<Outputs> {
        let input = inputs.get(0)?;
        let (dtype, device) = self.target.unwrap_or((input.dtype, input.device));
        let order = self.order.clone().filter(|order| order.len() == input.rank());
        let layout = Layout::dense(input.shape(), &order.unwrap_or_else(|| input.layout.order()))?;
        new_output(Spec { layout, dtype, device })
    }

    fn run(&self, inputs: &Inputs<Array>, outputs: &[Array]) -> Result<()> {
        let (input, output) = (inputs.get(0)?, &outputs[0]);
        match self.is_lazy && !input.is_queued() && input.layout.matches(&output.layout) {
            true => output.defer(LazyCopy(input.clone())),
            false if input.dtype != output.dtype && postpone(self, inputs, outputs)? => Ok(()),
            false => Out(output).copy_from(input),
        }
    }

    fn gradient(&self, back: &Backward) -> Result<Gradients> {
        back.each(|_| Ok(back.grad().clone()))
    }

    fn nominal_order(&self) -> NominalOrder {
        match (&self.order, self.is_lazy) {
            (Some(_), _) => NominalOrder::AsStored,
            (None, true) => NominalOrder::RowMajor,
            (None, false) => NominalOrder::LikeInputs,
        }
    }

    fn place(&mut self, dtype: DType, device: Device) {
        self.target = Some((dtype, device));
    }
}

/// The same memory with a history of its own, under this name.
#[derive(Clone, PartialEq)]
pub struct Alias(pub &'static str);

impl Alias {
    /// Says that the gradient is wanted just in case.
    pub const NETWORK_INPUT: Self = Self("network_input");
}

impl Operator for Alias {
    fn name(&self) -> &str {
        self.0
    }

    fn infer(&mut self, _: &Inputs<&Spec>) -> Result<Outputs> {
        Ok(smallvec![Output::Alias(0)])
    }

    fn gradient(&self, back: &Backward) -> Result<Gradients> {
        back.each(|_| Ok(back.grad().clone()))
    }

    fn decompose(&self, inputs: &Inputs<Tensor>) -> Result<Results> {
        one(inputs.get(0).cloned())
    }
}

impl Tensor {
    /// A copy in new memory, through which gradients flow. `clone` only copies the handle.
    pub fn duplicate(&self) -> Result<Self> {
        apply(Cast::default(), &[self.into()])
    }

    /// Its values in this dtype on this device: the tensor itself if they are so already.
    pub fn to(&self, dtype: DType, device: Device) -> Result<Self> {
        if self.inspect(|array| (array.dtype, array.device) == (dtype, device)) {
            return Ok(self.clone());
        }
        apply(Cast { target: Some((dtype, device)), ..Cast::default() }, &[self.into()])
    }

    /// Its values in this dtype: the tensor itself if they are so already.
    pub fn to_dtype(&self, dtype: DType) -> Result<Self> {
        self.to(dtype, self.device())
    }

    /// For an op of several steps, so that a 16-bit float is rounded once: runs `body` on the values in
    /// the dtype that they are computed in, and converts its result back.
    pub(super) fn in_widened(&self, body: impl FnOnce(&Self) -> Result<Self>) -> Result<Self> {
        match self.dtype() {
            half if half.is_half() => body(&self.to_dtype(DType::F32)?)?.to_dtype(half),
            _ => body(self),
        }
    }

    /// Its values on this device: the tensor itself if they are there already.
    pub fn to_device(&self, device: Device) -> Result<Self> {
        self.to(self.dtype(), device)
    }

    /// Its values in row-major memory: the tensor itself if PyTorch would give that.
    pub fn contiguous(&self) -> Result<Self> {
        self.in_order(Layout::row_major)
    }

    /// Its values with axis 1 innermost: the tensor itself if PyTorch would give that.
    pub fn channels_last(&self) -> Result<Self> {
        self.in_order(|rank| Layout::innermost(1, rank))
    }

    fn in_order(&self, order: fn(usize) -> Dims) -> Result<Self> {
        let is_dense = |layout: &Layout| layout.is_dense_in(&order(layout.rank()));
        let (shares, order) = (self.shares_as_pytorch(is_dense)?, order(self.rank()));
        let result =
            if shares { self.arranged(&order)? } else { self.lazy_copy(Some(order.clone()))? };
        if result.is(self) {
            self.note_shared(order.into_iter());
        }
        Ok(result)
    }

    /// Readies it for a view that exists under the layouts that `allows`. If PyTorch would take the
    /// view, it can now be taken here. `false` if it can be taken here, but PyTorch would copy.
    pub(super) fn shares_as_pytorch(&self, allows: impl Fn(&Layout) -> bool) -> Result<bool> {
        match self.layouts().map(|layouts| layouts.each_ref().map(allows)) {
            Some([false, true]) => self.rearrange().map(|()| true),
            allowed => Ok(allowed != Some([true, false])),
        }
    }

    /// A copy that costs nothing until either side is written. Without an order it keeps its own,
    /// and is nominally row-major.
    pub(super) fn lazy_copy(&self, order: Option<Dims>) -> Result<Self> {
        apply(Cast { target: None, order, is_lazy: true }, &[self.into()])
    }

    /// Its values, dense in this order: the tensor itself if they are stored so.
    pub(crate) fn arranged(&self, order: &[usize]) -> Result<Self> {
        let layout = self.layout();
        if layout.rank() == order.len() && layout.is_dense_in(order) {
            return Ok(self.clone());
        }
        self.copied(order)
    }

    /// A copy that is dense in this order.
    pub(crate) fn copied(&self, order: &[usize]) -> Result<Self> {
        apply(Cast { order: Some(order.into()), ..Cast::default() }, &[self.into()])
    }

    /// The same memory, for Torch7's `backward`. That returns the input's gradient, which few
    /// callers read, so a first convolution leaves it to be computed on first use. Unlike a leaf,
    /// the result may be changed in place.
    #[doc(hidden)]
    pub fn as_network_input(&self) -> Result<Self> {
        apply(Alias::NETWORK_INPUT, &[self.into()])
    }

    /// For a composed op whose result, in new memory, PyTorch makes row-major.
    #[doc(hidden)]
    pub fn as_row_major_result(&self) -> Self {
        let result = self.snapshot(true);
        let order = Layout::row_major(result.rank());
        if result.layout().is_dense() { result.with_nominal_order(&order) } else { result }
    }
}
