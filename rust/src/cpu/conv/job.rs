//! What an algorithm is given: a geometry, its operands, and the kernels to work with.

use std::any::Any;
use std::ops::Range;

use smallvec::SmallVec;

use super::geometry::{Geometry, Image};
use crate::backend::{Held, PackedWeights};
use crate::base::Result;
use crate::cpu::gemm::{Dim, Epilogue, Gemm, Stored, wanted_tasks};
use crate::cpu::lookahead::Runs;
use crate::cpu::simd::{Float, Ptr};
use crate::cpu::threads::{for_each, for_each_large, for_each_with_scratch, share};
use crate::cpu::{Isa, Scratch};

/// Moving an element takes about as long as this many multiply-adds.
pub const MOVE_WORK: usize = 8;

/// Tells apart the layouts in which weights are kept.
#[derive(Clone, Copy)]
pub enum Form {
    Panels,
    Depthwise,
    Gathered,
    Transformed,
    Toeplitz,
}

/// Weights by group, channel of the target, channel of the source and tap.
#[derive(Clone, Copy)]
pub struct Weights<T> {
    pub first: Ptr<T>,
    pub group_step: usize,
    pub output_step: usize,
    pub input_step: usize,
    pub tap_step: usize,
}

/// Some weights of one group: all taps, for some channels of the target and of the source.
#[derive(Clone, Debug)]
pub struct WeightBlock {
    pub group: usize,
    pub outputs: Range<usize>,
    pub inputs: Range<usize>,
}

/// One pass. A forward pass reads the source, the weights and the bias, and writes the target.
/// A weight gradient reads the source and the target's gradient, and writes the other two.
///
/// Making a job is unsafe, so that running one is not.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct Job<'a, T> {
    pub isa: Isa,
    pub gemm: Gemm<T>,
    pub geometry: &'a Geometry,
    pub source: Ptr<T>,
    pub target: Ptr<T>,
    pub weights: Weights<T>,
    pub bias: Option<Ptr<T>>,
    /// For the results of the pass.
    pub epilogue: Epilogue<T>,
    /// Present if the weights and the bias never change.
    pub kept: Option<&'a PackedWeights>,
}

impl<'a, T: Float> Job<'a, T> {
    /// # Safety
    /// `isa` must be available. For `'a` the operands must be valid as the geometry describes them,
    /// and those that the pass writes must be the job's alone.
    pub unsafe fn new(
        isa: Isa,
        geometry: &'a Geometry,
        [source, target]: [Ptr<T>; 2],
        weights: Weights<T>,
        bias: Option<Ptr<T>>,
    ) -> Self {
        Self {
            isa,
            gemm: T::kernels(isa),
            geometry,
            source,
            target,
            weights,
            bias,
            epilogue: Epilogue::NONE,
            kept: None,
        }
    }

    /// The same tensors in the other direction, which `geometry` describes.
    pub fn transposed(&self, geometry: &'a Geometry) -> Self {
        let Weights { output_step, input_step, .. } = self.weights;
        let weights = Weights { output_step: input_step, input_step: output_step, ..self.weights };
        Self { geometry, source: self.target, target: self.source, weights, ..*self }
    }

    /// The job with one group's operands first. Only its first group may be used.
    pub fn group(&self, group: usize) -> Self {
        let Geometry { inputs, outputs, .. } = *self.geometry;
        Self {
            source: self.source + group * inputs,
            target: self.target + group * outputs,
            weights: Weights {
                first: self.weights.first + group * self.weights.group_step,
                ..self.weights
            },
            bias: self.bias.map(|bias| bias + group * outputs),
            kept: self.kept.filter(|_| self.geometry.groups == 1),
            ..*self
        }
    }

    pub fn without_bias(&self) -> Self {
        Self { bias: None, ..*self }
    }

    pub fn without_epilogue(&self) -> Self {
        Self { epilogue: Epilogue::NONE, ..*self }
    }

