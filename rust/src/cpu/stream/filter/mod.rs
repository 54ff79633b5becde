//! Convolutions and dense layers, of any rank and perhaps transposed.
//!
//! No padding is ever stored. The places of the output are sorted into *passes*, in each of which
//! the same taps meet the input, and along time a pass drops the taps that reach past the signal.

mod passes;
mod tiles;
mod weights;

use std::ops::Range;
use std::sync::Arc;

pub use passes::{FilterAxis, Geometry};
pub use weights::Weights;

use self::passes::{Pass, steps};
use self::tiles::Rows;
use self::weights::Packed;
use super::{Call, Kernel};
use crate::base::Result;
use crate::cpu::gemm::{Epilogue, wanted_tasks};
use crate::cpu::simd::{Float, Ptr};
use crate::cpu::threads::{self, share};

/// Takes the activations, whose channels are adjacent, and perhaps a residual that is laid out like
/// the output.
pub struct Filter<T> {
    weights: Arc<Packed<T>>,
    passes: Vec<Pass>,
    /// By how many frames the input and the output move from one turn of a pass to the next.
    hops: [i64; 2],
    clamp: Option<[f64; 2]>,
}

impl Filter<f32> {
    pub fn kernel(
        geometry: &Geometry,
        weights: Weights,
        clamp: Option<[f64; 2]>,
    ) -> Box<dyn Kernel> {
        let (passes, hops) = (geometry.passes(), geometry.hops());
        match weights {
            Weights::Single(weights) => Box::new(Filter { weights, passes, hops, clamp }),
            Weights::Double(weights) => Box::new(Filter { weights, passes, hops, clamp }),
        }
    }
}

impl<T: Float> Filter<T> {
    /// Computes the turns from the first on for which the same taps lie inside the window, and
    /// returns how many those are.
    #[inline(always)]
    unsafe fn run_alike(&self, call: &Call, pass: &Pass, turns: Range<i64>) -> i64 {
        let ([hop, spread], input, output) = (self.hops, call.inputs[0], call.output);
        let [low, high] = [call.window.start, call.window.end].map(|end| end - turns.start * hop);
        let (taps, count) = pass.taps_within(low..high, hop, turns.end - turns.start);

        let residual = call.inputs[1].address;
        let residual = (!residual.is_null()).then(|| Ptr::new(residual.cast()));
        let frame = turns.start * spread + pass.phase - call.frames.start;
        let rows = Rows {
            weights: &self.weights,
            taps,
            places: &pass.places,
            input: Ptr::new(input.at(0)).offset(-low as isize * input.step as isize),
            output: Ptr::new(output.at(frame as usize)),
            frame_size: input.step as isize,
            steps: [hop as usize * input.step, spread as usize * output.step],
            epilogue: Epilogue::new(Ptr::new(output.at(0)), residual, self.clamp),
        };
        let len = count as usize * pass.places.len();
        // SAFETY: these taps of these rows lie inside the window.
        unsafe {
            match call.may_use_pool {
                true => self.share(&rows, len),
                false => (self.weights.kernel)(&rows, 0..len, 0..self.weights.panels),
            }
        }
        count
    }

    #[inline(never)]
    unsafe fn share(&self, rows: &Rows<T>, len: usize) {
        let Packed { kernel, panels, .. } = *self.weights;
        let tasks = wanted_tasks(len * rows.taps.len() * self.weights.products());
        let across = tasks.min(panels);
        let down = (tasks / across).min(len.div_ceil(tiles::MOST_ROWS));
        // SAFETY: the caller's promise, and each task has results of its own.
        threads::for_each(across * down, |task| unsafe {
            kernel(rows, share(len, task / across, down), share(panels, task % across, across));
        });
    }
}

impl<T: Float> Kernel for Filter<T> {
    unsafe fn run(&self, call: &Call) -> Result<()> {
        for pass in &self.passes {
            let [mut turn, end] = [call.frames.start, call.frames.end]
                .map(|frame| steps(frame - pass.phase, self.hops[1]));
            while turn < end {
                // SAFETY: the caller's promise, and these turns give some of its frames.
                turn += unsafe { self.run_alike(call, pass, turn..end) };
            }
        }
        Ok(())
    }
}
