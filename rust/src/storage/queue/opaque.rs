//! Work that no plan can fuse, but that waits in the queue so that its inputs can.
#![allow(unsafe_code)]

use std::sync::Arc;

use super::in_mode;
use crate::base::Result;
use crate::plan::{Buffer, Place, Task};
use crate::storage::{Allocation, Array, Storage};

type Work = dyn Fn(&[Array], &[Array]) -> Result<()> + Send + Sync;

/// Fills its outputs from its inputs, on any thread, and keeps neither.
#[derive(Clone)]
pub struct Opaque(Arc<Work>);

impl Opaque {
    pub fn new(work: impl Fn(&[Array], &[Array]) -> Result<()> + Send + Sync + 'static) -> Self {
        Self(Arc::new(work))
    }

    pub(super) fn run(&self, task: &Task, array: impl Fn(&Place) -> Result<Array>) -> Result<()> {
        let arrays = task.places().map(array).collect::<Result<Vec<_>>>()?;
        let (inputs, outputs) = arrays.split_at(task.inputs.len());
        in_mode(None, || {
            self.0(inputs, outputs)?;
            // A recipe would read its sources after other values have taken their place.
            outputs.iter().try_for_each(Array::materialize)
        })
    }
}

/// # Safety
/// As for `Plan::run`.
pub unsafe fn run_at(
    work: &Opaque,
    task: &Task,
    buffers: &[Buffer],
    addresses: &[usize],
) -> Result<()> {
    work.run(task, |&Place { buffer, ref layout, dtype }| {
        let memory = Allocation::Borrowed { address: addresses[buffer], _arena: None };
        let storage = Storage::on_host(memory, buffers[buffer].bytes)?;
        Ok(Array::new(storage, layout.clone(), dtype))
    })
}