    /// The weights as `pack` lays them out, from an earlier call if they are kept. `details`
    /// must hold all that the layout depends on, apart from the instruction set and the taps.
    pub fn packed<P: Any + Send + Sync>(
        &self,
        form: Form,
        details: &[usize],
        pack: impl FnOnce() -> Result<P>,
    ) -> Result<Held<'a, P>> {
        let Some(kept) = self.kept else { return pack().map(Held::Own) };
        let mut key = SmallVec::<[usize; 64]>::new();
        key.extend_from_slice(&[form as usize, self.isa as usize]);
        key.extend_from_slice(details);
        for phases in &self.geometry.phases {
            key.push(phases.len());
            for axis in phases {
                key.extend_from_slice(&[axis.first_tap, axis.taps, axis.stride, axis.dilation]);
            }
        }
        kept.get(&key, pack)
    }

    /// Applies the epilogue to a target that was written without it.
    pub fn finish_target(&self) {
        if self.epilogue.is_none() {
            return;
        }
        self.for_each_run(|first, len| {
            let stored = Stored { runs: &[first], offset: 0, len };
            // SAFETY: each task has its own part of the target.
            unsafe { (self.gemm.finish)(&self.epilogue, &stored) };
        });
    }

    /// Shares out the target in runs of whole pixels without gaps: their start, and their elements.
    fn for_each_run(&self, visit: impl Fn(Ptr<T>, usize) + Sync) {
        let Geometry { batch, target: Image { size, channels, step }, .. } = *self.geometry;
        let pixels = batch * size[0] * size[1];
        let tasks = wanted_tasks((pixels * channels).saturating_mul(MOVE_WORK));
        for_each(tasks, |task| match share(pixels, task, tasks) {
            all if step == channels => visit(self.target + all.start * step, all.len() * channels),
            each => each.for_each(|pixel| visit(self.target + pixel * step, channels)),
        });
    }

    /// Panels that the outputs of one group make.
    pub fn panels(&self) -> usize {
        self.geometry.outputs.div_ceil(self.gemm.tile_columns)
    }

    pub fn panel_width(&self) -> usize {
        self.gemm.panel_width(self.geometry.outputs)
    }

    /// The outputs of a group that some panels hold.
    pub fn outputs_of(&self, panels: Range<usize>) -> Range<usize> {
        let width = self.gemm.tile_columns;
        panels.start * width..(panels.end * width).min(self.geometry.outputs)
    }

    /// Where a weight block starts, and its axes for a copy to `[tap][input][output]` with the
    /// given steps.
    fn locate(&self, weight_block: &WeightBlock, [tap, input]: [usize; 2]) -> (Ptr<T>, [Dim; 3]) {
        let Weights { first, group_step, output_step, input_step, tap_step } = self.weights;
        let dims = [
            Dim::new(self.geometry.taps(), tap_step, tap),
            Dim::new(weight_block.inputs.len(), input_step, input),
            Dim::new(weight_block.outputs.len(), output_step, 1),
        ];
        let offset =
            weight_block.outputs.start * output_step + weight_block.inputs.start * input_step;
        (first + weight_block.group * group_step + offset, dims)
    }

    /// The memory of a weight block, to look ahead to. There is none unless it lies in long runs.
    pub fn memory_of(&self, weight_block: &WeightBlock) -> Runs {
        let (first, [taps, mut inner, mut outer]) = self.locate(weight_block, [0; 2]);
        if inner.from > outer.from {
            std::mem::swap(&mut inner, &mut outer);
        }
        let len = taps.len * inner.len;
        if (taps.len > 1 && taps.from != 1) || inner.from != taps.len || len < 2 * T::LINE {
            return Runs::new();
        }
        let (count, len) = if outer.from == len { (1, outer.len * len) } else { (outer.len, len) };
        let starts = (0..count).map(|run| (first + run * outer.from).raw().addr());
        starts.map(|start| start..start + len * size_of::<T>()).collect()
    }

    /// Copies weights to `[tap][input][output]`, given the steps of the first two axes.
    ///
    /// # Safety
    /// The weight block must exist, and `to` must have room for it.
    pub unsafe fn gather_weights(&self, weight_block: &WeightBlock, to: Ptr<T>, steps: [usize; 2]) {
        let (from, dims) = self.locate(weight_block, steps);
        // SAFETY: the caller's promise.
        unsafe { self.gemm.rearrange(from, to, dims) }
    }

    /// The reverse of `gather_weights`, for a weight gradient.
    ///
    /// # Safety
    /// The weight block must exist and be the caller's alone, and `from` must hold it.
    pub unsafe fn scatter_weights(
        &self,
        weight_block: &WeightBlock,
        from: Ptr<T>,
        steps: [usize; 2],
    ) {
        let (to, dims) = self.locate(weight_block, steps);
        // SAFETY: the caller's promise.
        unsafe { self.gemm.rearrange(from, to, dims.map(Dim::reversed)) }
    }

    /// Sets every pixel of the target to the bias.
    pub fn fill_target(&self) {
        let channels = self.geometry.target.channels;
        self.for_each_run(|to, len| {
            let pixels = Dim::new(len / channels.max(1), 0, channels);
            // SAFETY: each task has its own pixels of the target.
            unsafe {
                match self.bias {
                    Some(bias) => {
                        self.gemm.rearrange(bias, to, [Dim::ONE, pixels, Dim::new(channels, 1, 1)])
                    }
                    None => to.clear(len),
                }
            }
        });
    }
}

/// Runs `count` tasks with `len` elements of scratch each, on this thread if one task was `wanted`.
pub fn run_tasks<T: Float>(
    wanted: usize,
    count: usize,
    len: usize,
    task: &(dyn Fn(usize, &mut [T]) + Sync),
) -> Result<()> {
    if wanted > 1 {
        return for_each_with_scratch(count, len, task);
    }
    let mut scratch = Scratch::new(len)?;
    (0..count).for_each(|index| task(index, &mut scratch));
    Ok(())
}

/// `for_each_large`, or on this thread alone unless more than one task is `wanted`.
pub fn run_large(
    wanted: usize,
    count: usize,
    task: &(dyn Fn(usize) -> Result<()> + Sync),
) -> Result<()> {
    if wanted > 1 { for_each_large(count, task) } else { (0..count).try_for_each(task) }
}
