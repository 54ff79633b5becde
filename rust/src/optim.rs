//! Optimisers. A step is one fused pass over all parameters.

use smallvec::SmallVec;

pub use crate::backend::{AdamOptions, SgdOptions};
use crate::backend::{AdamSlot, SgdSlot};
use crate::base::{Result, Tuple, ensure};
use crate::storage::{Array, Out, kernel, launch_widened};
use crate::tensor::Tensor;

/// Stochastic gradient descent.
pub struct Sgd {
    /// The settings, which may change between steps.
    pub options: SgdOptions,
    parameters: Vec<(Tensor, Option<Tensor>)>,
}

impl Sgd {
    /// An optimiser for these parameters, each named once.
    pub fn new(parameters: impl IntoIterator<Item = Tensor>, options: SgdOptions) -> Self {
        Self { options, parameters: parameters.into_iter().map(|p| (p, None)).collect() }
    }

    /// Moves each parameter that has a gradient.
    pub fn step(&mut self) -> Result<()> {
        let ready =
            self.parameters.iter_mut().filter_map(|(p, state)| Some((&*p, p.grad()?, state)));
        sgd_step(&self.options, ready)
    }

    /// Clears the gradients.
    pub fn zero_grad(&self) -> Result<()> {
        self.parameters.iter().try_for_each(|(parameter, _)| parameter.set_grad(None))
    }
}

/// Adam, or with [`AdamOptions::decoupled`] AdamW.
pub struct Adam {
    /// The settings, which may change between steps.
    pub options: AdamOptions,
    parameters: Vec<(Tensor, Option<AdamState>)>,
}

/// What Adam remembers of one parameter.
#[doc(hidden)]
#[derive(Clone)]
pub struct AdamState {
    pub mean: Tensor,
    pub mean_square: Tensor,
    pub max_mean_square: Option<Tensor>,
    /// The number of the step about to be taken, from 1.
    pub step: u64,
}

impl Adam {
    /// An optimiser for these parameters, each named once.
    pub fn new(parameters: impl IntoIterator<Item = Tensor>, options: AdamOptions) -> Self {
        Self { options, parameters: parameters.into_iter().map(|p| (p, None)).collect() }
    }

    /// Moves each parameter that has a gradient.
    pub fn step(&mut self) -> Result<()> {
        let mut ready = vec![];
        for (parameter, state) in &mut self.parameters {
            let Some(gradient) = parameter.grad() else { continue };
            let zeros = || parameter.zeros_like();
            let state = match state {
                Some(state) => state,
                None => state.insert(AdamState {
                    mean: zeros()?,
                    mean_square: zeros()?,
                    max_mean_square: None,
                    step: 0,
                }),
            };
            if self.options.amsgrad && state.max_mean_square.is_none() {
                state.max_mean_square = Some(zeros()?);
            }
            state.step += 1;
            ready.push((&*parameter, gradient, state.clone()));
        }
        adam_step(&self.options, ready)
    }

    /// Clears the gradients.
    pub fn zero_grad(&self) -> Result<()> {
        self.parameters.iter().try_for_each(|(parameter, _)| parameter.set_grad(None))
    }
}

/// One step for each `(parameter, gradient, velocity)`. Missing velocities are filled in.
#[doc(hidden)]
pub fn sgd_step<'a>(
    options: &SgdOptions,
    parameters: impl IntoIterator<Item = (&'a Tensor, Tensor, &'a mut Option<Tensor>)>,
) -> Result<()> {
    let (mut updates, mut created) = (vec![], vec![]);
    for (parameter, gradient, slot) in parameters {
        let first = slot.is_none();
        let velocity = match slot {
            _ if options.momentum == 0.0 => None,
            Some(velocity) => Some(velocity.clone()),
            None => Some(parameter.empty_like(parameter.dtype(), parameter.device())?),
        };
        updates.push(Update::new("SGD", parameter, &gradient, velocity.as_slice(), first)?);
        created.extend(velocity.map(|velocity| (slot, velocity)));
    }
    run("SGD", &updates, |batch| {
        let args =
            batch.iter().map(|u| (Out(&u.written[0]), &u.gradient, u.written.get(1).map(Out)));
        launch_widened("SGD", args.collect::<SmallVec<[_; 4]>>(), |backend, views| {
            let slots =
                views.into_iter().zip(batch).map(|((parameter, gradient, velocity), update)| {
                    SgdSlot { parameter, gradient, velocity, first: update.detail }
                });
            kernel!(backend.sgd_step(options, slots.collect()))
        })
    })?;
    created.into_iter().for_each(|(slot, velocity)| *slot = Some(velocity));
    Ok(())
}

