//! A plan for a whole computation, made before its inputs have values and run many times.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::sync::Arc;

use smallvec::SmallVec;

use super::web::{Web, Work};
use super::{LOG, Queueing, current, in_mode, push};
use crate::backend::Memory;
use crate::base::{Device, Layout, Result, Spec};
use crate::cpu::Block;
use crate::plan::{Kernel, Origin, Place, Plan};
use crate::storage::launch::while_reading;
use crate::storage::{Allocation, Array, Owner, Storage};

/// Fills its outputs from its inputs.
type Opaque = Box<dyn Fn(&[Array], &[Array]) -> Result<()> + Send + Sync>;

thread_local!(static OPAQUE: RefCell<Vec<Opaque>> = const { RefCell::new(Vec::new()) });

pub fn is_capturing() -> bool {
    current() == Some(Queueing::Capture)
}

/// While capturing, adds work that no plan can fuse. Its outputs must be new.
pub fn submit_opaque(inputs: &[&Array], outputs: &[&Array], work: Opaque) -> Result<()> {
    let number = OPAQUE.with_borrow_mut(|all| {
        all.push(work);
        all.len() - 1
    });
    push(Kernel::Opaque(number), inputs, outputs)
}

/// Where a run finds a storage.
#[derive(Clone)]
enum Source {
    Input(usize),
    Constant(Arc<Storage>),
    /// In a buffer of the plan.
    Computed(usize),
}

pub struct Captured {
    plan: Plan,
    opaque: Vec<Opaque>,
    /// By buffer.
    sources: Vec<Source>,
    outputs: Vec<(Source, Spec)>,
}

/// A value in the arena.
struct Piece {
    address: usize,
    _arena: Arc<Block>,
}

impl Memory for Piece {
    fn address(&self) -> *mut u8 {
        self.address as *mut u8
    }
}

impl Captured {
    /// Follows `body` on inputs that are dense, at offset 0 and on the CPU. It fails if that reads a
    /// value which depends on them. All other arrays that it uses must never change.
    pub fn new(inputs: &[Spec], body: impl FnOnce(&[Array]) -> Result<Vec<Array>>) -> Result<Self> {
        let (outer_log, outer_opaque) = (LOG.take(), OPAQUE.take());
        let captured = in_mode(Some(Queueing::Capture), || {
            let inputs = inputs.iter().cloned().map(Array::allocate).collect::<Result<Vec<_>>>()?;
            inputs.iter().for_each(|input| input.storage().seal());
            let outputs = body(&inputs)?;
            let mut unwritten = outputs.iter().filter(|output| !output.is_queued());
            unwritten.try_for_each(Array::materialize)?;
            let web = Web::new(outputs.iter().map(|output| output.storage().clone()));
            let captured = Self::of_web(&web, &inputs, &outputs);
            // One by one, or freeing a long chain of tasks would overflow the stack.
            web.storages.iter().for_each(|storage| storage.writers().tasks.clear());
            Ok(captured)
        });
        let made: Vec<_> =
            LOG.replace(outer_log).outputs.iter().filter_map(|x| x.upgrade()).collect();
        made.iter().for_each(|storage| storage.writers().tasks.clear());
        OPAQUE.set(outer_opaque);
        captured
    }

    fn of_web(web: &Web, inputs: &[Array], outputs: &[Array]) -> Self {
        let number = |array: &Array| web.number(Arc::as_ptr(array.storage()));
        let mut is_wanted = vec![false; web.storages.len()];
        outputs.iter().filter_map(number).for_each(|output| is_wanted[output] = true);
        let Work { tasks, buffers, storages } = web.work(&is_wanted);
        let outside = |storage: usize| {
            let input = inputs.iter().position(|input| number(input) == Some(storage));
            let constant = || Source::Constant(web.storages[storage].clone());
            (!web.is_queued[storage]).then(|| input.map_or_else(constant, Source::Input))
        };
        let of_buffer = |(buffer, storage): (usize, &Option<usize>)| {
            storage.and_then(outside).unwrap_or(Source::Computed(buffer))
        };
        let of_output = |output: &Array| {
            let buffer =
                || storages.iter().take_while(|storage| **storage != number(output)).count();
            let source =
                number(output).and_then(outside).unwrap_or_else(|| Source::Computed(buffer()));
            (source, output.spec().clone())
        };
        Self {
            plan: Plan::new(&tasks, &buffers),
            opaque: OPAQUE.take(),
            sources: storages.iter().enumerate().map(of_buffer).collect(),
            outputs: outputs.iter().map(of_output).collect(),
        }
    }

