//! The steps of optimisers. Each is one op that updates all parameters and their state.

use super::prelude::*;
use crate::backend::{AdamOptions, AdamSlot, SgdOptions, SgdSlot};
use crate::storage::launch_widened;
use crate::tensor::no_grad;

/// What Adam remembers of one parameter.
#[derive(Clone)]
#[allow(missing_docs)]
pub struct AdamState {
    pub mean: Tensor,
    pub mean_square: Tensor,
    pub max_mean_square: Option<Tensor>,
    /// The number of the step about to be taken, from 1.
    pub step: u64,
}

/// One step for each `(parameter, gradient, velocity)`. Missing velocities are filled in.
pub fn sgd_step<'a>(
    options: &SgdOptions,
    parameters: impl IntoIterator<Item = (&'a Tensor, Tensor, &'a mut Option<Tensor>)>,
) -> Result<()> {
    let (mut tensors, mut steps, mut created) = (vec![], vec![], vec![]);
    for (parameter, gradient, slot) in parameters {
        steps.push(if slot.is_none() { 1 } else { 2 });
        tensors.extend([gradient, parameter.clone()]);
        if options.momentum != 0.0 {
            let new = || parameter.empty_like(parameter.dtype(), parameter.device());
            let velocity = slot.clone().map_or_else(new, Ok)?;
            if slot.is_none() {
                created.push((slot, velocity.clone()));
            }
            tensors.push(velocity);
        }
    }
    OptimizerStep { rule: Rule::Sgd(*options), steps }.apply(&tensors)?;
    created.into_iter().for_each(|(slot, velocity)| *slot = Some(velocity));
    Ok(())
}

/// One step for each `(parameter, gradient, state)`.
pub fn adam_step<'a>(
    options: &AdamOptions,
    parameters: impl IntoIterator<Item = (&'a Tensor, Tensor, AdamState)>,
) -> Result<()> {
    let (mut tensors, mut steps) = (vec![], vec![]);
    for (parameter, gradient, AdamState { mean, mean_square, max_mean_square, step }) in parameters
    {
        ensure!(step > 0, Value, "Adam: steps count from 1");
        let largest = max_mean_square.filter(|_| options.amsgrad);
        ensure!(largest.is_some() == options.amsgrad, Value, "Adam: amsgrad needs its own state");
        tensors.extend([gradient, parameter.clone(), mean, mean_square].into_iter().chain(largest));
        steps.push(step);
    }
    OptimizerStep { rule: Rule::Adam(*options), steps }.apply(&tensors)
}

#[derive(Clone, Copy)]
enum Rule {
    Sgd(SgdOptions),
    Adam(AdamOptions),
}

/// One step of SGD or Adam. For each parameter it takes the gradient, the parameter itself and its state.
#[derive(Clone)]
struct OptimizerStep {
    rule: Rule,
    /// The number of each parameter's step, from 1. SGD only tells the first from the rest.
    steps: Vec<u64>,
}

impl OptimizerStep {
    fn apply(mut self, tensors: &[Tensor]) -> Result<()> {
        Tensor::prefetch_all(tensors);
        let args: Vec<Arg<_>> = tensors.iter().map(Arg::from).collect();
        no_grad(|| apply_all(&mut self, &args)).map(drop)
    }

    fn slots<'a, T>(&self, inputs: &'a Inputs<T>) -> impl Iterator<Item = SmallVec<[&'a T; 5]>> {
        let each = inputs.args.len() / self.steps.len().max(1);
        inputs
            .args
            .chunks(each.max(1))
            .map(|slot| slot.iter().filter_map(Arg::tensor).collect_few())
    }

    fn launch(&self, batch: &[Update]) -> Result<()> {
        let args = batch.iter().map(|update| {
            let state = |index: usize| (index < update.slot.len()).then(|| Out(update.get(index)));
            (Out(update.get(1)), update.get(0), state(2), state(3), state(4))
        });
        launch_widened(self.name(), args.collect::<SmallVec<[_; 4]>>(), |backend, views| {
            let slots = views.into_iter().zip(batch.iter().map(|update| update.step));
            match &self.rule {
                Rule::Sgd(options) => {
                    let slots = slots.map(|((parameter, gradient, velocity, ..), step)| SgdSlot {
                        parameter,
                        gradient,
                        velocity,
                        first: step == 1,
                    });
                    kernel!(backend.sgd_step(options, slots.collect()))
                }
                Rule::Adam(options) => {
                    let slots = slots.filter_map(
                        |((parameter, gradient, mean, square, max_mean_square), step)| {
                            Some(AdamSlot {
                                parameter,
                                gradient,
                                mean: mean?,
                                mean_square: square?,
                                max_mean_square,
                                step,
                            })
                        },
                    );
                    kernel!(backend.adam_step(options, slots.collect()))
                }
            }
        })
    }
}

