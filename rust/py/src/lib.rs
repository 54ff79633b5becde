//! `faltung._native`: conversions, exceptions and DLPack around the crate. No arithmetic.
//!
//! The signatures are documented in `python/faltung/_native.pyi`.

mod args;
mod autocast;
mod autograd;
mod call;
mod callback;
mod create;
mod cuda;
mod dlpack;
mod fork;
mod graph;
mod layers;
mod maths;
mod numpy;
mod optim;
mod recurrent;
mod recycling;
mod reserve;
mod runtime;
mod size;
mod stream;
mod tensor;
mod types;
mod views;

use pyo3::prelude::*;

#[pymodule]
fn _native(module: &Bound<PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    fork::register(module.py())?;
    types::register(module)?;
    size::register(module)?;
    tensor::register(module)?;
    runtime::register(module)?;
    autocast::register(module)?;
    create::register(module)?;
    module.add("default_generator", create::Generator::default())?;
    cuda::register(module)?;
    dlpack::register(module)?;
    numpy::register(module)?;
    views::register(module)?;
    maths::register(module)?;
    layers::register(module)?;
    recurrent::register(module)?;
    autograd::register(module)?;
    graph::register(module)?;
    optim::register(module)
}
