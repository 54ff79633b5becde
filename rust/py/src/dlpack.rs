//! Sharing memory with other libraries through DLPack capsules, of both the versioned kind and the
//! older one. The other side's writes bypass our locks and version counters.
#![allow(unsafe_code)]

use std::cell::{Cell, RefCell};
use std::ffi::{CStr, c_void};
use std::ptr::NonNull;

use faltung::internal::{ForeignMemory, Loan, Memory};
use faltung::{DType, Device, Tensor};
use pyo3::exceptions::{PyBufferError, PyTypeError};
use pyo3::ffi;
use pyo3::prelude::*;

use crate::call::{exception, run};
use crate::callback::sleep_if_ended;
use crate::tensor::T;

const CPU: i32 = 1;
const CUDA: i32 = 2;
const READ_ONLY: u64 = 1;
const COPIED: u64 = 2;

/// DLPack's code for each dtype's kind of number.
const CODES: [(DType, u8); DType::ALL.len()] = [
    (DType::I8, 0),
    (DType::I16, 0),
    (DType::I32, 0),
    (DType::I64, 0),
    (DType::U8, 1),
    (DType::F16, 2),
    (DType::F32, 2),
    (DType::F64, 2),
    (DType::BF16, 4),
    (DType::Bool, 6),
];

#[repr(C)]
struct DlTensor {
    data: *mut u8,
    device_type: i32,
    device_id: i32,
    rank: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

type Deleter<M> = Option<unsafe extern "C-unwind" fn(*mut M)>;

#[repr(C)]
struct Legacy {
    tensor: DlTensor,
    context: *mut c_void,
    deleter: Deleter<Self>,
}

#[repr(C)]
struct Versioned {
    version: [u32; 2],
    context: *mut c_void,
    deleter: Deleter<Self>,
    flags: u64,
    tensor: DlTensor,
}

/// What a capsule points at.
trait Managed: Sized + 'static {
    const NAME: &CStr;
    /// The name of a capsule whose contents have been taken.
    const USED: &CStr;

    fn new(tensor: DlTensor, flags: u64, deleter: Deleter<Self>) -> PyResult<Self>;
    /// The description, and whether it is read-only.
    fn contents(&self) -> PyResult<(&DlTensor, bool)>;
    fn deleter(&self) -> Deleter<Self>;
}

impl Managed for Legacy {
    const NAME: &CStr = c"dltensor";
    const USED: &CStr = c"used_dltensor";

    fn new(tensor: DlTensor, flags: u64, deleter: Deleter<Self>) -> PyResult<Self> {
        if flags & READ_ONLY != 0 {
            return Err(PyBufferError::new_err("a read-only tensor needs DLPack 1.0 or later"));
        }
        Ok(Self { tensor, context: std::ptr::null_mut(), deleter })
    }

    fn contents(&self) -> PyResult<(&DlTensor, bool)> {
        Ok((&self.tensor, false))
    }

    fn deleter(&self) -> Deleter<Self> {
        self.deleter
    }
}

impl Managed for Versioned {
    const NAME: &CStr = c"dltensor_versioned";
    const USED: &CStr = c"used_dltensor_versioned";

    fn new(tensor: DlTensor, flags: u64, deleter: Deleter<Self>) -> PyResult<Self> {
        Ok(Self { version: [1, 0], context: std::ptr::null_mut(), deleter, flags, tensor })
    }

    fn contents(&self) -> PyResult<(&DlTensor, bool)> {
        match self.version {
            [1, _] => Ok((&self.tensor, self.flags & READ_ONLY != 0)),
            [major, _] => {
                Err(PyBufferError::new_err(format!("from_dlpack: DLPack {major} is unknown")))
            }
        }
    }

    fn deleter(&self) -> Deleter<Self> {
        self.deleter
    }
}

/// An export: the header that the consumer sees, then all that it points at.
#[repr(C)]
struct Export<M> {
    header: M,
    dims: Vec<i64>,
    loan: Loan,
}

unsafe extern "C-unwind" fn delete_export<M>(header: *mut M) {
    // SAFETY: the header is the first field of a boxed export, and is deleted once.
    drop(unsafe { Box::from_raw(header.cast::<Export<M>>()) });
}

unsafe extern "C" fn destroy_capsule<M: Managed>(capsule: *mut ffi::PyObject) {
    // SAFETY: a capsule that still has its first name was never consumed, and so owns its export.
    unsafe {
        if ffi::PyCapsule_IsValid(capsule, M::NAME.as_ptr()) == 1 {
            delete_export::<M>(ffi::PyCapsule_GetPointer(capsule, M::NAME.as_ptr()).cast());
        }
    }
}

