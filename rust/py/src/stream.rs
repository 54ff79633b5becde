//! Running a frozen model chunk by chunk.

use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::call::run;
use crate::fork;
use crate::graph::to_python;
use crate::tensor::T;

/// Its lock is only taken without the GIL.
#[pyclass(frozen, module = "faltung._native")]
pub struct Stream(Mutex<faltung::Stream>);

impl From<faltung::Stream> for Stream {
    fn from(stream: faltung::Stream) -> Self {
        Self(Mutex::new(stream))
    }
}

impl Stream {
    fn with<R: Send>(&self, py: Python, body: fn(&mut faltung::Stream) -> R) -> R {
        py.detach(|| fork::inside(|| body(&mut self.0.lock())))
    }
}

#[pymethods]
impl Stream {
    #[pyo3(signature = (*inputs))]
    fn push(&self, py: Python, inputs: Vec<T>) -> PyResult<Vec<T>> {
        run(py, || self.0.lock().push_all(&T::unwrap_all(inputs))).map(T::wrap_all)
    }

    fn flush(&self, py: Python) -> PyResult<Vec<T>> {
        run(py, || self.0.lock().flush()).map(T::wrap_all)
    }

    fn reset(&self, py: Python) {
        self.with(py, faltung::Stream::reset);
    }

    #[pyo3(signature = (longest_chunk, /))]
    fn prepare(&self, py: Python, longest_chunk: usize) -> PyResult<()> {
        run(py, || self.0.lock().prepare(longest_chunk))
    }

    fn copy(&self, py: Python) -> PyResult<Self> {
        run(py, || self.0.lock().try_clone()).map(Self::from)
    }

    fn to_bytes<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyBytes>> {
        to_python(py, &run(py, || self.0.lock().to_bytes())?)
    }

    #[getter]
    fn receptive_field(&self, py: Python) -> usize {
        self.with(py, |stream| stream.receptive_field())
    }

    #[getter]
    fn delay(&self, py: Python) -> usize {
        self.with(py, |stream| stream.delay())
    }

    #[getter]
    fn buffered_bytes(&self, py: Python) -> usize {
        self.with(py, |stream| stream.buffered_bytes())
    }
}
