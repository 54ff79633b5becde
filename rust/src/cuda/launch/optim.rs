//! Optimiser steps, with as many parameters per launch as its 4 KB of arguments hold.

use crate::backend::{AdamOptions, AdamSlot, SgdOptions, SgdSlot, View};
use crate::base::{DType, Result};
use crate::cuda::array::{address, address_or_null};
use crate::cuda::gpu::Gpu;
use crate::cuda::jit::{Kernel, declared_in};

const SLOTS: usize = 48;
/// The elements of a block.
const SPAN: usize = 2048;

#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Slot {
    parameter: u64,
    gradient: u64,
    states: [u64; 3],
    count: usize,
    end_block: usize,
    extra: [f64; 2],
}

#[repr(C)]
struct StepArgs {
    slots: [Slot; SLOTS],
    sign: f64,
    decay: f64,
    settings: [f64; 5],
}

declared_in!("optim.cu": StepArgs);

fn slot(
    parameter: &View,
    gradient: &View,
    states: [Option<&View>; 3],
    extra: [f64; 2],
) -> (DType, Slot) {
    let slot = Slot {
        parameter: address(parameter),
        gradient: address(gradient),
        states: states.map(address_or_null),
        count: parameter.numel(),
        end_block: 0,
        extra,
    };
    (parameter.dtype(), slot)
}

pub fn sgd_step(gpu: &Gpu, options: &SgdOptions, slots: &[SgdSlot]) -> Result<()> {
    let SgdOptions { lr, momentum, dampening, weight_decay, nesterov, maximize } = *options;
    let slots = slots.iter().map(|SgdSlot { parameter, gradient, velocity, first }| {
        slot(parameter, gradient, [velocity.as_deref(), None, None], [f64::from(*first), 0.0])
    });
    let settings = [lr, momentum, 1.0 - dampening, nesterov.into(), 0.0];
    step(gpu, "sgd_step", slots, StepArgs::new(maximize, weight_decay, settings))
}

pub fn adam_step(gpu: &Gpu, options: &AdamOptions, slots: &[AdamSlot]) -> Result<()> {
    let AdamOptions { betas: [beta1, beta2], eps, maximize, .. } = *options;
    let slots = slots.iter().map(|adam| {
        let states = [Some(&*adam.mean), Some(&*adam.mean_square), adam.max_mean_square.as_deref()];
        slot(&adam.parameter, &adam.gradient, states, options.corrections(adam.step))
    });
    let (shrink, decay) = options.decay();
    let settings = [1.0 - beta1, beta2, 1.0 - beta2, eps, shrink];
    step(gpu, "adam_step", slots, StepArgs::new(maximize, decay, settings))
}

impl StepArgs {
    fn new(maximize: bool, decay: f64, settings: [f64; 5]) -> Self {
        let sign = if maximize { -1.0 } else { 1.0 };
        Self { slots: [Slot::default(); SLOTS], sign, decay, settings }
    }
}

fn step(
    gpu: &Gpu,
    function: &'static str,
    slots: impl Iterator<Item = (DType, Slot)>,
    mut args: StepArgs,
) -> Result<()> {
    let mut slots: Vec<_> = slots.filter(|(_, slot)| slot.count > 0).collect();
    slots.sort_by_key(|(dtype, _)| *dtype);
    for batch in slots.chunk_by(|a, b| a.0 == b.0).flat_map(|alike| alike.chunks(SLOTS)) {
        let mut end_block = 0;
        for (place, (_, slot)) in args.slots.iter_mut().zip(batch) {
            end_block += slot.count.div_ceil(SPAN);
            *place = Slot { end_block, ..*slot };
        }
        let kernel =
            Kernel::new(function).of(batch[0].0).define("SLOTS", SLOTS).define("SPAN", SPAN);
        gpu.launch(&kernel, end_block, &args)?;
    }
    Ok(())
}
