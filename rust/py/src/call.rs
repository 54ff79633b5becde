//! How Python calls the crate: without the GIL, and with every failure as an ordinary exception.

use std::error::Error as _;
use std::panic::{AssertUnwindSafe, catch_unwind};

use faltung::{Error, ErrorKind};
use pyo3::exceptions::{
    PyIndexError, PyMemoryError, PyNotImplementedError, PyRuntimeError, PyTypeError, PyValueError,
};
use pyo3::prelude::*;

use crate::{fork, recycling, reserve};

pub fn exception(py: Python, error: &Error) -> PyErr {
    if let Some(raised) = error.source().and_then(|source| source.downcast_ref::<PyErr>()) {
        return raised.clone_ref(py);
    }
    let message = error.to_string();
    match error.kind() {
        ErrorKind::Value => PyValueError::new_err(message),
        ErrorKind::Type => PyTypeError::new_err(message),
        ErrorKind::Index => PyIndexError::new_err(message),
        ErrorKind::Memory => {
            recycling::stop();
            PyMemoryError::new_err(message)
        }
        ErrorKind::Unsupported => PyNotImplementedError::new_err(message),
        _ => PyRuntimeError::new_err(message),
    }
}

/// Runs `body` with the GIL released. A panic is a bug, but must not escape `except Exception`.
pub fn run<R: Send>(py: Python, body: impl FnOnce() -> faltung::Result<R> + Send) -> PyResult<R> {
    run_either(py, false, body)
}

/// Like [`run`], but it may keep the GIL, since releasing that costs more than taking a view.
#[inline]
pub fn run_either<R: Send>(
    py: Python,
    keeps_gil: bool,
    body: impl FnOnce() -> faltung::Result<R> + Send,
) -> PyResult<R> {
    // The closure is borrowed, or each of the calls below would copy all that it captures.
    let mut body = Some(body);
    let body = AssertUnwindSafe(|| {
        recycling::start();
        reserve::ensure()?;
        body.take().expect("it runs once")()
    });
    match if keeps_gil {
        catch_unwind(body)
    } else {
        py.detach(|| fork::inside(|| catch_unwind(body)))
    } {
        Ok(result) => result.map_err(|error| exception(py, &error)),
        Err(payload) => Err(bug(&*payload)),
    }
}

fn bug(payload: &(dyn std::any::Any + Send)) -> PyErr {
    let text = payload.downcast_ref::<String>().map(String::as_str);
    let text = text.or(payload.downcast_ref::<&str>().copied()).unwrap_or("a panic");
    PyRuntimeError::new_err(format!("internal error in faltung, please report it: {text}"))
}

/// Defines functions with positional arguments whose bodies go through [`run`], and a `register`
/// that adds them to the module, along with the listed classes and hand-written functions. A body
/// may give the crate's own `Tensor` where the signature says `T`. One that runs no kernel may
/// be marked `#[keeps_gil]`.
macro_rules! functions {
    (
        $(classes: $($class:ty),+;)?
        $(others: $($other:ident),+;)?
        $($(#[$gil:ident])? fn $name:ident($($arg:ident: $type:ty),*) -> $output:ty { $($body:tt)* })*
    ) => {
        $(
            #[pyo3::pyfunction]
            #[pyo3(signature = ($($arg,)* /))]
            #[allow(clippy::too_many_arguments, clippy::needless_question_mark)]
            fn $name(py: pyo3::Python, $($arg: $type),*) -> pyo3::PyResult<$output> {
                let keeps_gil = stringify!($($gil)?) == "keeps_gil";
                $crate::call::run_either(py, keeps_gil, move || -> faltung::Result<_> { $($body)* }).map(Into::into)
            }
        )*

        pub fn register(module: &pyo3::Bound<pyo3::types::PyModule>) -> pyo3::PyResult<()> {
            use pyo3::types::PyModuleMethods;
            $($(module.add_class::<$class>()?;)+)?
            $($(module.add_function(pyo3::wrap_pyfunction!($other, module)?)?;)+)?
            $(module.add_function(pyo3::wrap_pyfunction!($name, module)?)?;)*
            Ok(())
        }
    };
}

pub(crate) use functions;
