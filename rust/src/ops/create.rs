//! New tensors, and reading their values back.

use super::check;
use crate::backend::Memory;
use crate::base::{DType, Device, Dims, Element, Layout, Result, Scalar, Tuple, ensure};
use crate::storage::{Array, Out, Owner, Storage};
use crate::tensor::{Instruction, Size, Tensor, trace};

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
        let storage = Storage::new(memory, bytes, device, Owner::Foreign { read_only })?;
        Ok(Array::new(storage, layout, dtype).into())
    }

    /// A tensor whose values are not set.
    pub fn empty(shape: &[usize], dtype: DType, device: Device) -> Result<Self> {
        Ok(Self::made(Array::empty(Layout::contiguous(shape)?, dtype, device)?, 0.into()))
    }

    /// A tensor whose values are not set, with this one's shape and order of axes in memory.
    pub fn empty_like(&self, dtype: DType, device: Device) -> Result<Self> {
        let array = self.array();
        let layout = Layout::dense(array.shape(), &array.layout().order())?;
        Ok(Self::made(Array::empty(layout, dtype, device)?, 0.into()))
    }

    /// A tensor of one value.
    pub fn full(
        shape: &[usize],
        value: impl Into<Scalar>,
        dtype: DType,
        device: Device,
    ) -> Result<Self> {
        let value = value.into();
        check::fits("full", value, dtype)?;
        let array = Array::empty(Layout::contiguous(shape)?, dtype, device)?;
        Out(&array).fill(value)?;
        Ok(Self::made(array, value))
    }

    /// Wraps new memory, which a trace sees as filled with `value`.
    fn made(array: Array, value: Scalar) -> Self {
        let tensor = Self::from(array);
        let describe =
            || Instruction::Full { sizes: Size::each(&tensor.shape()), value: value.into() };
        trace::note_whole(describe, &[], &tensor);
        tensor
    }

    /// A tensor of zeros.
    pub fn zeros(shape: &[usize], dtype: DType, device: Device) -> Result<Self> {
        Self::full(shape, 0, dtype, device)
    }

    /// Zeros with this tensor's shape, dtype, device and order of axes in memory.
    pub fn zeros_like(&self) -> Result<Self> {
        let array = self.array();
        self.zeros_in(&array.layout().order(), array.shape())
    }

    /// Zeros of this dtype on this device.
    pub(crate) fn zeros_in(&self, order: &[usize], shape: &[usize]) -> Result<Self> {
        let zeros = self.array().sibling(shape, order)?;
        Out(&zeros).fill(0)?;
        Ok(Self::made(zeros, 0.into()))
    }

    /// `start`, `start + step` and so on, short of `end`.
    pub fn arange(
        start: impl Into<Scalar>,
        end: impl Into<Scalar>,
        step: impl Into<Scalar>,
        dtype: DType,
        device: Device,
    ) -> Result<Self> {
        let (start, end, step) = (start.into(), end.into(), step.into());
        let (first, last, stride) = (start.to_f64(), end.to_f64(), step.to_f64());
        ensure!(
            stride != 0.0 && (first + last + stride).is_finite() && (last - first) / stride >= 0.0,
            Value,
            "arange: steps of {stride} do not lead from {first} to {last}"
        );
        let (count, exact) = match (start, end, step) {
            (Scalar::Int(a), Scalar::Int(b), Scalar::Int(step)) => {
                (a.abs_diff(b).div_ceil(step.unsigned_abs()) as usize, DType::I64)
            }
            _ => (((last - first) / stride).ceil() as usize, DType::F64),
        };
        let steps = Self::full(&[count], 1, exact, device)?.cumsum(0)?.sub(1)?;
        steps.mul(step)?.add(start)?.to_dtype(dtype)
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
            array.layout().numel() == 1,
            Value,
            "item: only a tensor of one element is a number, but this one has shape {}",
            Tuple(array.shape())
        );
        Ok(match array.dtype() {
            DType::Bool => array.to_values::<bool>()?[0].into(),
            DType::U8 | DType::I64 => array.to_values::<i64>()?[0].into(),
            DType::BF16 | DType::F32 => array.to_values::<f32>()?[0].into(),
            DType::F64 => array.to_values::<f64>()?[0].into(),
        })
    }
}