impl Operator for OptimizerStep {
    fn name(&self) -> &str {
        if let Rule::Sgd(_) = self.rule { "SGD" } else { "Adam" }
    }

    fn infer(&mut self, inputs: &Inputs<&Spec>) -> Result<Outputs> {
        let op = self.name();
        for slot in self.slots(inputs) {
            let value = slot[1];
            ensure!(
                value.dtype.is_float(),
                Type,
                "{op}: cannot train a parameter of {}",
                value.dtype
            );
            for other in slot {
                ensure!(
                    (other.shape(), other.dtype) == (value.shape(), value.dtype),
                    Value,
                    "{op}: a {} parameter of shape {} has a {} gradient or state of shape {}",
                    value.dtype,
                    Tuple(value.shape()),
                    other.dtype,
                    Tuple(other.shape())
                );
            }
        }
        Ok(smallvec![])
    }

    fn has_state(&self) -> bool {
        true
    }

    /// The kernel gets all updates at once, unless they share memory or differ in device.
    fn run(&self, inputs: &Inputs<Array>, _: &[Array]) -> Result<()> {
        let mut ranges = Vec::with_capacity(inputs.args.len());
        inputs
            .tensors()
            .try_for_each(|array| array.byte_range().map(|range| ranges.push(range)))?;
        ranges.sort_unstable_by_key(|range| range.start);
        let independent = ranges.windows(2).all(|pair| pair[0].end <= pair[1].start);
        let mut updates = Vec::with_capacity(self.steps.len());
        for (slot, &step) in self.slots(inputs).zip(&self.steps) {
            updates.push(Update::new(self.name(), slot, step, independent)?);
        }
        let together = |a: &Update, b: &Update| {
            let [a, b] = [a.slot[0], b.slot[0]];
            independent && a.device == b.device && !a.is_empty() && !b.is_empty()
        };
        for batch in updates.chunk_by_mut(together) {
            // Only now, or a copy could miss what an earlier update wrote to memory that they share.
            batch.iter_mut().try_for_each(Update::make_copies)?;
            self.launch(batch)?;
            batch.iter().try_for_each(Update::write_back)?;
        }
        Ok(())
    }
}

/// A gradient, its parameter and the state of that, all dense and laid out alike.
struct Update<'a> {
    slot: SmallVec<[&'a Array; 5]>,
    /// What stands in for those whose own memory does not fit, by their index in the slot.
    copies: Vec<(usize, Array)>,
    order: Dims,
    overwrites_gradient: bool,
    step: u64,
}

impl<'a> Update<'a> {
    /// `independent` promises that none of them share memory.
    fn new(op: &str, slot: SmallVec<[&'a Array; 5]>, step: u64, independent: bool) -> Result<Self> {
        let (gradient, targets, order) = (slot[0], &slot[1..], slot[1].layout.order());
        let meets = |array, others: &[&Array]| {
            !independent && others.iter().any(|other| other.overlaps(array))
        };
        for (index, target) in targets.iter().enumerate() {
            target.writable(op)?;
            let shared = meets(target, &targets[..index]);
            ensure!(!shared, Value, "{op}: a parameter and its state must not share memory");
        }
        let overwrites_gradient = meets(gradient, targets);
        Ok(Self { slot, copies: vec![], order, overwrites_gradient, step })
    }

    fn make_copies(&mut self) -> Result<()> {
        for (index, array) in self.slot.iter().enumerate() {
            if !array.layout.is_dense_in(&self.order) || (index == 0 && self.overwrites_gradient) {
                self.copies.push((index, array.copied(&self.order)?));
            }
        }
        Ok(())
    }

    fn get(&self, index: usize) -> &Array {
        let copy = self.copies.iter().find(|(own, _)| *own == index);
        copy.map_or(self.slot[index], |(_, copy)| copy)
    }

    fn write_back(&self) -> Result<()> {
        let mut written = self.copies.iter().filter(|(index, _)| *index > 0);
        written.try_for_each(|(index, copy)| Out(self.slot[*index]).copy_from(copy))
    }
}
