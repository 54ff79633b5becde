//! Threads, instruction sets and the choice of convolution algorithm.

use faltung::ConvAlgorithm;
use faltung::internal::{Isa, Parallel, Team};
use pyo3::prelude::*;

use crate::args::{Int, bad_value};
use crate::call::functions;

#[pyfunction]
fn get_num_threads() -> usize {
    faltung::num_threads()
}

/// This thread's ops get `size` threads from the `GOMP_parallel` at an address, or from our pool if
/// that is 0. A size of 0 ends the loan.
#[pyfunction]
#[pyo3(signature = (size, parallel, /))]
#[allow(unsafe_code)]
fn lend_threads(size: usize, parallel: usize) {
    // SAFETY: the caller has looked the address up by that name.
    unsafe {
        let parallel = std::mem::transmute::<usize, Option<Parallel>>(parallel);
        Team::lend((size > 0).then_some(Team { size, parallel }));
    }
}

#[pyfunction]
fn get_isa() -> &'static str {
    Isa::current().name()
}

#[pyfunction]
fn available_isas() -> Vec<&'static str> {
    Isa::available().map(Isa::name).collect()
}

const ALGORITHMS: &[(&str, ConvAlgorithm)] = &[
    ("auto", ConvAlgorithm::Auto),
    ("direct", ConvAlgorithm::Direct),
    ("gemm", ConvAlgorithm::Gemm),
    ("depthwise", ConvAlgorithm::Depthwise),
    ("thin", ConvAlgorithm::Thin),
    ("winograd", ConvAlgorithm::Winograd),
    ("toeplitz", ConvAlgorithm::Toeplitz),
];

functions! {
    others: get_num_threads, lend_threads, get_isa, available_isas;

    fn set_num_threads(count: Int) -> () {
        faltung::set_num_threads(count.size("set_num_threads", "the number")?)
    }

    fn set_isa(name: &str) -> () {
        Isa::select(name)
    }

    fn set_conv_algorithm(name: &str) -> &'static str {
        let Some(&(_, algorithm)) = ALGORITHMS.iter().find(|(known, _)| *known == name) else {
            let names: Vec<_> = ALGORITHMS.iter().map(|(name, _)| name).collect();
            return Err(bad_value(format!("conv_algorithm: got '{name}'; use one of {names:?}")));
        };
        let previous = faltung::set_conv_algorithm(algorithm);
        Ok(ALGORITHMS.iter().find(|(_, known)| *known == previous).map_or("auto", |(name, _)| name))
    }
}
