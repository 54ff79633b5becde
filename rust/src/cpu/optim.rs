//! Optimiser steps: one pass over each parameter, and one parallel job for all of them.
//!
//! Subnormals are flushed, since the averages of a gradient that stays 0 decay into them.

use super::Cpu;
use super::float_mode::flush_subnormals;
use super::host::{dense_mut, span};
use super::isa::vectorize;
use super::number::Real;
use super::threads::{self, GRAIN};
use crate::backend::{AdamOptions, AdamSlot, SgdOptions, SgdSlot, View, ViewMut};
use crate::base::{DType, Result};

/// Up to `GRAIN` elements of a parameter, with the `N` optional states that go with them.
struct Piece<'a, T, Extra, const N: usize> {
    parameter: &'a mut [T],
    gradient: &'a [T],
    states: [Option<&'a mut [T]>; N],
    extra: Extra,
}

type Slot<'a, Extra, const N: usize> = (ViewMut<'a>, View<'a>, [Option<ViewMut<'a>>; N], Extra);

impl Cpu {
    /// One step for many parameters. A slot's views are dense, laid out alike and of one dtype,
    /// and are updated in place.
    pub fn sgd_step(&self, options: &SgdOptions, slots: Vec<SgdSlot>) -> Result<()> {
        let (singles, doubles) = slots
            .into_iter()
            .map(|slot| (slot.parameter, slot.gradient, [slot.velocity], slot.first))
            .partition(|slot| slot.1.dtype() == DType::F32);
        for_each_piece(singles, |piece| sgd::<f32>(options, piece));
        for_each_piece(doubles, |piece| sgd::<f64>(options, piece));
        Ok(())
    }

    /// Like `sgd_step`, for Adam.
    pub fn adam_step(&self, options: &AdamOptions, slots: Vec<AdamSlot>) -> Result<()> {
        let (singles, doubles) = slots
            .into_iter()
            .map(|slot| {
                let states = [Some(slot.mean), Some(slot.mean_square), slot.max_mean_square];
                (slot.parameter, slot.gradient, states, options.corrections(slot.step))
            })
            .partition(|slot| slot.1.dtype() == DType::F32);
        for_each_piece(singles, |piece| adam::<f32>(options, piece));
        for_each_piece(doubles, |piece| adam::<f64>(options, piece));
        Ok(())
    }
}

fn for_each_piece<T: Real, Extra: Copy + Send, const N: usize>(
    slots: Vec<Slot<Extra, N>>,
    update: impl Fn(&mut Piece<T, Extra, N>) + Sync,
) {
    let (mut pieces, mut total) = (Vec::with_capacity(slots.len()), 0);
    for (parameter, gradient, states, extra) in slots {
        total += gradient.numel();
        let mut states = states.map(|state| state.map(|state| dense_mut(state).chunks_mut(GRAIN)));
        let gradients = span(&gradient).chunks(GRAIN);
        for (parameter, gradient) in dense_mut(parameter).chunks_mut(GRAIN).zip(gradients) {
            let states = states.each_mut().map(|chunks| chunks.as_mut()?.next());
            pieces.push(Piece { parameter, gradient, states, extra });
        }
    }
    let per_task = if total < GRAIN { pieces.len().max(1) } else { 1 };
    let _flushed = flush_subnormals();
    threads::for_each_chunk(&mut pieces, per_task, |_, pieces| pieces.iter_mut().for_each(&update));
}

/// The gradient to descend along.
#[inline(always)]
fn direction<T: Real>(gradient: T, parameter: T, sign: T, decay: T) -> T {
    if decay == T::ZERO { sign * gradient } else { sign * gradient + decay * parameter }
}

fn sgd<T: Real>(options: &SgdOptions, piece: &mut Piece<T, bool, 1>) {
    let SgdOptions { lr, momentum, dampening, weight_decay, nesterov, maximize } = *options;
    let sign = if maximize { -1.0 } else { 1.0 };
    let [lr, momentum, inflow, decay, sign] =
        [lr, momentum, 1.0 - dampening, weight_decay, sign].map(T::from_f64);
    let (first, [velocity]) = (piece.extra, &mut piece.states);
    let pairs = piece.parameter.iter_mut().zip(piece.gradient);
    vectorize!(T, move {
        let Some(velocity) = velocity else {
            for (p, &g) in pairs {
                *p = *p - lr * direction(g, *p, sign, decay);
            }
            return;
        };
        for ((p, &g), v) in pairs.zip(velocity.iter_mut()) {
            let g = direction(g, *p, sign, decay);
            *v = if first { g } else { momentum * *v + inflow * g };
            *p = *p - lr * if nesterov { g + momentum * *v } else { *v };
        }
    });
}

fn adam<T: Real>(options: &AdamOptions, piece: &mut Piece<T, [f64; 2], 3>) {
    let AdamOptions { betas: [beta1, beta2], eps, .. } = *options;
    let (shrink, decay) = options.decay();
    let sign = if options.maximize { -1.0 } else { 1.0 };
    let [step_size, root_scale] = piece.extra.map(T::from_f64);
    let [inflow1, beta2, inflow2, eps, shrink, decay, sign] =
        [1.0 - beta1, beta2, 1.0 - beta2, eps, shrink, decay, sign].map(T::from_f64);
    let [Some(mean), Some(mean_square), peak] = &mut piece.states else {
        unreachable!("every slot has both averages")
    };
    let pairs = piece.parameter.iter_mut().zip(piece.gradient);
    let elements = pairs.zip(mean.iter_mut().zip(mean_square.iter_mut()));
    let average = move |p: T, g: T, m: &mut T, v: &mut T| {
        let g = direction(g, p, sign, decay);
        (*m, *v) = (*m + inflow1 * (g - *m), beta2 * *v + inflow2 * g * g);
    };
    let step = move |p: T, m: T, v: T| p * shrink - step_size * m / (v.sqrt() * root_scale + eps);
    vectorize!(T, move {
        let Some(peak) = peak else {
            for ((p, &g), (m, v)) in elements {
                average(*p, g, m, v);
                *p = step(*p, *m, *v);
            }
            return;
        };
        for (((p, &g), (m, v)), peak) in elements.zip(peak.iter_mut()) {
            average(*p, g, m, v);
            *peak = if *peak > *v { *peak } else { *v };
            *p = step(*p, *m, *peak);
        }
    });
}