    /// The inputs must be laid out as they were captured, with any offset.
    pub fn run(&self, inputs: &[Array]) -> Result<Vec<Array>> {
        let (plan, arena) = (&self.plan, Arc::new(Block::new(self.plan.arena_bytes)?));
        inputs.iter().try_for_each(Array::materialize)?;
        let mut addresses = vec![0; self.sources.len()];
        let mut results = SmallVec::<[(usize, Arc<Storage>); 2]>::new();
        for (index, (source, buffer)) in self.sources.iter().zip(plan.buffers()).enumerate() {
            addresses[index] = match source {
                Source::Input(input) => inputs[*input].address() as usize,
                Source::Constant(storage) => storage.address() as usize,
                Source::Computed(_) if buffer.origin == Origin::Wanted => {
                    let memory = Allocation::Host(Block::new(buffer.bytes)?);
                    let storage = Storage::new(memory, buffer.bytes, Device::Cpu, Owner::Faltung)?;
                    results.push((index, storage.clone()));
                    storage.address() as usize
                }
                Source::Computed(_) => continue,
            };
        }
        plan.place(arena.address() as usize, &mut addresses);
        let array = |source: &Source, layout: &Layout, dtype| -> Result<Array> {
            let (storage, offset) = match source {
                Source::Input(input) => {
                    (inputs[*input].storage().clone(), inputs[*input].layout.offset)
                }
                Source::Constant(storage) => (storage.clone(), 0),
                &Source::Computed(buffer) => match results.iter().find(|(own, _)| *own == buffer) {
                    Some((_, storage)) => (storage.clone(), 0),
                    None => {
                        let piece =
                            Box::new(Piece { address: addresses[buffer], _arena: arena.clone() });
                        let bytes = plan.buffers()[buffer].bytes;
                        (
                            Storage::new(
                                Allocation::Other(piece),
                                bytes,
                                Device::Cpu,
                                Owner::Faltung,
                            )?,
                            0,
                        )
                    }
                },
            };
            Ok(Array::new(
                storage,
                Layout { offset: layout.offset + offset, ..layout.clone() },
                dtype,
            ))
        };
        let arrays = |places: &[Place]| {
            let of_place = |x: &Place| array(&self.sources[x.buffer], &x.layout, x.dtype);
            places.iter().map(of_place).collect::<Result<Vec<_>>>()
        };

        let (given, mut step): (Vec<_>, _) = (inputs.iter().map(Array::storage).collect(), 0);
        while step < plan.len() {
            if let Some((number, task)) = plan.opaque(step) {
                let outputs = arrays(&task.outputs)?;
                self.opaque[number](&arrays(&task.inputs)?, &outputs)?;
                // A recipe would read its sources after other values have taken their place.
                outputs.iter().try_for_each(Array::materialize)?;
                step += 1;
                continue;
            }
            let steps = step..(step..plan.len())
                .find(|&next| plan.opaque(next).is_some())
                .unwrap_or(plan.len());
            step = steps.end;
            // SAFETY: the inputs are locked, constants never change, and the rest is this run's.
            while_reading(&given, || {
                steps.clone().try_for_each(|step| unsafe { plan.run(step, &addresses) })
            })?;
        }
        self.outputs.iter().map(|(source, spec)| array(source, &spec.layout, spec.dtype)).collect()
    }
}
