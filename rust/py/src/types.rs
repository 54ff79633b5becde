//! `dtype` and `device`.

use faltung::{DType, Device};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyString, PyType};

use crate::args::{Int, from_python, wrong_type};

/// The type of a tensor's elements.
#[pyclass(frozen, name = "dtype", module = "faltung")]
pub struct PyDType(DType);

#[pymethods]
impl PyDType {
    #[getter]
    fn name(&self) -> &'static str {
        self.0.name()
    }

    #[getter]
    fn itemsize(&self) -> usize {
        self.0.size()
    }

    #[getter]
    fn is_floating_point(&self) -> bool {
        self.0.is_float()
    }

    fn __repr__(&self) -> String {
        format!("faltung.{}", self.0)
    }

    /// Pickles by name, so that there stays one object per dtype.
    fn __reduce__(&self) -> &'static str {
        self.0.name()
    }
}

/// A dtype on its way in or out.
#[derive(Clone, Copy)]
pub struct Dt(pub DType);

from_python!(Dt, |object| match object.cast::<PyDType>() {
    Ok(dtype) => Ok(Self(dtype.get().0)),
    Err(_) => Err(wrong_type("a dtype such as faltung.float32", object)),
});

impl<'py> IntoPyObject<'py> for Dt {
    type Target = PyDType;
    type Output = Bound<'py, PyDType>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        static OBJECTS: [PyOnceLock<Py<PyDType>>; DType::ALL.len()] =
            [const { PyOnceLock::new() }; _];
        let object =
            OBJECTS[self.0 as usize].get_or_try_init(py, || Py::new(py, PyDType(self.0)))?;
        Ok(object.bind(py).clone())
    }
}

/// Where a tensor lives: `"cpu"`, `"cuda"` or `"cuda:N"`.
#[pyclass(frozen, eq, hash, from_py_object, name = "device", module = "faltung")]
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct PyDevice {
    is_cuda: bool,
    index: Option<usize>,
}

#[pymethods]
impl PyDevice {
    #[new]
    #[pyo3(signature = (r#type, index = None))]
    fn new(r#type: &Bound<PyAny>, index: Option<Int>) -> PyResult<Self> {
        let mut name = match r#type.is_instance_of::<PyString>() || r#type.is_instance_of::<Self>()
        {
            true => r#type.str()?.to_cow()?.into_owned(),
            false => {
                let ordinal =
                    r#type.extract::<Int>().map_err(|_| wrong_type("a device", r#type))?;
                format!("cuda:{}", ordinal.0)
            }
        };
        if let Some(Int(index)) = index {
            name = format!("{name}:{index}");
        }
        let (kind, ordinal) = name.split_once(':').map_or((&*name, None), |(k, n)| (k, Some(n)));
        match (kind, ordinal.map(str::parse::<u16>).transpose()) {
            ("cpu", Ok(None | Some(0))) => Ok(Device::Cpu.into()),
            ("cuda", Ok(index)) => Ok(Self { is_cuda: true, index: index.map(usize::from) }),
            _ => Err(PyValueError::new_err(format!(
                "device: got '{name}', but the devices are 'cpu', 'cuda' and 'cuda:N'"
            ))),
        }
    }

    #[getter]
    fn r#type(&self) -> &'static str {
        if self.is_cuda { "cuda" } else { "cpu" }
    }

    #[getter]
    fn index(&self) -> Option<usize> {
        self.index
    }

    fn __str__(&self) -> String {
        self.r#type().to_owned() + &self.index.map_or(String::new(), |index| format!(":{index}"))
    }

    fn __repr__(&self) -> String {
        let index = self.index.map_or(String::new(), |index| format!(", index={index}"));
        format!("device(type='{}'{index})", self.r#type())
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> (Bound<'py, PyType>, (String,)) {
        (py.get_type::<Self>(), (self.__str__(),))
    }
}

impl From<Device> for PyDevice {
    fn from(device: Device) -> Self {
        let index = if let Device::Cuda(index) = device { Some(index) } else { None };
        Self { is_cuda: index.is_some(), index }
    }
}

impl PyDevice {
    pub fn get(self) -> Device {
        if self.is_cuda { Device::Cuda(self.index.unwrap_or(0)) } else { Device::Cpu }
    }

    pub fn or_cpu(device: Option<Self>) -> Device {
        device.map_or(Device::Cpu, Self::get)
    }
}

pub fn register(module: &Bound<PyModule>) -> PyResult<()> {
    module.add_class::<PyDType>()?;
    module.add_class::<PyDevice>()?;
    DType::ALL.iter().try_for_each(|&dtype| {
        module.add(if dtype == DType::Bool { "bool_" } else { dtype.name() }, Dt(dtype))
    })
}
