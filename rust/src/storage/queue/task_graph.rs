//! The tasks that some storages wait for, and all the storages that those touch.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::opaque::Opaque;
use super::{Action, Queued};
use crate::base::Spec;
use crate::plan::{Buffer, Kernel, Origin, Place, Task};
use crate::storage::Storage;

/// Storages are numbered by their place in `storages`.
#[derive(Default)]
pub struct TaskGraph {
    /// Each once.
    pub storages: Vec<Arc<Storage>>,
    /// For each, whether it has a task.
    pub is_queued: Vec<bool>,
    numbers: FxHashMap<usize, usize>,
    /// In the order in which they were queued.
    pub tasks: Vec<Arc<Queued>>,
}

/// What a plan is made from, with the graph's number for each buffer that is a storage.
pub struct Work {
    pub tasks: Vec<Task>,
    pub buffers: Vec<Buffer>,
    pub storages: Vec<Option<usize>>,
    /// By the numbers of the opaque tasks.
    pub opaque: Vec<Opaque>,
}

impl TaskGraph {
    /// A storage that `is_underway` counts as having its value.
    pub fn new(
        roots: impl IntoIterator<Item = Arc<Storage>>,
        is_underway: impl Fn(&Storage) -> bool,
    ) -> Self {
        let mut graph = Self::default();
        roots.into_iter().for_each(|root| graph.add(&root));
        while let Some(storage) = graph.storages.get(graph.is_queued.len()) {
            let mut tasks = storage.sealed_tasks();
            if !tasks.is_empty() && is_underway(storage) {
                tasks.clear();
            }
            graph.is_queued.push(!tasks.is_empty());
            for task in tasks {
                task.inputs.iter().for_each(|input| graph.add(input.storage()));
                task.outputs
                    .iter()
                    .filter_map(|(x, _)| x.upgrade())
                    .for_each(|output| graph.add(&output));
                graph.tasks.push(task);
            }
        }
        graph.tasks.sort_by_key(|task| task.sequence);
        graph.tasks.dedup_by_key(|task| task.sequence);
        graph
    }

    fn add(&mut self, storage: &Arc<Storage>) {
        self.numbers.entry(Arc::as_ptr(storage) as usize).or_insert_with(|| {
            self.storages.push(storage.clone());
            self.storages.len() - 1
        });
    }

    pub fn number(&self, storage: *const Storage) -> Option<usize> {
        self.numbers.get(&(storage as usize)).copied()
    }

    pub fn inputs<'a>(&'a self, task: &'a Queued) -> impl Iterator<Item = usize> + 'a {
        task.inputs.iter().filter_map(|input| self.number(Arc::as_ptr(input.storage())))
    }

    /// The outputs of a task that are alive and not yet computed.
    pub fn outputs<'a>(&'a self, task: &'a Queued) -> impl Iterator<Item = usize> + 'a {
        let alive = task.outputs.iter().filter_map(|(output, _)| self.number(output.as_ptr()));
        alive.filter(|&output| self.is_queued[output])
    }

    /// The tasks that the wanted storages need. Buffers are numbered as they turn up, so that the
    /// same work on other storages looks the same.
    pub fn work(&self, is_wanted: &[bool]) -> Work {
        let (mut is_needed, mut needed) = (is_wanted.to_vec(), vec![]);
        for task in self.tasks.iter().rev() {
            if self.outputs(task).any(|output| is_needed[output]) {
                self.inputs(task).for_each(|input| is_needed[input] = true);
                needed.push(task);
            }
        }
        let (mut buffers, mut storages) = (vec![], vec![]);
        let mut known = vec![None; self.storages.len()];
        let mut place = |storage: Option<usize>, spec: &Spec| {
            let buffer = storage.and_then(|storage| known[storage]).unwrap_or_else(|| {
                let origin = match storage {
                    Some(storage) if !self.is_queued[storage] => Origin::Given,
                    Some(storage) if is_wanted[storage] => Origin::Wanted,
                    _ => Origin::Internal,
                };
                let alone = spec.layout.end() * spec.dtype.size();
                let bytes = storage.map_or(alone, |storage| self.storages[storage].bytes);
                storage.inspect(|&storage| known[storage] = Some(buffers.len()));
                buffers.push(Buffer { bytes, origin });
                storages.push(storage);
                buffers.len() - 1
            });
            Place { buffer, layout: spec.layout.clone(), dtype: spec.dtype }
        };
        let (mut tasks, mut opaque) = (Vec::with_capacity(needed.len()), vec![]);
        for task in needed.into_iter().rev() {
            let inputs = self.inputs(task).zip(&task.inputs);
            let inputs = inputs.map(|(number, input)| place(Some(number), input)).collect();
            let outputs = task.outputs.iter().map(|(output, spec)| {
                place(self.number(output.as_ptr()).filter(|&output| self.is_queued[output]), spec)
            });
            let kernel = match &task.action {
                Action::Fusible(kernel) => kernel.clone(),
                Action::Opaque(work) => {
                    opaque.push(work.clone());
                    Kernel::Opaque(opaque.len() - 1)
                }
            };
            tasks.push(Task { kernel, inputs, outputs: outputs.collect() });
        }
        Work { tasks, buffers, storages, opaque }
    }
}
