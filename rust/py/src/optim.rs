//! Fused optimiser steps, on state that Python keeps.

use faltung::Tensor;
use faltung::optim::{self, AdamOptions, AdamState, SgdOptions};

use crate::args::{Float, Int, bad_value};
use crate::call::functions;
use crate::tensor::T;

fn check_lengths(op: &str, params: usize, others: &[usize]) -> faltung::Result<()> {
    match others.iter().find(|&&len| len != params) {
        Some(len) => Err(bad_value(format!("{op}: got a list of {len} for {params} parameters"))),
        None => Ok(()),
    }
}

fn own_gradients(op: &str, params: &[T]) -> faltung::Result<Vec<Tensor>> {
    let missing = || bad_value(format!("{op}: a gradient was cleared during the step"));
    params.iter().map(|param| param.grad().ok_or_else(missing)).collect()
}

functions! {
    fn clear_grads(params: Vec<T>) -> () {
        optim::clear_grads(params.iter().map(|param| &param.0))
    }

    fn sgd_step(
        params: Vec<T>, grads: Option<Vec<T>>, velocities: Vec<Option<T>>, lr: Float,
        momentum: Float, dampening: Float, weight_decay: Float, nesterov: bool, maximize: bool
    ) -> Vec<(usize, T)> {
        let grads = grads.map_or_else(|| own_gradients("SGD", &params), |x| Ok(T::unwrap_all(x)))?;
        check_lengths("SGD", params.len(), &[grads.len(), velocities.len()])?;
        let [lr, momentum, dampening, weight_decay] = [lr.0, momentum.0, dampening.0, weight_decay.0];
        let options = SgdOptions { lr, momentum, dampening, weight_decay, nesterov, maximize };
        let mut velocities: Vec<_> = velocities.into_iter().map(|v| v.map(|v| v.0)).collect();
        let missing: Vec<_> = (0..params.len()).filter(|&at| velocities[at].is_none()).collect();
        let slots = params.iter().zip(grads).zip(&mut velocities).map(|((p, g), v)| (&p.0, g, v));
        optim::sgd_step(&options, slots)?;
        let created = missing.into_iter().filter_map(|at| Some((at, T(velocities[at].take()?))));
        Ok(created.collect::<Vec<_>>())
    }

    fn adam_step(
        params: Vec<T>, means: Vec<T>, mean_squares: Vec<T>,
        max_mean_squares: Option<Vec<T>>, steps: Vec<Int>, lr: Float, betas: (Float, Float),
        eps: Float, weight_decay: Float, decoupled: bool, maximize: bool
    ) -> () {
        let maxima = max_mean_squares.as_ref().map_or(params.len(), Vec::len);
        let lengths = [means.len(), mean_squares.len(), maxima, steps.len()];
        check_lengths("Adam", params.len(), &lengths)?;
        let options = AdamOptions {
            lr: lr.0,
            betas: [betas.0.0, betas.1.0],
            eps: eps.0,
            weight_decay: weight_decay.0,
            decoupled,
            amsgrad: max_mean_squares.is_some(),
            maximize,
        };
        let slots = params.iter().zip(own_gradients("Adam", &params)?).enumerate();
        optim::adam_step(&options, slots.map(|(index, (param, grad))| {
            let state = AdamState {
                mean: means[index].0.clone(),
                mean_square: mean_squares[index].0.clone(),
                max_mean_square: max_mean_squares.as_ref().map(|all| all[index].0.clone()),
                step: steps[index].0.max(0) as u64,
            };
            (&param.0, grad, state)
        }))
    }
}
