//! Recording a forward pass, and running it frozen.

use faltung::internal::{Recorded, RecorderOptions};
use faltung::{DType, Tensor};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyTuple};

use crate::call::run;
use crate::callback::call_python;
use crate::numpy::{shared_array, to_numpy};
use crate::stream::Stream;
use crate::tensor::{T, TensorBase};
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
    #[pyo3(signature = (feature, inputs, fixed, ops, locate, identify, /))]
    fn new(
        feature: String,
        inputs: Vec<T>,
        fixed: Vec<Axis>,
        ops: Option<Vec<String>>,
        locate: Py<PyAny>,
        identify: Py<PyAny>,
    ) -> Self {
        let locate = move || call_python::<String>(&locate, ()).unwrap_or_default();
        let identify = Box::new(move || call_python(&identify, ()).unwrap_or_default());
        let options = RecorderOptions { feature, fixed, ops, locate: Box::new(locate), identify };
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
        to_python(py, &run(py, || self.0.to_bytes())?)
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

    #[pyo3(signature = (inputs, convert, /))]
    fn run<'py>(
        &self,
        inputs: &Bound<'py, PyTuple>,
        convert: &Bound<'py, PyAny>,
    ) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let (py, wanted, device) = (inputs.py(), self.0.inputs(), self.0.device());
        if inputs.len() != wanted.len() {
            let message =
                format!("the model takes {} inputs, but got {}", wanted.len(), inputs.len());
            return Err(PyTypeError::new_err(message));
        }
        let to_tensor = |(input, (dtype, _)): (Bound<PyAny>, (DType, _))| {
            if let Ok(tensor) = input.cast::<TensorBase>() {
                return Ok(tensor.get().0.clone());
            }
            match shared_array(&input).filter(|x| (x.dtype(), x.device()) == (dtype, device)) {
                Some(tensor) => Ok(tensor),
                None => {
                    Ok(convert.call1((input, Dt(dtype), PyDevice::from(device)))?.extract::<T>()?.0)
                }
            }
        };
        let tensors = inputs.iter().zip(wanted).map(to_tensor).collect::<PyResult<Vec<_>>>()?;
        let gives_arrays = !inputs.get_item(0)?.is_instance_of::<TensorBase>();
        let outputs = run(py, || self.0.run(&tensors))?.into_iter().map(T);
        outputs.map(|x| if gives_arrays { to_numpy(py, x) } else { x.into_pyobject(py) }).collect()
    }

    #[pyo3(signature = (*time_axes))]
    fn stream(&self, py: Python, time_axes: Vec<Option<usize>>) -> PyResult<Stream> {
        run(py, || faltung::Stream::new(&self.0, &time_axes)).map(Stream::from)
    }

    #[pyo3(signature = (state, /))]
    fn resume(&self, py: Python, state: &[u8]) -> PyResult<Stream> {
        run(py, || faltung::Stream::from_bytes(&self.0, state)).map(Stream::from)
    }
}

/// `PyBytes::new` would panic if there is no memory.
pub fn to_python<'py>(py: Python<'py>, bytes: &[u8]) -> PyResult<Bound<'py, PyBytes>> {
    PyBytes::new_with(py, bytes.len(), |copy| {
        copy.copy_from_slice(bytes);
        Ok(())
    })
}

pub fn register(module: &Bound<PyModule>) -> PyResult<()> {
    module.add_class::<Recorder>()?;
    module.add_class::<Frozen>()?;
    module.add_class::<Stream>()
}
