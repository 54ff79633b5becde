//! One run of a plan on the storages of a queue.
#![allow(unsafe_code)]

use std::sync::Arc;

use super::opaque::{self, Opaque};
use super::task_graph::TaskGraph;
use crate::backend::Memory;
use crate::base::{Result, prefetch_value};
use crate::cpu::{Block, Errand};
use crate::plan::{Origin, Plan};
use crate::storage::launch::while_reading;
use crate::storage::{Allocation, Storage, usage};

/// Until they are published, its storages stay queued, however far the kernels have come. So nothing
/// that a program can see depends on their timing, and a failed run loses nothing.
pub struct Execution {
    /// It comes first, so that it has ended before the memory is dropped.
    pub errand: Errand,
    /// By storage of the graph.
    results: Vec<Option<Block>>,
    graph: TaskGraph,
}

/// A plan for a graph, with the graph's number for each buffer that is a storage.
pub struct Planned {
    pub graph: TaskGraph,
    pub plan: Arc<Plan>,
    pub storages: Vec<Option<usize>>,
    pub opaque: Vec<Opaque>,
}

impl Execution {
    /// It runs after the `earlier` ones, which start with the latest, and may read their results.
    /// They must be published or kept until it has ended.
    pub fn new<'a>(
        Planned { graph, plan, storages, opaque }: Planned,
        earlier: impl Iterator<Item = &'a Self> + Clone,
    ) -> Result<Self> {
        let mut results: Vec<_> = graph.storages.iter().map(|_| None).collect();
        let (mut addresses, mut given) = (vec![0; storages.len()], vec![]);
        for ((buffer, number), address) in plan.buffers().iter().zip(storages).zip(&mut addresses) {
            *address = match (buffer.origin, number) {
                (Origin::Given, Some(number)) => {
                    let storage = &graph.storages[number];
                    given.push(storage.clone());
                    let coming = || earlier.clone().find_map(|run| run.result(storage));
                    let coming = storage.is_unallocated().then(coming).flatten();
                    coming.map_or_else(|| storage.address(), Block::address) as usize
                }
                (Origin::Wanted, Some(number)) => {
                    results[number].insert(Block::new(buffer.bytes)?).address() as usize
                }
                _ => continue,
            };
        }
        usage::note_reads(&given);
        let errand = Errand::new(earlier.map(|run| &run.errand).next(), move || {
            // Only now, so that it is the memory which the last run has left in the caches.
            let arena = Block::new(plan.arena_bytes)?;
            plan.place(arena.address() as usize, &mut addresses);
            while_reading(given.iter(), || {
                // SAFETY: what is given is locked and has its value, and only later runs know the rest.
                (0..plan.len()).try_for_each(|step| unsafe {
                    match plan.opaque(step) {
                        Some((number, task)) => {
                            opaque::run_at(&opaque[number], task, plan.buffers(), &addresses)
                        }
                        None => plan.run(step, &addresses),
                    }
                })
            })
        });
        Ok(Self { errand, results, graph })
    }

    pub fn uses(&self, storage: &Storage) -> bool {
        self.graph.number(storage).is_some()
    }

    /// The memory in which it computes the storage's value, if it does.
    pub fn result(&self, storage: &Storage) -> Option<&Block> {
        self.results[self.graph.number(storage)?].as_ref()
    }

    /// Waits for the kernels, and gives the storages their values.
    pub fn publish(&mut self) -> Result<()> {
        self.errand.finish()?;
        // Kernels have pushed these out of the caches, and most are about to be freed.
        self.graph.storages.iter().for_each(|storage| prefetch_value(&**storage));
        self.graph.tasks.iter().for_each(|task| prefetch_value(&**task));
        for (storage, block) in self.graph.storages.iter().zip(&mut self.results) {
            if let Some(block) = block.take() {
                _ = storage.memory.set(Allocation::Host(block));
                storage.writers().tasks.clear();
            }
        }
        Ok(())
    }
}
