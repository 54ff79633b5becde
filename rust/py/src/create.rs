//! New tensors, random ones included.

use std::sync::Arc;

use faltung::{Distribution, Tensor};
use pyo3::prelude::*;

use crate::args::{Extents, Float, Int};
use crate::call::functions;
use crate::size::Number;
use crate::tensor::T;
use crate::types::{Dt, PyDevice};

/// A source of random numbers.
#[pyclass(frozen, from_py_object, module = "faltung._native")]
#[derive(Clone, Default)]
pub struct Generator(Option<Arc<faltung::Generator>>);

impl Generator {
    /// Without a generator of its own, this stands for the global one.
    fn get(&self) -> &faltung::Generator {
        self.0.as_deref().unwrap_or(faltung::Generator::global())
    }
}

#[pymethods]
impl Generator {
    #[new]
    #[pyo3(signature = (seed, /))]
    fn new(seed: u64) -> Self {
        Self(Some(Arc::new(faltung::Generator::new(seed))))
    }

    #[getter]
    fn state(&self) -> (u64, u64) {
        self.get().state()
    }

    #[setter]
    fn set_state(&self, state: (u64, u64)) {
        self.get().set_state(state);
    }
}

fn draw(out: &Tensor, from: Distribution, generator: Option<Generator>) -> faltung::Result<()> {
    out.randomize(from, generator.unwrap_or_default().get())
}

functions! {
    classes: Generator;

    fn empty(shape: Extents, dtype: Dt, device: Option<PyDevice>) -> T {
        Tensor::filled(shape.0, None, dtype.0, PyDevice::or_cpu(device))
    }

    fn empty_like(input: T, dtype: Dt, device: PyDevice) -> T {
        input.empty_like(dtype.0, device.get())
    }

    fn full(shape: Extents, value: Number, dtype: Dt, device: Option<PyDevice>) -> T {
        Tensor::filled(shape.0, Some(value.0), dtype.0, PyDevice::or_cpu(device))
    }

    fn arange(start: Number, end: Number, step: Number, dtype: Dt, device: Option<PyDevice>) -> T {
        Tensor::range([start.0, end.0, step.0], dtype.0, PyDevice::or_cpu(device))
    }

    fn uniform_(out: T, low: Float, high: Float, generator: Option<Generator>) -> () {
        draw(&out, Distribution::Uniform { low: low.0, high: high.0 }, generator)
    }

    fn normal_(out: T, mean: Float, std: Float, generator: Option<Generator>) -> () {
        draw(&out, Distribution::Normal { mean: mean.0, std: std.0 }, generator)
    }

    fn randint_(out: T, low: Int, high: Int, generator: Option<Generator>) -> () {
        draw(&out, Distribution::Integer { low: low.0 as i64, high: high.0 as i64 }, generator)
    }

    fn randperm(count: Int, device: Option<PyDevice>, generator: Option<Generator>) -> T {
        let count = count.size("randperm", "the length")?;
        Tensor::randperm(count, PyDevice::or_cpu(device), generator.unwrap_or_default().get())
    }
}