/// The other side orders its work by our stream, so no work may be held back from it.
fn share_stream(py: Python<'_>, device: Device) -> PyResult<()> {
    match device {
        Device::Cuda(ordinal) => run(py, || faltung::cuda::stream(ordinal).map(drop)),
        _ => Ok(()),
    }
}

fn export<M: Managed>(py: Python<'_>, tensor: Tensor, is_copy: bool) -> PyResult<Bound<'_, PyAny>> {
    let loan =
        run(py, || tensor.check_readable("numpy() or tolist()").and_then(|()| tensor.lend()))?;
    share_stream(py, loan.spec().device)?;
    let (layout, rank, dtype) = (&loan.spec().layout, loan.spec().rank(), loan.spec().dtype);
    let dims: Vec<_> = layout.shape.iter().chain(&layout.strides).map(|&n| n as i64).collect();
    let (device_type, device_id) = match loan.spec().device {
        Device::Cuda(ordinal) => (CUDA, ordinal as i32),
        _ => (CPU, 0),
    };
    let (_, code) =
        CODES.into_iter().find(|(known, _)| *known == dtype).expect("every dtype has a code");
    let description = DlTensor {
        data: loan.address(),
        device_type,
        device_id,
        rank: rank as i32,
        code,
        bits: 8 * dtype.size() as u8,
        lanes: 1,
        shape: dims.as_ptr(),
        strides: dims[rank..].as_ptr(),
        byte_offset: 0,
    };
    let flags = u64::from(loan.is_read_only()) * READ_ONLY + u64::from(is_copy) * COPIED;
    let header = M::new(description, flags, Some(delete_export::<M>))?;
    let export = Box::into_raw(Box::new(Export { header, dims, loan }));
    // SAFETY: the name is static, and the capsule owns the export from here on.
    unsafe {
        let capsule =
            ffi::PyCapsule_New(export.cast(), M::NAME.as_ptr(), Some(destroy_capsule::<M>));
        Bound::from_owned_ptr_or_err(py, capsule)
    }
}

/// Another library's memory, which goes back to it on drop.
struct Import<M: Managed> {
    header: NonNull<M>,
    address: *mut u8,
}

// SAFETY: DLPack lets a deleter be called from any thread, and the header is only read.
unsafe impl<M: Managed> Send for Import<M> {}
// SAFETY: as above.
unsafe impl<M: Managed> Sync for Import<M> {}

impl<M: Managed> Memory for Import<M> {
    fn address(&self) -> *mut u8 {
        self.address
    }
}

impl<M: Managed> Drop for Import<M> {
    fn drop(&mut self) {
        let header = self.header;
        // SAFETY: consuming the capsule made the header ours to delete, once.
        delete_without_recursion(Box::new(move || unsafe {
            if let Some(delete) = header.as_ref().deleter() {
                sleep_if_ended(|| delete(header.as_ptr()));
            }
        }));
    }
}

/// Runs `deletion` after the one that this thread is in, if any. Memory that went back and forth
/// between libraries hangs on a chain of owners, which may be longer than the stack is deep.
fn delete_without_recursion(deletion: Box<dyn FnOnce()>) {
    type Queue = RefCell<Vec<Box<dyn FnOnce()>>>;
    // A pointer needs no destructor, so it serves even while the thread ends.
    thread_local!(static WAITING: Cell<*const Queue> = const { Cell::new(std::ptr::null()) });

    // SAFETY: it is null, or points into the frame of an outer call of this function.
    if let Some(waiting) = unsafe { WAITING.get().as_ref() } {
        return waiting.borrow_mut().push(deletion);
    }
    let (waiting, mut next) = (Queue::default(), Some(deletion));
    WAITING.set(&raw const waiting);
    while let Some(deletion) = next {
        deletion();
        next = waiting.borrow_mut().pop();
    }
    WAITING.set(std::ptr::null());
}

impl DlTensor {
    fn dtype(&self) -> PyResult<DType> {
        let fits = |(dtype, code): &(DType, u8)| {
            (*code, 8 * dtype.size(), 1) == (self.code, self.bits.into(), self.lanes)
        };
        CODES.into_iter().find(fits).map(|(dtype, _)| dtype).ok_or_else(|| {
            let kinds = ["int", "uint", "float", "opaque", "bfloat", "complex"];
            let kind = kinds.get(usize::from(self.code)).unwrap_or(&"unknown");
            PyTypeError::new_err(format!(
                "cannot share {kind}{} data; convert it to a real float, a signed integer, uint8 or bool",
                self.bits
            ))
        })
    }

    fn device(&self) -> PyResult<Device> {
        match (self.device_type, usize::try_from(self.device_id)) {
            (CPU, _) => Ok(Device::Cpu),
            (CUDA, Ok(ordinal)) => Ok(Device::Cuda(ordinal)),
            (other, _) => {
                Err(PyBufferError::new_err(format!("cannot share DLPack device type {other}")))
            }
        }
    }

    /// The shape, and the strides unless they are row-major.
    fn layout(&self) -> PyResult<(Vec<usize>, Option<Vec<usize>>)> {
        let read = |values: *const i64| {
            // SAFETY: the producer promises one value per axis.
            (0..self.rank.max(0) as usize).map(move |axis| unsafe { *values.add(axis) })
        };
        let refuse = |_| PyBufferError::new_err("cannot share data with negative strides; copy it");
        let shape: Vec<_> =
            read(self.shape).map(usize::try_from).collect::<Result<_, _>>().map_err(refuse)?;
        if self.strides.is_null() || shape.contains(&0) {
            return Ok((shape, None));
        }
        let stride =
            |(step, &size): (i64, _)| usize::try_from(if size == 1 { step.max(1) } else { step });
        let strides = read(self.strides).zip(&shape).map(stride).collect::<Result<_, _>>();
        Ok((shape, Some(strides.map_err(refuse)?)))
    }
}

/// `None` if the object is not an unused capsule of this kind.
fn import<M: Managed>(capsule: &Bound<PyAny>) -> PyResult<Option<Tensor>> {
    // SAFETY: the check takes any object, and the pointer of a valid capsule is never null.
    let header = unsafe {
        if ffi::PyCapsule_IsValid(capsule.as_ptr(), M::NAME.as_ptr()) != 1 {
            return Ok(None);
        }
        NonNull::new_unchecked(
            ffi::PyCapsule_GetPointer(capsule.as_ptr(), M::NAME.as_ptr()).cast::<M>(),
        )
    };
    // SAFETY: the capsule's name vouches for what it points at, and keeps that alive.
    let (described, read_only) = unsafe { header.as_ref() }.contents()?;
    let (dtype, device, (shape, strides)) =
        (described.dtype()?, described.device()?, described.layout()?);
    let address = match shape.contains(&0) {
        true => NonNull::<u64>::dangling().as_ptr().cast(),
        false => described.data.wrapping_add(described.byte_offset as usize),
    };
    if address.is_null() || !(address as usize).is_multiple_of(dtype.size()) {
        return Err(PyBufferError::new_err("cannot share misaligned data; copy it"));
    }
    share_stream(capsule.py(), device)?;
    // SAFETY: the name is static. From here on the header is ours to delete.
    unsafe { ffi::PyCapsule_SetName(capsule.as_ptr(), M::USED.as_ptr()) };
    let memory = Box::new(Import { header, address });
    // SAFETY: the producer keeps the elements valid until `memory` calls its deleter.
    let tensor = unsafe {
        Tensor::from_foreign(ForeignMemory { memory, shape, strides, dtype, device, read_only })
    };
    tensor.map(Some).map_err(|error| exception(capsule.py(), &error))
}

#[pyfunction]
#[pyo3(signature = (capsule, /))]
pub fn from_dlpack(capsule: &Bound<PyAny>) -> PyResult<T> {
    let tensor =
        import::<Versioned>(capsule).transpose().or_else(|| import::<Legacy>(capsule).transpose());
    let unusable =
        || Err(PyTypeError::new_err("from_dlpack: expected a DLPack capsule that is still unused"));
    tensor.unwrap_or_else(unusable).map(T)
}

#[pyfunction]
#[pyo3(signature = (input, versioned, is_copy = false, /))]
pub fn to_dlpack(
    py: Python<'_>,
    input: T,
    versioned: bool,
    is_copy: bool,
) -> PyResult<Bound<'_, PyAny>> {
    if versioned {
        export::<Versioned>(py, input.0, is_copy)
    } else {
        export::<Legacy>(py, input.0, is_copy)
    }
}

pub fn register(module: &Bound<PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(from_dlpack, module)?)?;
    module.add_function(wrap_pyfunction!(to_dlpack, module)?)
}
