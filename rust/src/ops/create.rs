//! New tensors, and reading their values back.

use super::elementwise;
use super::prelude::*;
use crate::backend::{Memory, Pointwise};
use crate::base::{Element, Scalar};
use crate::storage::{Allocation, Owner, Storage};
use crate::tensor::{Arithmetic, observer};

/// A tensor of one value.
#[derive(Clone, Serialize, Deserialize)]
pub struct Full {
    pub sizes: Sizes,
    pub value: Size,
    #[serde(skip)]
    target: (DType, Device),
    /// Row-major without one.
    #[serde(skip)]
    order: Option<Dims>,
    #[serde(skip)]
    is_left_unset: bool,
}

impl Full {
    /// Without a value, the elements are not set.
    fn new(sizes: Sizes, value: Option<Size>, dtype: DType, device: Device) -> Self {
        // A recording compares values from pass to pass.
        let is_left_unset = value.is_none() && !observer::is_observed();
        Self {
            sizes,
            value: value.unwrap_or(0.into()),
            target: (dtype, device),
            order: None,
            is_left_unset,
        }
    }
}

impl Operator for Full {
    fn name(&self) -> &str {
        if self.is_left_unset { "empty" } else { "full" }
    }

    fn infer(&mut self, _: &Inputs<&Spec>) -> Result<Outputs> {
        let (shape, (dtype, device)) =
            (Size::counts(&self.sizes, self.name(), "a size")?, self.target);
        check::fits("full", self.value.value(), dtype)?;
        let order = self.order.clone().unwrap_or_else(|| Layout::row_major(shape.len()));
        new_output(Spec { layout: Layout::dense(&shape, &order)?, dtype, device })
    }

    fn run(&self, _: &Inputs<Array>, outputs: &[Array]) -> Result<()> {
        if self.is_left_unset { Ok(()) } else { Out(&outputs[0]).fill(self.value.value()) }
    }

    fn nominal_order(&self) -> NominalOrder {
        NominalOrder::AsStored
    }

    fn sizes(&mut self) -> Vec<&mut Size> {
        self.sizes.iter_mut().chain([&mut self.value]).collect()
    }

    fn place(&mut self, dtype: DType, device: Device) {
        (self.target, self.order) = ((dtype, device), None);
    }
}

/// Strided memory that another library owns.
#[doc(hidden)]
pub struct ForeignMemory {
    /// Its address is that of the first element.
    pub memory: Box<dyn Memory>,
    pub shape: Vec<usize>,
    /// In elements; `None` is row-major.
    pub strides: Option<Vec<usize>>,
    pub dtype: DType,
    pub device: Device,
    pub read_only: bool,
}

impl Tensor {
    /// A CPU tensor of these values, in row-major order.
    pub fn from_slice<T: Element>(values: &[T], shape: &[usize]) -> Result<Self> {
        let layout = Layout::contiguous(shape)?;
        ensure!(
            layout.numel() == values.len(),
            Value,
            "from_slice: got {} values for shape {}",
            values.len(),
            Tuple(shape)
        );
        Array::from_values(values, layout).map(Self::from)
    }

    /// A tensor that shares another library's memory.
    ///
    /// # Safety
    /// Every element must be aligned and stay valid until the memory is dropped.
    #[doc(hidden)]
    #[allow(unsafe_code)]
    pub unsafe fn from_foreign(foreign: ForeignMemory) -> Result<Self> {
        let ForeignMemory { memory, shape, strides, dtype, device, read_only } = foreign;
        let mut layout = Layout::contiguous(&shape)?;
        if let Some(strides) = strides {
            layout = Layout::strided(&shape, &strides, 0)?;
        }
        let bytes = layout.span() * dtype.size();
        let storage =
            Storage::new(Allocation::Other(memory), bytes, device, Owner::Foreign { read_only })?;
        Ok(Array::new(storage, layout, dtype).into())
    }

    /// A tensor whose values are not set.
    pub fn empty(shape: &[usize], dtype: DType, device: Device) -> Result<Self> {
        Self::filled(Size::each(shape), None, dtype, device)
    }

    /// A tensor whose values are not set, with this one's shape and order of axes in memory.
    pub fn empty_like(&self, dtype: DType, device: Device) -> Result<Self> {
        self.filled_like(None, dtype, device)
    }

