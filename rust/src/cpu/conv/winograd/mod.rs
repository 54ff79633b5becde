//! Winograd (Toom-Cook) convolution for all three passes, with one scheme for each axis.
//!
//! Tiles and weights are transformed to a scheme's points, multiplied there by one matrix product
//! for each point, and transformed back. That mixes the inputs of a tile, so a value that is not
//! finite spoils all of it; the passes report that, and their caller starts over with plain sums.

pub mod cost;
mod engine;
mod few_tiles;
mod many_tiles;
mod scheme;
mod sweep;
mod tiling;
mod weight_grad;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

pub use scheme::Scheme;

use self::engine::{Engine, spare_len};
use super::job::{Job, WeightBlock, run_large};
use super::partial_sums::PartialSums;
use crate::base::Result;
use crate::cpu::gemm::wanted_tasks;
use crate::cpu::memory::Buffer;
use crate::cpu::simd::{Float, Ptr, odd_lines};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Variant {
    pub schemes: [Scheme; 2],
    /// Whether weights are transformed as they are needed, instead of beforehand.
    pub few_tiles: bool,
    /// The most products that are summed in a register. Fewer round less.
    pub depth: usize,
}

/// Returns whether every result is finite.
pub fn run<T: Float>(job: &Job<T>, variant: &Variant) -> Result<bool> {
    let (zeros, finite) = (Buffer::filled(spare_len(job), T::ZERO)?, AtomicBool::new(true));
    let run_group = |group| {
        let job = job.group(group);
        let engine = |axes| Engine::new(&job, axes, variant.schemes, &zeros);
        let engines: Vec<_> = job.geometry.correlations().map(engine).collect();
        let report = |is_finite: bool| _ = finite.fetch_and(is_finite, Relaxed);
        if variant.few_tiles {
            few_tiles::run(&engines, &report)
        } else {
            many_tiles::run(&engines, variant.depth, &report)
        }
    };
    run_large(wanted_tasks(job.geometry.work() / 2), job.geometry.groups, &run_group)?;
    Ok(finite.into_inner())
}

/// The weight gradient without that of the bias. Returns whether every result is finite.
pub fn run_grad<T: Float>(job: &Job<T>, variant: &Variant) -> Result<bool> {
    let zeros = Buffer::filled(spare_len(job), T::ZERO)?;
    let schedule = weight_grad::Schedule::new(job.geometry, variant);
    let sums =
        (!schedule.is_one_pass).then(|| PartialSums::new(job, schedule.parts)).transpose()?;
    let finite = AtomicBool::new(true);
    let report = |is_finite: bool| _ = finite.fetch_and(is_finite, Relaxed);
    let run_part = |task: usize| {
        let (group, part) = (task / schedule.parts, task % schedule.parts);
        let job = job.group(group);
        let engine = Engine::new(&job, job.geometry.axes(), variant.schemes, &zeros);
        weight_grad::run(&engine, &schedule, sums.as_ref(), [group, part], &report)
    };
    run_large(
        wanted_tasks(job.geometry.work() / 2),
        job.geometry.groups * schedule.parts,
        &run_part,
    )?;
    Ok(sums.map_or(finite.into_inner(), PartialSums::finish))
}

/// Elements between the taps of a gathered chunk of weights.
fn gathered_step<T: Float>(job: &Job<T>) -> usize {
    odd_lines::<T>(job.geometry.inputs.min(engine::CHUNK) * job.panel_width())
}

/// Copies a chunk of a panel to `[tap][input][panel width]`. Spare lanes become zero, so that they
/// do not pass for results that are not finite.
///
/// # Safety
/// The weight block must exist, and `to` must have room for `gathered_step` elements for each tap.
unsafe fn gather<T: Float>(job: &Job<T>, weight_block: &WeightBlock, to: Ptr<T>) {
    let steps = [gathered_step(job), job.panel_width()];
    // SAFETY: the caller's promise.
    unsafe {
        if weight_block.outputs.len() < steps[1] {
            to.clear(job.geometry.taps() * steps[0]);
        }
        job.gather_weights(weight_block, to, steps);
    }
}