/// One step for each `(parameter, gradient, state)`.
#[doc(hidden)]
pub fn adam_step<'a>(
    options: &AdamOptions,
    parameters: impl IntoIterator<Item = (&'a Tensor, Tensor, AdamState)>,
) -> Result<()> {
    let prepare = |(parameter, gradient, state): (&Tensor, Tensor, AdamState)| {
        let AdamState { mean, mean_square, max_mean_square, step } = state;
        ensure!(step > 0, Value, "Adam: steps count from 1");
        let largest = max_mean_square.filter(|_| options.amsgrad);
        ensure!(largest.is_some() == options.amsgrad, Value, "Adam: amsgrad needs its own state");
        let state: Vec<_> = [mean, mean_square].into_iter().chain(largest).collect();
        Update::new("Adam", parameter, &gradient, &state, step)
    };
    run("Adam", &parameters.into_iter().map(prepare).collect::<Result<Vec<_>>>()?, |batch| {
        let args = batch.iter().map(|Update { written, gradient, .. }| {
            (
                Out(&written[0]),
                gradient,
                Out(&written[1]),
                Out(&written[2]),
                written.get(3).map(Out),
            )
        });
        launch_widened("Adam", args.collect::<SmallVec<[_; 4]>>(), |backend, views| {
            let slots = views.into_iter().zip(batch).map(|(views, update)| {
                let (parameter, gradient, mean, mean_square, max_mean_square) = views;
                AdamSlot {
                    parameter,
                    gradient,
                    mean,
                    mean_square,
                    max_mean_square,
                    step: update.detail,
                }
            });
            kernel!(backend.adam_step(options, slots.collect()))
        })
    })
}

/// A parameter with its gradient and state, all dense and laid out alike.
struct Update<T> {
    /// The parameter and then its state: their own memory if that fits, else copies.
    written: SmallVec<[Array; 4]>,
    homes: SmallVec<[Array; 4]>,
    gradient: Array,
    detail: T,
}

impl<T> Update<T> {
    fn new(
        op: &str,
        parameter: &Tensor,
        gradient: &Tensor,
        state: &[Tensor],
        detail: T,
    ) -> Result<Self> {
        let homes: SmallVec<[_; 4]> =
            [parameter].into_iter().chain(state).map(Tensor::array).collect();
        let (value, mut gradient) = (&homes[0], gradient.array());
        ensure!(
            value.dtype().is_float(),
            Type,
            "{op}: cannot train a parameter of {}",
            value.dtype()
        );
        for (index, other) in homes.iter().chain([&gradient]).enumerate() {
            ensure!(
                (other.shape(), other.dtype()) == (value.shape(), value.dtype()),
                Value,
                "{op}: a {} parameter of shape {} has a {} gradient or state of shape {}",
                value.dtype(),
                Tuple(value.shape()),
                other.dtype(),
                Tuple(other.shape())
            );
            if index < homes.len() {
                other.writable(op)?;
                let shared = homes[..index].iter().any(|earlier| earlier.overlaps(other));
                ensure!(!shared, Value, "{op}: a parameter and its state must not share memory");
            }
        }
        let order = value.layout().order();
        if !gradient.layout().is_dense_in(&order)
            || homes.iter().any(|home| home.overlaps(&gradient))
        {
            gradient = gradient.copied(&order)?;
        }
        let written = homes.iter().map(|home| home.arranged(&order)).collect::<Result<_>>()?;
        Ok(Self { written, homes, gradient, detail })
    }
}

/// Hands the updates to `kernel`: all at once, unless they share memory or differ in device.
fn run<T>(
    op: &str,
    updates: &[Update<T>],
    kernel: impl Fn(&[Update<T>]) -> Result<()>,
) -> Result<()> {
    let arrays = updates.iter().flat_map(|update| update.written.iter().chain([&update.gradient]));
    let mut ranges: Vec<_> = arrays.map(Array::byte_range).collect();
    ranges.sort_unstable_by_key(|range| range.start);
    let independent = ranges.windows(2).all(|pair| pair[0].end <= pair[1].start);
    let together = |a: &Update<T>, b: &Update<T>| {
        independent
            && a.gradient.device() == b.gradient.device()
            && !a.gradient.is_empty()
            && !b.gradient.is_empty()
    };
    for batch in updates.chunk_by(together) {
        kernel(batch)?;
        for (home, written) in batch.iter().flat_map(|u| u.homes.iter().zip(&u.written)) {
            if !home.coincides(written) {
                home.writable(op)?.copy_from(written)?;
            }
        }
    }
    Ok(())
}
