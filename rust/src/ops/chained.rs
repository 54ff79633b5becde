//! Elementwise ops on a GPU that run as one kernel.
//!
//! While a thread queues, such an op defers its value. The next one computes that value again
//! instead of reading it, so one that nothing else needs never gets memory. Each link rounds as if
//! it had been stored, so the bits are those of separate kernels.

use std::sync::Arc;

use super::prelude::*;
use crate::backend::{Chain, Constant, Link, Pointwise, Term};
use crate::storage::{Backend, Input, Recipe, launch_as_stored};

/// More would cost more to read than the values in between do.
const MOST_ARRAYS: usize = 5;

/// All its arrays have the shape and the dtype of its value.
#[derive(Default)]
struct Chained {
    chain: Chain,
    arrays: SmallVec<[Array; 4]>,
}

impl Chained {
    /// `op`, after the chains that `earlier` finds for its inputs.
    fn new(op: Pointwise, inputs: &[Input], earlier: impl Fn(&Array) -> Option<Arc<Self>>) -> Self {
        let mut all = Self::default();
        let terms = inputs.iter().map(|input| match input {
            Input::Scalar(value) => Term::Number(Constant(value.to_f64())),
            Input::Array(array) => match earlier(array) {
                Some(other) => all.include(&other),
                None => all.read(array),
            },
        });
        let link = Link { op, terms: terms.collect() };
        all.chain.links.push(link);
        all
    }

    fn read(&mut self, array: &Array) -> Term {
        let known = self.arrays.iter().position(|other| other.coincides(array));
        Term::Input(known.unwrap_or_else(|| {
            self.arrays.push(array.clone());
            self.arrays.len() - 1
        }))
    }

    /// Adds the links of another, and returns its result.
    fn include(&mut self, other: &Self) -> Term {
        let first = self.chain.links.len();
        for Link { op, terms } in &other.chain.links {
            let terms = terms.iter().map(|&term| match term {
                Term::Input(index) => self.read(&other.arrays[index]),
                Term::Link(index) => Term::Link(first + index),
                Term::Number(_) => term,
            });
            let link = Link { op: *op, terms: terms.collect() };
            self.chain.links.push(link);
        }
        Term::Link(self.chain.links.len() - 1)
    }

    fn fits_a_kernel(&self) -> bool {
        let numbers = self.chain.terms().filter(|term| matches!(term, Term::Number(_))).count();
        self.arrays.len() <= MOST_ARRAYS
            && self.arrays.len() + numbers <= Chain::MOST_GPU_SOURCES
            && self.chain.links.len() <= Chain::MOST_LINKS
    }
}

impl Recipe for Chained {
    fn sources(&self) -> Vec<&Array> {
        self.arrays.iter().collect()
    }

    fn compute(&self, output: Out) -> Result<()> {
        let args = (self.arrays.iter().collect_few::<[_; 4]>(), output);
        launch_as_stored("elementwise", args, |backend, (arrays, output)| match backend {
            Backend::Cuda(gpu) => gpu.chain(&self.chain, &arrays, output),
            Backend::Cpu(_) => unreachable!("plans join the chains of the CPU"),
        })
    }
}

/// Whether the next elementwise op can take over the array's work.
pub fn is_chained(array: &Array) -> bool {
    array.recipe::<Chained>().is_some()
}

/// Defers `op`, or runs it with the deferred ops before it. `false` if it is to run by itself.
/// The inputs have the shape of the output, which is none of them.
pub fn map(op: Pointwise, inputs: &[Input], output: &Array) -> Result<bool> {
    let arrays = || {
        inputs.iter().filter_map(|input| match input {
            Input::Array(array) => Some(array),
            Input::Scalar(_) => None,
        })
    };
    let can_wait = output.is_whole_and_unallocated();
    let joins = output.dtype.is_float()
        && (can_wait || arrays().any(is_chained))
        && arrays().all(|array| array.dtype == output.dtype);
    if !joins {
        return Ok(false);
    }
    let chained = Some(Chained::new(op, inputs, Array::recipe))
        .filter(Chained::fits_a_kernel)
        .unwrap_or_else(|| Chained::new(op, inputs, |_| None));
    if can_wait { output.defer(chained) } else { chained.compute(Out(output)) }.map(|()| true)
}
