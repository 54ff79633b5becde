//! Recording a forward pass, and running it frozen or as a stream.

use faltung::Tensor;
use faltung::internal::{Recorded, RecorderOptions};
use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::call::run;
use crate::callback::call_python;
use crate::fork;
use crate::tensor::T;
use crate::types::{Dt, PyDevice};

/// An input, and one of its axes.
type Axis = (usize, usize);
type Named = Vec<(String, T)>;

fn unwrap_named(tensors: Named) -> Vec<(String, Tensor)> {
    tensors.into_iter().map(|(name, tensor)| (name, tensor.0)).collect()
}

#[pyclass(frozen, module = "faltung._native")]
struct Recorder(faltung::internal::Recorder);

#[pymethods]
impl Recorder {
    #[new]
    #[pyo3(signature = (feature, inputs, fixed, ops, locate, /))]
    fn new(
        feature: String,
        inputs: Vec<T>,
        fixed: Vec<Axis>,
        ops: Option<Vec<String>>,
        locate: Py<PyAny>,
    ) -> Self {
        let locate = move || call_python::<String>(&locate, ()).unwrap_or_default();
        let options = RecorderOptions { feature, fixed, ops, locate: Box::new(locate) };
        Self(faltung::internal::Recorder::new(&T::unwrap_all(inputs), options))
    }

    #[pyo3(signature = (body, /))]
    fn run<'py>(&self, body: Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        self.0.run(|| body.call0())
    }

    #[pyo3(signature = (outputs, nesting, weights, /))]
    fn finish(
        &self,
        py: Python,
        outputs: Vec<T>,
        nesting: &str,
        weights: Named,
    ) -> PyResult<(String, Named, u64)> {
        let Recorded { graph, constants, digest } =
            run(py, || self.0.finish(&T::unwrap_all(outputs), nesting, &unwrap_named(weights)))?;
        Ok((graph, constants.into_iter().map(|(name, tensor)| (name, T(tensor))).collect(), digest))
    }
}

#[pyclass(frozen, module = "faltung._native")]
struct Frozen(faltung::Frozen);

#[pymethods]
impl Frozen {
    #[new]
    #[pyo3(signature = (graph, constants, device, /))]
    fn new(py: Python, graph: &str, constants: Named, device: PyDevice) -> PyResult<Self> {
        run(py, || faltung::Frozen::from_parts(graph, unwrap_named(constants), device.get()))
            .map(Self)
    }

    #[staticmethod]
    #[pyo3(signature = (data, device, /))]
    fn from_bytes(py: Python, data: &[u8], device: PyDevice) -> PyResult<Self> {
        run(py, || faltung::Frozen::from_bytes(data, device.get())).map(Self)
    }

    fn to_bytes<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyBytes>> {
        let bytes = run(py, || self.0.to_bytes())?;
        // `PyBytes::new` would panic if there is no memory.
        PyBytes::new_with(py, bytes.len(), |copy| {
            copy.copy_from_slice(&bytes);
            Ok(())
        })
    }

    #[pyo3(signature = (device, /))]
    fn to(&self, py: Python, device: PyDevice) -> PyResult<Self> {
        run(py, || self.0.to_device(device.get())).map(Self)
    }

    #[getter]
    fn device(&self) -> PyDevice {
        self.0.device().into()
    }

    #[getter]
    fn dtypes(&self) -> Vec<Dt> {
        self.0.inputs().into_iter().map(|(dtype, _)| Dt(dtype)).collect()
    }

    #[getter]
    fn shapes(&self) -> Vec<Vec<usize>> {
        self.0.inputs().into_iter().map(|(_, shape)| shape.to_vec()).collect()
    }

    #[getter]
    fn nesting(&self) -> String {
        self.0.nesting()
    }

    #[getter]
    fn kernels(&self, py: Python) -> PyResult<Vec<String>> {
        run(py, || self.0.kernels())
    }

    #[pyo3(signature = (axes, /))]
    fn obstacle(&self, py: Python, axes: Vec<Axis>) -> PyResult<Option<String>> {
        run(py, || Ok(self.0.obstacle(&axes)))
    }

    #[pyo3(signature = (inputs, /))]
    fn run(&self, py: Python, inputs: Vec<T>) -> PyResult<Vec<T>> {
        run(py, || self.0.run(&T::unwrap_all(inputs))).map(T::wrap_all)
    }

    #[pyo3(signature = (time_axis, /))]
    fn stream(&self, py: Python, time_axis: usize) -> PyResult<Stream> {
        run(py, || self.0.stream(time_axis)).map(|stream| Stream(Mutex::new(stream)))
    }
}

/// Its lock is only taken without the GIL.
#[pyclass(frozen, module = "faltung._native")]
struct Stream(Mutex<faltung::Stream>);

impl Stream {
    fn with<R: Send>(&self, py: Python, body: fn(&mut faltung::Stream) -> R) -> R {
        py.detach(|| fork::inside(|| body(&mut self.0.lock())))
    }
}

#[pymethods]
impl Stream {
    #[pyo3(signature = (chunk, /))]
    fn push(&self, py: Python, chunk: T) -> PyResult<Vec<T>> {
        run(py, || self.0.lock().push(&chunk)).map(T::wrap_all)
    }

    fn flush(&self, py: Python) -> PyResult<Vec<T>> {
        run(py, || self.0.lock().flush()).map(T::wrap_all)
    }

    fn reset(&self, py: Python) {
        self.with(py, faltung::Stream::reset);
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

pub fn register(module: &Bound<PyModule>) -> PyResult<()> {
    module.add_class::<Recorder>()?;
    module.add_class::<Frozen>()?;
    module.add_class::<Stream>()
}
