//! Optimiser steps: one launch for all parameters of a dtype.

use super::upload::upload;
use crate::backend::{AdamOptions, AdamSlot, SgdOptions, SgdSlot, View};
use crate::base::{DType, Result};
use crate::cuda::array::{address, address_or_null};
use crate::cuda::gpu::Gpu;
use crate::cuda::jit::{Kernel, declared_in};

/// What a kernel's 4 KB of arguments hold. More go into a table in device memory.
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

impl Slot {
    fn words(&self) -> [u64; size_of::<Self>() / 8] {
        let Self { parameter, gradient, states: [a, b, c], count, end_block, extra } = *self;
        let [d, e] = extra.map(f64::to_bits);
        [parameter, gradient, a, b, c, count as u64, end_block as u64, d, e]
    }
}

#[repr(C)]
struct StepArgs {
    slots: [Slot; SLOTS],
    table: u64,
    count: usize,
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

impl Gpu {
    pub fn sgd_step(&self, options: &SgdOptions, slots: Vec<SgdSlot>) -> Result<()> {
        let SgdOptions { lr, momentum, dampening, weight_decay, nesterov, maximize } = *options;
        let slots = slots.iter().map(|SgdSlot { parameter, gradient, velocity, first }| {
            slot(parameter, gradient, [velocity.as_deref(), None, None], [f64::from(*first), 0.0])
        });
        let settings = [lr, momentum, 1.0 - dampening, nesterov.into(), 0.0];
        step(self, "sgd_step", slots, StepArgs::new(maximize, weight_decay, settings))
    }

    pub fn adam_step(&self, options: &AdamOptions, slots: Vec<AdamSlot>) -> Result<()> {
        let AdamOptions { betas: [beta1, beta2], eps, maximize, .. } = *options;
        let slots = slots.iter().map(|adam| {
            let states =
                [Some(&*adam.mean), Some(&*adam.mean_square), adam.max_mean_square.as_deref()];
            slot(&adam.parameter, &adam.gradient, states, options.corrections(adam.step))
        });
        let (shrink, decay) = options.decay();
        let settings = [1.0 - beta1, beta2, 1.0 - beta2, eps, shrink];
        step(self, "adam_step", slots, StepArgs::new(maximize, decay, settings))
    }
}

impl StepArgs {
    fn new(maximize: bool, decay: f64, settings: [f64; 5]) -> Self {
        let sign = if maximize { -1.0 } else { 1.0 };
        Self { slots: [Slot::default(); SLOTS], table: 0, count: 0, sign, decay, settings }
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
    for alike in slots.chunk_by(|a, b| a.0 == b.0) {
        let mut end_block = 0;
        let place = |(_, slot): &(DType, Slot)| {
            end_block += slot.count.div_ceil(SPAN);
            Slot { end_block, ..*slot }
        };
        let placed: Vec<_> = alike.iter().map(place).collect();
        let table = if placed.len() <= SLOTS {
            args.slots[..placed.len()].copy_from_slice(&placed);
            None
        } else {
            let bytes: Vec<_> =
                placed.iter().flat_map(Slot::words).flat_map(u64::to_ne_bytes).collect();
            let table = gpu.scratch(DType::U8, &[bytes.len()])?;
            upload(gpu, &bytes, &table)?;
            Some(table)
        };
        (args.table, args.count) = (table.as_ref().map_or(0, |table| table.address), placed.len());
        let kernel = Kernel::new(function)
            .of(alike[0].0)
            .define("SLOTS", SLOTS)
            .define("SPAN", SPAN)
            .define("TABLE", table.is_some());
        gpu.launch(&kernel, end_block, &args)?;
    }
    Ok(())
}
