//! Runs the queue: decides which values reach memory, and finds the plan for that.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::sync::Arc;

use parking_lot::ReentrantMutex;
use rustc_hash::FxHashMap;

use super::task_graph::{TaskGraph, Work};
use super::{LOG, Queued, SMALLEST, in_mode};
use crate::backend::Memory;
use crate::base::{PerProcess, Result};
use crate::cpu::Block;
use crate::plan::{Buffer, Kernel, Origin, Plan, Task, distinct};
use crate::storage::launch::while_reading;
use crate::storage::{Allocation, Storage};

/// The most tasks whose plans are remembered. A training step has about ten for each convolution.
const REMEMBERED: usize = 50_000;
/// The most tasks in a row that are run again rather than kept.
const DEEPEST: usize = 6;

type Plans = FxHashMap<(Vec<Task>, Vec<Buffer>), Arc<Plan>>;

/// One thread at a time runs a queue, since any thread can ask for any value.
static PLANS: PerProcess<ReentrantMutex<RefCell<Plans>>> = PerProcess::new(ReentrantMutex::default);

/// Computes what this thread has queued, and `demanded`. If it `is_last`, it also computes every
/// storage that a tensor refers to.
pub fn run(demanded: Option<&Arc<Storage>>, is_last: bool) -> Result<()> {
    let log = LOG.try_with(RefCell::take).unwrap_or_default();
    if demanded.is_none() && log.outputs.is_empty() {
        return Ok(());
    }
    // They outlive the lock: freeing another library's memory can run its code.
    let (graph, plans);
    plans = PLANS.get().lock();
    let roots = log.outputs.iter().filter_map(std::sync::Weak::upgrade);
    graph = TaskGraph::new(demanded.cloned().into_iter().chain(roots));
    let is_demanded = |index: usize| {
        let has_handle = || graph.storages[index].handle_count() > 0;
        (index == 0 && demanded.is_some()) || (is_last && has_handle())
    };
    let work = graph.work(&wanted(&graph, is_demanded));
    if work.tasks.is_empty() {
        return Ok(());
    }
    let Work { tasks, buffers, storages } = work;
    let key = (tasks, buffers);
    let known = plans.borrow().get(&key).cloned();
    let plan = known.unwrap_or_else(|| {
        let (plan, mut plans) = (Arc::new(Plan::new(&key.0, &key.1)), plans.borrow_mut());
        if plans.keys().map(|(tasks, _)| tasks.len()).sum::<usize>() >= REMEMBERED {
            plans.clear();
        }
        plans.insert(key, plan.clone());
        plan
    });
    let storages: Vec<_> =
        storages.iter().map(|number| number.map(|n| &graph.storages[n])).collect();
    in_mode(None, || execute(&plan, &storages))
}

fn execute(plan: &Plan, storages: &[Option<&Arc<Storage>>]) -> Result<()> {
    let (mut addresses, mut given, mut results) = (vec![0; storages.len()], vec![], vec![]);
    for ((buffer, storage), address) in plan.buffers().iter().zip(storages).zip(&mut addresses) {
        match (buffer.origin, storage) {
            (Origin::Given, Some(storage)) => {
                *address = storage.address() as usize;
                given.push(*storage);
            }
            (Origin::Wanted, Some(storage)) => {
                let block = Block::new(buffer.bytes)?;
                *address = block.address() as usize;
                results.push((storage, block));
            }
            _ => {}
        }
    }
    let arena = Block::new(plan.arena_bytes)?;
    plan.place(arena.address() as usize, &mut addresses);
    while_reading(&given, || {
        // SAFETY: what is given is locked, and nobody else knows the rest yet.
        (0..plan.len()).try_for_each(|step| unsafe { plan.run(step, &addresses) })
    })?;
    for (storage, block) in results {
        _ = storage.memory.set(Allocation::Host(block));
        storage.writers().tasks.clear();
    }
    Ok(())
}

/// Which storages get their values: those that somebody holds, unless they can wait at no cost.
fn wanted(graph: &TaskGraph, is_demanded: impl Fn(usize) -> bool) -> Vec<bool> {
    // The graph has one reference to each, and each task one for each of its inputs.
    let mut known = vec![1; graph.storages.len()];
    graph.tasks.iter().flat_map(|task| graph.inputs(task)).for_each(|input| known[input] += 1);
    let is_held =
        |(index, storage)| Arc::strong_count(storage) > known[index] || is_demanded(index);
    let mut is_held: Vec<_> = graph.storages.iter().enumerate().map(is_held).collect();

    let mut waits = vec![None; graph.storages.len()];
    for task in &graph.tasks {
        if let Some(output) = graph.outputs(task).find(|&output| !is_demanded(output)) {
            waits[output] = rematerialization(graph, task, output, &waits, &is_held);
        }
    }
    for task in graph.tasks.iter().rev() {
        if graph.outputs(task).any(|output| is_held[output] && waits[output].is_some()) {
            graph.inputs(task).for_each(|input| is_held[input] = true);
        }
    }
    (0..is_held.len()).map(|i| graph.is_queued[i] && is_held[i] && waits[i].is_none()).collect()
}

/// How a value is computed again whenever it is needed.
#[derive(Clone, Copy)]
struct Rematerialization {
    /// The one large storage that it comes from.
    source: Option<usize>,
    depth: usize,
}

/// A large value can wait if it is an elementwise function of one that exists anyway. That is how
/// a training step keeps the result of each convolution, but not of the norm and the activation.
fn rematerialization(
    graph: &TaskGraph,
    task: &Queued,
    output: usize,
    waits: &[Option<Rematerialization>],
    is_held: &[bool],
) -> Option<Rematerialization> {
    let (Kernel::Chain(_), [(_, spec)]) = (&task.kernel, &task.outputs[..]) else { return None };
    let len = spec.layout.numel();
    (len >= SMALLEST && len * spec.dtype.size() == graph.storages[output].bytes).then_some(())?;
    let mut found = Rematerialization { source: None, depth: 1 };
    for (input, array) in graph.inputs(task).zip(&task.inputs) {
        (!array.storage().changes_unnoticed()).then_some(())?;
        let source = match waits[input] {
            Some(Rematerialization { source, depth }) => {
                found.depth = found.depth.max(depth + 1);
                source
            }
            None if 8 * distinct(&array.layout) <= len => None,
            None if is_held[input] || !graph.is_queued[input] => Some(input),
            None => return None,
        };
        if source.is_some()
            && std::mem::replace(&mut found.source, source).is_some_and(|s| Some(s) != source)
        {
            return None;
        }
    }
    (found.depth <= DEEPEST).then_some(found)
}
