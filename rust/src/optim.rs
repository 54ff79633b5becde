//! Optimisers. A step is one fused pass over all parameters.

pub use crate::backend::{AdamOptions, SgdOptions};
use crate::base::Result;
#[doc(hidden)]
pub use crate::ops::{AdamState, adam_step, sgd_step};
use crate::tensor::Tensor;

/// Drops the gradients, or zeroes those that are pinned.
#[doc(hidden)]
pub fn clear_grads<'a>(mut parameters: impl Iterator<Item = &'a Tensor> + Clone) -> Result<()> {
    Tensor::prefetch_all(&parameters.clone().filter_map(Tensor::grad).collect::<Vec<_>>());
    parameters.try_for_each(|parameter| parameter.set_grad(None))
}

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
        clear_grads(self.parameters.iter().map(|(parameter, _)| parameter))
    }
}

/// Adam, or with [`AdamOptions::decoupled`] AdamW.
pub struct Adam {
    /// The settings, which may change between steps.
    pub options: AdamOptions,
    parameters: Vec<(Tensor, Option<AdamState>)>,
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
        clear_grads(self.parameters.iter().map(|(parameter, _)| parameter))
    }
}
