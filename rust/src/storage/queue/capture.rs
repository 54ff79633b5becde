//! A plan for a whole computation, made before its inputs have values and run many times.
#![allow(unsafe_code)]

use std::sync::Arc;

use smallvec::SmallVec;

use super::opaque::Opaque;
use super::task_graph::{TaskGraph, Work};
use super::{LOG, Log, Queueing, current, in_mode};
use crate::backend::Memory;
use crate::base::{DType, Layout, Result, Spec};
use crate::cpu::Block;
use crate::plan::{Origin, Plan};
use crate::storage::launch::while_reading;
use crate::storage::{Allocation, Array, Storage, usage};

pub fn is_capturing() -> bool {
    current() == Some(Queueing::Capture)
}

/// Where a run finds a storage.
#[derive(Clone)]
enum Location {
    Input(usize),
    Constant(Arc<Storage>),
    /// In a buffer of the plan.
    Computed(usize),
}

pub struct Captured {
    plan: Plan,
    opaque: Vec<Opaque>,
    /// By buffer.
    sources: Vec<Location>,
    /// Those of the constants, and 0 for other buffers. Asking each storage would miss the caches.
    addresses: Vec<usize>,
    outputs: Vec<(Location, Spec)>,
}

/// What the thread had queued before a capture, which it gets back on drop.
struct Outer(Log);

impl Drop for Outer {
    fn drop(&mut self) {
        let log = LOG.replace(std::mem::take(&mut self.0));
        log.held.iter().for_each(|storage| storage.writers().tasks.clear());
    }
}

impl Captured {
    /// Follows `body` on inputs that are dense, at offset 0 and on the CPU. It fails if that reads a
    /// value which depends on them. All other arrays that it uses must have their values, for good.
    pub fn new(inputs: &[Spec], body: impl FnOnce(&[Array]) -> Result<Vec<Array>>) -> Result<Self> {
        let _outer = Outer(LOG.take());
        in_mode(Some(Queueing::Capture), || {
            let inputs = inputs.iter().cloned().map(Array::allocate).collect::<Result<Vec<_>>>()?;
            inputs.iter().for_each(|input| input.storage().seal());
            let outputs = body(&inputs)?;
            let mut unwritten = outputs.iter().filter(|output| !output.is_queued());
            unwritten.try_for_each(Array::materialize)?;
            let graph =
                TaskGraph::new(outputs.iter().map(|output| output.storage().clone()), |_| false);
            Ok(Self::of_graph(&graph, &inputs, &outputs))
        })
    }

    fn of_graph(graph: &TaskGraph, inputs: &[Array], outputs: &[Array]) -> Self {
        let number = |array: &Array| graph.number(Arc::as_ptr(array.storage()));
        let mut is_wanted = vec![false; graph.storages.len()];
        outputs.iter().filter_map(number).for_each(|output| is_wanted[output] = true);
        let Work { tasks, buffers, storages, opaque } = graph.work(&is_wanted);
        let outside = |storage: usize| {
            let input = inputs.iter().position(|input| number(input) == Some(storage));
            let constant = || Location::Constant(graph.storages[storage].clone());
            (!graph.is_queued[storage]).then(|| input.map_or_else(constant, Location::Input))
        };
        let of_buffer = |(buffer, storage): (usize, &Option<usize>)| {
            storage.and_then(outside).unwrap_or(Location::Computed(buffer))
        };
        let of_output = |output: &Array| {
            let buffer =
                || storages.iter().take_while(|storage| **storage != number(output)).count();
            let source =
                number(output).and_then(outside).unwrap_or_else(|| Location::Computed(buffer()));
            (source, output.spec().clone())
        };
        let sources: Vec<_> = storages.iter().enumerate().map(of_buffer).collect();
        let address = |source: &Location| match source {
            Location::Constant(storage) => storage.address() as usize,
            _ => 0,
        };
        Self {
            plan: Plan::new(&tasks, &buffers),
            opaque,
            addresses: sources.iter().map(address).collect(),
            sources,
            outputs: outputs.iter().map(of_output).collect(),
        }
    }

    /// The inputs must be laid out as they were captured, with any offset.
    pub fn run(&self, inputs: &[Array]) -> Result<Vec<Array>> {
        let (plan, run) = (&self.plan, Run::new(self, inputs)?);
        usage::note_reads(inputs.iter().map(Array::storage));
        let mut step = 0;
        while step < plan.len() {
            if let Some((number, task)) = plan.opaque(step) {
                self.opaque[number]
                    .run(task, |x| run.array(&self.sources[x.buffer], &x.layout, x.dtype))?;
                step += 1;
                continue;
            }
            let end = (step..plan.len()).find(|&next| plan.opaque(next).is_some());
            let end = end.unwrap_or(plan.len());
            while_reading(inputs.iter().map(Array::storage), || {
                // SAFETY: the inputs are locked, constants never change, and the rest is this run's.
                (step..end).try_for_each(|step| unsafe { plan.run(step, &run.addresses) })
            })?;
            step = end;
        }
        self.outputs.iter().map(|(source, x)| run.array(source, &x.layout, x.dtype)).collect()
    }
}

/// The memory of one run.
struct Run<'a> {
    captured: &'a Captured,
    inputs: &'a [Array],
    arena: Arc<Block>,
    /// By buffer.
    addresses: Vec<usize>,
    /// The buffers that outlive the arena.
    results: SmallVec<[(usize, Arc<Storage>); 2]>,
}

impl<'a> Run<'a> {
    fn new(captured: &'a Captured, inputs: &'a [Array]) -> Result<Self> {
        let Captured { plan, sources, .. } = captured;
        inputs.iter().try_for_each(Array::materialize)?;
        let (mut addresses, mut results) = (captured.addresses.clone(), SmallVec::new());
        for (index, (source, buffer)) in sources.iter().zip(plan.buffers()).enumerate() {
            addresses[index] = match source {
                Location::Input(input) => inputs[*input].address() as usize,
                Location::Computed(_) if buffer.origin == Origin::Wanted => {
                    let storage = Storage::on_host(
                        Allocation::Host(Block::new(buffer.bytes)?),
                        buffer.bytes,
                    )?;
                    results.push((index, storage.clone()));
                    storage.address() as usize
                }
                Location::Constant(_) | Location::Computed(_) => continue,
            };
        }
        let arena = Arc::new(Block::new(plan.arena_bytes)?);
        plan.place(arena.address() as usize, &mut addresses);
        Ok(Self { captured, inputs, arena, addresses, results })
    }

    fn computed(&self, buffer: usize) -> Result<Arc<Storage>> {
        if let Some((_, storage)) = self.results.iter().find(|(own, _)| *own == buffer) {
            return Ok(storage.clone());
        }
        let (address, _arena) = (self.addresses[buffer], Some(self.arena.clone()));
        Storage::on_host(
            Allocation::Borrowed { address, _arena },
            self.captured.plan.buffers()[buffer].bytes,
        )
    }

    fn array(&self, source: &Location, layout: &Layout, dtype: DType) -> Result<Array> {
        let (storage, offset) = match *source {
            Location::Input(input) => {
                (self.inputs[input].storage().clone(), self.inputs[input].layout.offset)
            }
            Location::Constant(ref storage) => (storage.clone(), 0),
            Location::Computed(buffer) => (self.computed(buffer)?, 0),
        };
        Ok(Array::new(storage, Layout { offset: layout.offset + offset, ..layout.clone() }, dtype))
    }
}
