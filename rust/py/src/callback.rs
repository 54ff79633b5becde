//! Calls from the crate into Python and into other libraries.
//!
//! Before 3.14, an exiting interpreter ends a daemon thread by unwinding its stack, and the
//! process aborts if that reaches Rust. Such a thread is put to sleep for good, as 3.14 does.
#![allow(unsafe_code)]

use std::hint::black_box;

use pyo3::prelude::*;
use pyo3::types::PyTuple;
use pyo3::{FromPyObject, ffi};

use crate::fork;

/// Runs `call`, which calls one `extern "C-unwind"` function and cannot panic.
#[inline(never)]
pub fn sleep_if_ended<R>(call: impl FnOnce() -> R) -> R {
    struct Sleep;

    impl Drop for Sleep {
        fn drop(&mut self) {
            loop {
                std::thread::park();
            }
        }
    }

    let guard = Sleep;
    let result = call();
    std::mem::forget(guard);
    result
}

/// Calls a Python function from within the crate, at a point where no lock is held.
pub fn call_python<R: for<'a, 'py> FromPyObject<'a, 'py, Error = PyErr>>(
    function: &Py<PyAny>,
    arguments: impl for<'py> IntoPyObject<'py, Output = Bound<'py, PyTuple>, Error: Into<PyErr>>,
) -> PyResult<R> {
    type Object = *mut ffi::PyObject;
    type Declared = unsafe extern "C" fn(Object, Object) -> Object;
    type Unwinding = unsafe extern "C-unwind" fn(Object, Object) -> Object;
    // SAFETY: the two differ only in that the second may unwind. `black_box` keeps the compiler
    // from finding the declaration again.
    let call =
        unsafe { std::mem::transmute::<Declared, Unwinding>(black_box(ffi::PyObject_CallObject)) };
    fork::outside(|py| {
        let arguments = arguments.into_pyobject(py).map_err(Into::into)?;
        // SAFETY: the thread is attached, both objects are alive, and the result is a new reference.
        let result = unsafe {
            let result = sleep_if_ended(|| call(function.as_ptr(), arguments.as_ptr()));
            Bound::from_owned_ptr_or_err(py, result)?
        };
        result.extract()
    })
}