    /// A tensor of one value.
    pub fn full(
        shape: &[usize],
        value: impl Into<Scalar>,
        dtype: DType,
        device: Device,
    ) -> Result<Self> {
        Self::filled(Size::each(shape), Some(value.into().into()), dtype, device)
    }

    /// [`full`](Self::full), or without a value [`empty`](Self::empty), for sizes with formulas.
    #[doc(hidden)]
    pub fn filled(sizes: Sizes, value: Option<Size>, dtype: DType, device: Device) -> Result<Self> {
        apply(Full::new(sizes, value, dtype, device), &[])
    }

    fn filled_like(&self, value: Option<Size>, dtype: DType, device: Device) -> Result<Self> {
        let like = self.snapshot(false);
        let op = Full {
            order: Some(like.layout().order()),
            ..Full::new(like.sizes(), value, dtype, device)
        };
        Ok(apply(op, &[])?.with_nominal_order(&like.nominal_order()))
    }

    /// A tensor of zeros.
    pub fn zeros(shape: &[usize], dtype: DType, device: Device) -> Result<Self> {
        Self::full(shape, 0, dtype, device)
    }

    /// Zeros with this tensor's shape, dtype, device and order of axes in memory.
    pub fn zeros_like(&self) -> Result<Self> {
        self.filled_like(Some(0.into()), self.dtype(), self.device())
    }

    /// Zeros of this dtype on this device.
    pub(crate) fn zeros_in(&self, order: &[usize], shape: &[usize]) -> Result<Self> {
        let zeros = Full::new(Size::each(shape), Some(0.into()), self.dtype(), self.device());
        apply(Full { order: Some(order.into()), ..zeros }, &[])
    }

    /// `start`, `start + step` and so on, short of `end`.
    pub fn arange(
        start: impl Into<Scalar>,
        end: impl Into<Scalar>,
        step: impl Into<Scalar>,
        dtype: DType,
        device: Device,
    ) -> Result<Self> {
        Self::range([start.into(), end.into(), step.into()].map(Size::from), dtype, device)
    }

    /// [`arange`](Self::arange), for numbers with formulas.
    #[doc(hidden)]
    pub fn range(numbers: [Size; 3], dtype: DType, device: Device) -> Result<Self> {
        let [first, last, stride] = numbers.each_ref().map(|number| number.value().to_f64());
        ensure!(
            stride != 0.0 && (first + last + stride).is_finite() && (last - first) / stride >= 0.0,
            Value,
            "arange: steps of {stride} do not lead from {first} to {last}"
        );
        let is_whole = numbers.iter().all(|number| number.int().is_ok());
        let [start, end, step] = numbers;
        let (count, exact) = match is_whole {
            true => (Size::from(0) - (start.clone() - end) / &step, DType::I64),
            false => (Size::apply(Arithmetic::Ceil, &[(end - &start).over(&step)]), DType::F64),
        };
        // A distance that overflows can still be a few steps.
        let count = count.int().map_or((((last - first) / stride).ceil() as i64).into(), |_| count);
        let steps = Self::filled([count].into_iter().collect(), Some(1.into()), exact, device)?;
        let mut values = steps.cumsum(0)?.sub(1)?;
        for (op, number, neutral) in [(Pointwise::Mul, step, 1), (Pointwise::Add, start, 0)] {
            if number.constant() != Some(neutral) {
                values = elementwise(op, [(&values).into(), Arg::Number(number)])?;
            }
        }
        values.to_dtype(dtype)
    }

    /// The `int64` positions along one axis of `shape`, ready to broadcast over the others.
    pub(super) fn positions(shape: &[usize], axis: usize, device: Device) -> Result<Self> {
        let size = |other| if other == axis { shape[axis] } else { 1 };
        let column: Dims = (0..shape.len()).map(size).collect();
        Self::arange(0, shape[axis] as i64, 1, DType::I64, device)?.reshaped(&column)
    }

    /// Its values in row-major order, converted to `T`.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        self.check_readable("to_vec()")?;
        self.array().to_values()
    }

    /// The value of a tensor with one element.
    pub fn item(&self) -> Result<Scalar> {
        self.check_readable("item() or bool()")?;
        let array = self.array();
        ensure!(
            array.layout.numel() == 1,
            Value,
            "item: only a tensor of one element is a number, but this one has shape {}",
            Tuple(array.shape())
        );
        array.item()
    }
}
