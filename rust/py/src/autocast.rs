//! Autocast, as types of arguments: a function's signature says which list it is on.
//!
//! Only calls from Python are cast. So the parts of an op, gradient rules and frozen models run
//! in the dtypes that they were given.

use std::cell::Cell;

use faltung::internal::{Arg, Pointwise};
use faltung::{DType, Device, Tensor};
use pyo3::prelude::*;

use crate::args::{TensorOrNumber, from_python};
use crate::call::run;
use crate::tensor::T;
use crate::types::Dt;

thread_local! {
    /// The dtype of products on the CPU and on GPUs, where autocast is on.
    static TARGETS: Cell<[Option<DType>; 2]> = const { Cell::new([None; 2]) };
}

/// Converts an argument to the dtype that `choose` makes of autocast's own and of whether the
/// tensor is on a GPU. Integers and float64 are never touched.
#[inline]
fn cast(py: Python, tensor: Tensor, choose: fn(DType, bool) -> Option<DType>) -> PyResult<Tensor> {
    let targets = TARGETS.get();
    if targets == [None; 2] || !matches!(tensor.dtype(), DType::F16 | DType::BF16 | DType::F32) {
        return Ok(tensor);
    }
    let on_gpu = tensor.device() != Device::Cpu;
    match targets[usize::from(on_gpu)].and_then(|target| choose(target, on_gpu)) {
        Some(dtype) => run(py, || tensor.to_dtype(dtype)),
        None => Ok(tensor),
    }
}

macro_rules! arguments {
    ($($(#[$doc:meta])+ $name:ident = $choose:expr;)*) => {$(
        $(#[$doc])+
        pub struct $name(pub Tensor);

        from_python!($name, |object| cast(object.py(), object.extract::<T>()?.0, $choose).map(Self));

        impl std::ops::Deref for $name {
            type Target = Tensor;

            fn deref(&self) -> &Tensor {
                &self.0
            }
        }
    )*};
}

arguments! {
    /// An operand of a convolution or a matrix product.
    Low = |target, _| Some(target);
    /// A tensor that autocast widens to float32.
    Full = |_, _| Some(DType::F32);
    /// One that it widens on a GPU alone.
    FullOnGpu = full_on_gpu;
}

fn full_on_gpu(_: DType, on_gpu: bool) -> Option<DType> {
    on_gpu.then_some(DType::F32)
}

/// Widens the operands of the elementwise ops that run in float32 on a GPU.
#[inline]
pub fn cast_operands(py: Python, op: Pointwise, operands: &mut [TensorOrNumber]) -> PyResult<()> {
    use Pointwise::*;
    let ranges_widely = matches!(op, Exp | Expm1 | Log | Log1p | Log2 | Log10 | Softplus)
        || matches!(op, Pow | Square | Reciprocal | Rsqrt | Acos | Asin | Tan | Sinh | Cosh);
    if ranges_widely && TARGETS.get()[1].is_some() {
        for operand in operands {
            if let Arg::Tensor(tensor) = &mut operand.0 {
                *tensor = cast(py, tensor.clone(), full_on_gpu)?;
            }
        }
    }
    Ok(())
}

#[pyfunction]
fn get_autocast() -> (Option<Dt>, Option<Dt>) {
    TARGETS.get().map(|target| target.map(Dt)).into()
}

#[pyfunction]
#[pyo3(signature = (cpu, cuda, /))]
fn set_autocast(cpu: Option<Dt>, cuda: Option<Dt>) {
    TARGETS.set([cpu, cuda].map(|target| target.map(|dtype| dtype.0)));
}

pub fn register(module: &Bound<PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(get_autocast, module)?)?;
    module.add_function(wrap_pyfunction!(set_autocast, module)?)
}
