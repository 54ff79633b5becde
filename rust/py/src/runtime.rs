//! Threads, instruction sets and the choice of convolution algorithm.

use faltung::ConvAlgorithm;
use faltung::internal::{Isa, Parallel, Queueing, Team, profile, switch_queueing};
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

/// 0 runs this thread's kernels at once, 1 queues them, and 2 also those that read the memory of
/// other libraries. Returns the number from before.
#[pyfunction]
#[pyo3(signature = (level, /))]
fn set_queueing(level: usize) -> usize {
    const LEVELS: [Option<Queueing>; 3] = [None, Some(Queueing::Own), Some(Queueing::Shared)];
    let before = switch_queueing(LEVELS[level.min(2)]);
    LEVELS.iter().take_while(|known| **known != before).count()
}

#[pyfunction]
fn is_profiling() -> bool {
    profile::is_on()
}

/// Returns the name and the seconds of each step since the last call.
#[pyfunction]
#[pyo3(signature = (is_on, /))]
fn set_profiling(is_on: bool) -> Vec<profile::Entry> {
    profile::switch(is_on)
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
    others: get_num_threads, lend_threads, get_isa, available_isas, set_queueing, is_profiling, set_profiling;

    fn set_num_threads(count: Int) -> () {
        faltung::set_num_threads(count.size("set_num_threads", "the number")?)
    }

    fn finish_queue() -> () {
        faltung::internal::finish_queue()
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
