//! Runs the queue: decides which values reach memory, and finds the plan for that.

use std::cell::RefCell;
use std::sync::{Arc, Weak};

use parking_lot::ReentrantMutex;
use rustc_hash::FxHashMap;

use super::execution::Planned;
use super::task_graph::{TaskGraph, Work};
use super::underway::Underway;
use super::{Action, LOG, Queued, SMALLEST};
use crate::base::{PerProcess, Result};
use crate::plan::{Buffer, Kernel, Plan, Task, distinct};
use crate::storage::Storage;

/// The most tasks whose plans are remembered. A training step has about ten for each convolution.
const REMEMBERED: usize = 50_000;
/// So many calls of kernels in tiles take about the memory of a task, and count as one.
const CALLS_OF_TASK: usize = 16;
/// The most tasks in a row that are run again rather than kept.
const DEEPEST: usize = 6;

type Key = (Vec<Task>, Vec<Buffer>);
type Plans = FxHashMap<Key, Arc<Plan>>;

/// One thread at a time runs a queue, since any thread can ask for any value.
static PLANS: PerProcess<ReentrantMutex<RefCell<Plans>>> = PerProcess::new(ReentrantMutex::default);

/// What must have its value when the queue has run.
#[derive(Clone, Copy)]
pub enum Demand<'a> {
    /// Nothing yet, so the thread can go on while the pool runs the kernels.
    Later,
    /// What cannot wait at no cost.
    Queued,
    /// That, and this storage.
    One(&'a Arc<Storage>),
    /// That, and every storage that a tensor refers to.
    Handles,
}

/// Computes what this thread has queued.
pub fn run(demand: Demand) -> Result<()> {
    run_with(demand, || Ok(()))
}

/// `between` runs each time that some storages have got their values.
pub fn run_with(demand: Demand, between: impl Fn() -> Result<()>) -> Result<()> {
    let (log, mut underway) = (LOG.try_with(RefCell::take).unwrap_or_default(), Underway::take());
    let demanded = if let Demand::One(storage) = demand { Some(storage) } else { None };
    if demanded.is_none() && log.outputs.is_empty() && underway.is_empty() {
        return Ok(());
    }
    // Keeps other libraries' memory until the lock is free, since freeing it can run their code.
    let lent: Vec<_>;
    let plans = PLANS.get().lock();
    let roots = demanded.cloned().into_iter().chain(log.outputs.iter().filter_map(Weak::upgrade));
    let graph = TaskGraph::new(roots, |storage| underway.computes(storage));
    let is_demanded = |index: usize| match demand {
        Demand::One(_) => index == 0,
        Demand::Handles => graph.storages[index].handle_count() > 0,
        Demand::Later | Demand::Queued => false,
    };
    let Work { tasks, buffers, storages, opaque } = graph.work(&wanted(&graph, is_demanded));
    lent = graph.storages.iter().filter(|storage| storage.is_lent()).cloned().collect();
    // Only the log knows which bytes of other libraries are still to be read.
    let goes_on = matches!(demand, Demand::Later) && lent.is_empty();
    if !tasks.is_empty() {
        let plan = plan_for((tasks, buffers), &plans);
        underway.start(Planned { graph, plan, storages, opaque }, log.amount(), goes_on)?;
    }
    if goes_on {
        underway.give_back();
        return Ok(());
    }
    drop(plans);
    finish(underway, between)
}

/// Finishes what this thread has handed to the pool, if that `is_due`, and frees what only it held.
pub fn finish_underway(is_due: impl FnOnce(&Underway) -> bool) -> Result<()> {
    let underway = Underway::take();
    if !is_due(&underway) {
        underway.give_back();
        return Ok(());
    }
    finish(underway, || Ok(()))
}

/// The pool goes on with the later parts while each is freed, and while `between` runs.
fn finish(mut underway: Underway, between: impl Fn() -> Result<()>) -> Result<()> {
    while !underway.is_empty() {
        let plans = PLANS.get().lock();
        underway.finish_oldest()?;
        drop(plans);
        between()?;
    }
    Ok(())
}

fn plan_for(key: Key, plans: &RefCell<Plans>) -> Arc<Plan> {
    let known = plans.borrow().get(&key).cloned();
    known.unwrap_or_else(|| {
        let (plan, mut plans) = (Arc::new(Plan::new(&key.0, &key.1)), plans.borrow_mut());
        let sizes = plans.iter().map(|((tasks, _), plan)| tasks.len() + plan.calls / CALLS_OF_TASK);
        if sizes.sum::<usize>() >= REMEMBERED {
            plans.clear();
        }
        plans.insert(key, plan.clone());
        plan
    })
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
    let (Action::Fusible(Kernel::Chain(_)), [(_, spec)]) = (&task.action, &task.outputs[..]) else {
        return None;
    };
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
