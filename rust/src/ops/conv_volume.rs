//! A 3-D convolution as 2-D ones, for which a volume that is channels last is a batch of images.
//!
//! The slices that a slice of the result reads are stacked as its input channels. That copy is made
//! a slab at a time, so it stays in the cache and is never kept for the gradient. Each
//! thread takes whole slabs.
//!
//! A GPU goes this way only for depthwise layers in float32, and for those that are a single 2-D
//! convolution. The others have a kernel of their own there, in `conv_volume_whole`.
#![allow(unsafe_code)]

use std::ops::Range;
use std::slice;
use std::sync::{Arc, OnceLock};

use super::conv_depth::Phase;
use super::conv_planar::{Epilogue, Planar};
use super::elementwise::map;
use super::prelude::*;
use crate::backend::Pointwise;
use crate::base::{ConvAxis, ParamsConv2D};
use crate::storage::{Input, launch_parts, queue};

/// The elements of a slab that stays in the second-level cache.
const CACHED_SLAB: usize = 256 << 10;
/// The elements of a slab where that only bounds the memory.
const LARGE_SLAB: usize = 1 << 28;
/// The fewest pixels that pay for packing the weights again.
const FEWEST_PIXELS: usize = 4 << 10;
/// The slabs from which packed weights are kept from one to the next.
const MANY_SLABS: usize = 4;
/// The most parts in which a weight's gradient is summed, and the elements that all may take.
const MOST_PARTS: usize = 32;
const ALL_PARTS: usize = 4 << 20;
/// Groups up to this width would lose their own kernels if they were stacked.
const NARROW_GROUP: usize = 4;

/// Its weights are 5-D and not empty, and its activations are dense and channels last.
pub struct Volumetric {
    pub op: &'static str,
    /// The convolution within a slice.
    pub plane: ParamsConv2D,
    pub depth: ConvAxis,
}

/// Some slices of some samples.
struct Slab {
    samples: Range<usize>,
    phase: Phase,
}

impl Volumetric {
    pub fn activations(
        &self,
        transposed: bool,
        [source, weight]: [&Array; 2],
        bias: Option<&Array>,
        epilogue: Epilogue,
        output: &Array,
    ) -> Result<()> {
        if output.is_empty() {
            return Ok(());
        }
        if let Some((planar, unit_axis)) = self.as_planar() {
            let view = |volumes| self.planar_view(volumes);
            let (weight, residual) =
                (without(weight, unit_axis), epilogue.residual.map(view).transpose()?);
            let epilogue = Epilogue { residual: residual.as_ref(), ..epilogue };
            let sources = [&view(source)?, &weight];
            return planar.activations(transposed, sources, bias, epilogue, &view(output)?);
        }
        if self.has_whole_kernel(source) {
            return self.whole_activations(transposed, [source, weight], bias, epilogue, output);
        }
        unqueued([source, weight].into_iter().chain(bias).chain(epilogue.residual), || {
            let phases = match transposed {
                true => Phase::transposed(&self.depth),
                false => vec![Phase::forward(&self.depth)],
            };
            if phases.iter().map(|phase| phase.count).sum::<usize>() < output.shape()[2] {
                fill_without_sums(bias, epilogue, output)?;
            }
            phases.iter().try_for_each(|phase| {
                self.run_phase(transposed, phase, [source, weight], bias, epilogue, output)
            })
        })
    }

    fn run_phase(
        &self,
        transposed: bool,
        phase: &Phase,
        [source, weight]: [&Array; 2],
        bias: Option<&Array>,
        Epilogue { residual, clamp, packed }: Epilogue,
        output: &Array,
    ) -> Result<()> {
        let slabs = self.slabs(phase, source, output);
        // Weights that change from call to call are packed at most once by each thread.
        let for_this_call = (slabs.len() >= MANY_SLABS).then(Arc::default);
        let prepare = |stack: Phase| {
            let stacked = || self.stacked_weight(transposed, weight, &stack);
            let forms = packed.or(for_this_call.as_ref());
            let forms = forms.map(|all| all.part(stack.first_tap..stack.first_tap + 1));
            let weight = match &forms {
                Some(forms) => forms.get(&[], stacked)?.clone(),
                None => stacked()?,
            };
            Ok((weight, forms))
        };
        let (weights, forms): (Vec<_>, Vec<_>) =
            self.stacks(phase, source).map(prepare).collect::<Result<_>>()?;
        let others = [source].into_iter().chain(bias).chain(residual).cloned();
        let inputs: Vec<_> = weights.into_iter().chain(others).collect();
        let run_slab = |index: usize, inputs: &[Array], outputs: &[Array]| {
            let ((weights, others), slab) = (inputs.split_at(forms.len()), &slabs[index]);
            let (source, bias) = (&others[0], bias.and(others.get(1)));
            let (target, order) = (slab.of(&outputs[0]), Layout::innermost(1, 5));
            let residual = residual.and(others.last());
            let mut sum = residual.map(|all| slab.of(all).arranged(&order)).transpose()?;
            for (index, stack) in self.stacks(&slab.phase, source).enumerate() {
                let is_last = index + 1 == weights.len();
                let result = match is_last && target.layout.is_dense_in(&order) {
                    true => target.clone(),
                    false => Array::allocate(target.sibling(target.shape(), &order)?)?,
                };
                let earlier = sum.as_ref().map(images).transpose()?;
                let clamp = clamp.filter(|_| is_last);
                self.planar(transposed, slab, &stack).activations(
                    transposed,
                    [&self.stacked(source, &slab.samples, &stack)?, &weights[index]],
                    bias.filter(|_| index == 0),
                    Epilogue { residual: earlier.as_ref(), clamp, packed: forms[index].as_ref() },
                    &images(&result)?,
                )?;
                sum = Some(result);
            }
            Out(&target).copy_from(&sum.expect("a phase has taps"))
        };
        // SAFETY: a slab writes its own slices of the output, and keeps no array.
        unsafe { launch_parts(self.op, [&inputs, slice::from_ref(output)], slabs.len(), &run_slab) }
    }

    pub fn weight_grad(
        &self,
        [input, grad]: [&Array; 2],
        of_weight: &Array,
        of_bias: Option<&Array>,
    ) -> Result<()> {
        if of_weight.is_empty() {
            return Ok(());
        }
        if let Some((planar, unit_axis)) = self.as_planar() {
            let sources = [&self.planar_view(input)?, &self.planar_view(grad)?];
            return planar.weight_grad(sources, &without(of_weight, unit_axis), of_bias);
        }
        if self.has_whole_kernel(input) {
            return self.whole_weight_grad([input, grad], of_weight, of_bias);
        }
        unqueued([input, grad], || {
            let phase = Phase::forward(&self.depth);
            let slabs = self.slabs(&phase, input, grad);
            let most = (ALL_PARTS / of_weight.layout.numel()).clamp(1, MOST_PARTS);
            let parts: Vec<_> = even_parts(slabs.len(), slabs.len().div_ceil(most)).collect();
            let sums = vec![OnceLock::new(); parts.len()];
            let sum_part = |index: usize, sources: &[Array], _: &[Array]| {
                let (slabs, mut sum) = (&slabs[parts[index].clone()], vec![]);
                for slab in slabs {
                    accumulate(&mut sum, self.terms(slab, [&sources[0], &sources[1]], of_bias)?)?;
                }
                _ = sums[index].set(sum);
                Ok(())
            };
            let sources = [input.clone(), grad.clone()];
            // SAFETY: a part writes and keeps only sums of its own.
            unsafe { launch_parts(self.op, [&sources, &[]], parts.len(), &sum_part)? };
            let mut totals = vec![];
            for sum in sums.into_iter().filter_map(OnceLock::into_inner) {
                accumulate(&mut totals, sum)?;
            }
            for (stack, total) in self.stacks(&phase, input).zip(&totals) {
                let target = self.taps_of(false, of_weight, &stack);
                Out(&target).copy_from(&total.reshaped(target.shape())?)?;
            }
            of_bias.zip(totals.last()).map_or(Ok(()), |(bias, total)| Out(bias).copy_from(total))
        })
    }

    /// What a slab adds to the gradient of each stacked weight, and then to that of a `bias`.
    fn terms(
        &self,
        slab: &Slab,
        [input, grad]: [&Array; 2],
        bias: Option<&Array>,
    ) -> Result<Vec<Array>> {
        let of_bias = bias.map(|bias| Array::allocate(bias.spec().clone())).transpose()?;
        let mut terms = vec![];
        for stack in self.stacks(&slab.phase, input) {
            let planar = self.planar(false, slab, &stack);
            let shape = planar.params.weight_shape();
            let term = Array::allocate(grad.sibling(&shape, &Layout::row_major(4))?)?;
            let sources = [&self.stacked(input, &slab.samples, &stack)?, &images(&slab.of(grad))?];
            planar.weight_grad(sources, &term, of_bias.as_ref().filter(|_| terms.is_empty()))?;
            terms.push(term);
        }
        terms.extend(of_bias);
        Ok(terms)
    }

    /// The one 2-D convolution that it is, if its kernel leaves the depth or the slices alone, and
    /// the axis of the weight that this lacks. Plans can fuse such a one.
    fn as_planar(&self) -> Option<(Planar, usize)> {
        let (batch, [rows, columns]) = (self.plane.batch(), self.plane.axes());
        let (params, unit_axis) = if self.depth.is_pointwise() {
            (self.plane.with_batch(batch * self.depth.input), 2)
        } else if self.plane.is_pointwise() {
            let pixels = rows.input * columns.input;
            let merged = ConvAxis { input: pixels, output: pixels, ..ConvAxis::UNIT };
            (self.plane.resized(batch, 0, self.depth).resized(batch, 1, merged), 4)
        } else {
            return None;
        };
        Some((Planar { op: self.op, params }, unit_axis))
    }

    /// The activations of [`as_planar`](Self::as_planar).
    fn planar_view(&self, volumes: &Array) -> Result<Array> {
        let [batch, channels, depth, height, width] = sizes(volumes);
        match self.depth.is_pointwise() {
            true => images(volumes),
            false => channels_last(volumes, [batch, channels, depth, height * width]),
        }
    }

    /// The 2-D convolution that takes a stack of a slab.
    fn planar(&self, transposed: bool, slab: &Slab, stack: &Phase) -> Planar {
        let mut channels =
            [self.plane.in_channels(), self.plane.out_channels(), self.plane.groups()];
        channels[usize::from(transposed)] *= stack.taps;
        let params = self.plane.with_batch(slab.samples.len() * stack.count);
        Planar { op: self.op, params: params.with_channels(channels) }
    }

    /// The taps of a phase in the runs that are stacked. The results of several runs are added up,
    /// which in a 16-bit float would round each.
    fn stacks(&self, phase: &Phase, source: &Array) -> impl ExactSizeIterator<Item = Phase> {
        let (phase, groups) = (*phase, self.plane.groups());
        let one_by_one =
            groups > 1 && source.shape()[1] / groups <= NARROW_GROUP && !source.dtype.is_half();
        let count = if one_by_one { phase.taps } else { 1 };
        (0..count).map(move |tap| if one_by_one { phase.through(tap) } else { phase })
    }

    /// Cuts a phase into whole samples, or into parts of one. The cut follows from the shapes alone.
    fn slabs(&self, phase: &Phase, source: &Array, target: &Array) -> Vec<Slab> {
        let ([batch, channels, _, height, width], [.., rows, columns]) =
            (sizes(source), sizes(target));
        let is_cached = source.device == Device::Cpu && !source.dtype.is_half();
        let room = if is_cached { CACHED_SLAB } else { LARGE_SLAB };
        let slices = (room / (channels * height * width) / phase.taps)
            .max(FEWEST_PIXELS.div_ceil(rows * columns));
        let slabs = even_parts(batch, (slices / phase.count).max(1)).flat_map(|samples| {
            even_parts(phase.count, slices)
                .map(move |slices| Slab { samples: samples.clone(), phase: phase.part(slices) })
        });
        slabs.collect()
    }

    /// Images whose channels are, group by group, the slices under each tap. Padding is zeros.
    fn stacked(&self, source: &Array, samples: &Range<usize>, stack: &Phase) -> Result<Array> {
        let ([_, channels, depth, height, width], groups) = (sizes(source), self.plane.groups());
        let volumes = source.layout.slice(0, samples.start, samples.len(), 1);
        let read = |(slices, first): &(Range<usize>, usize)| {
            source.with_layout(volumes.slice(2, *first, slices.len(), stack.stride))
        };
        let inside = stack.inside(depth);
        if (stack.taps, inside.0.len()) == (1, stack.count) {
            return images(&read(&inside).arranged(&Layout::innermost(1, 5))?);
        }
        let shape =
            [samples.len(), stack.count, height, width, groups, stack.taps, channels / groups];
        let all = Array::allocate(source.sibling(&shape, &Layout::row_major(shape.len()))?)?;
        for tap in 0..stack.taps {
            let (place, inside) =
                (all.layout.slice(5, tap, 1, 1), stack.through(tap).inside(depth));
            let part = |slices: Range<usize>| {
                all.with_layout(place.slice(1, slices.start, slices.len(), 1))
            };
            for padding in [0..inside.0.start, inside.0.end..stack.count] {
                if !padding.is_empty() {
                    Out(&part(padding)).fill(0)?;
                }
            }
            if !inside.0.is_empty() {
                let (slices, target) = (read(&inside), part(inside.0));
                let pixels = slices.with_layout(slices.layout.permute(&Layout::innermost(1, 5)));
                Out(&target).copy_from(&pixels.reshaped(target.shape())?)?;
            }
        }
        channels_last(&all, [samples.len() * stack.count, stack.taps * channels, height, width])
    }

    /// A view of the weight's taps in a stack, whose axes have the order of the stacked weight.
    fn taps_of(&self, transposed: bool, weight: &Array, stack: &Phase) -> Array {
        let taps = weight.layout.slice(2, stack.first_tap, stack.taps, stack.tap_step);
        let (mut shape, groups) = (taps.shape.clone(), self.plane.groups());
        shape[0] /= groups;
        shape.insert(0, groups);
        let grouped = taps.reshape(&shape).expect("an axis can always be split");
        let order = if transposed { [0, 3, 1, 2, 4, 5] } else { [0, 1, 3, 2, 4, 5] };
        weight.with_layout(grouped.permute(&order))
    }

    fn stacked_weight(&self, transposed: bool, weight: &Array, stack: &Phase) -> Result<Array> {
        let mut shape = self.plane.weight_shape();
        shape[usize::from(!transposed)] *= stack.taps;
        self.taps_of(transposed, weight, stack).reshaped(&shape)
    }
}

impl Slab {
    /// Its part of the target.
    fn of(&self, volumes: &Array) -> Array {
        let Phase { first, count, step, .. } = self.phase;
        let samples = volumes.layout.slice(0, self.samples.start, self.samples.len(), 1);
        volumes.with_layout(samples.slice(2, first, count, step))
    }
}

/// Runs `body` at once, since a plan would hold all slabs together. While a plan is captured it
/// fails instead, which makes the op a step of its own.
fn unqueued<'a>(
    inputs: impl IntoIterator<Item = &'a Array>,
    body: impl FnOnce() -> Result<()>,
) -> Result<()> {
    inputs.into_iter().try_for_each(Array::materialize)?;
    queue::in_mode(None, body)
}

/// The result where no tap reaches.
fn fill_without_sums(bias: Option<&Array>, epilogue: Epilogue, output: &Array) -> Result<()> {
    Out(output).fill_channels(bias, 1)?;
    epilogue.residual.map_or(Ok(()), |residual| add_to(output, residual))?;
    let Some(bounds) = epilogue.clamp else { return Ok(()) };
    let [low, high] = bounds.map(|bound| Input::Scalar(bound.into()));
    map(Pointwise::Clamp, output.dtype, &[Input::Array(output.clone()), low, high], Out(output))
}

fn add_to(total: &Array, term: &Array) -> Result<()> {
    let terms = [total, term].map(|array| Input::Array(array.clone()));
    map(Pointwise::Add, total.dtype, &terms, Out(total))
}

/// Adds each term to its total, or starts the totals. They have at least single precision.
fn accumulate(totals: &mut Vec<Array>, terms: Vec<Array>) -> Result<()> {
    for (index, mut term) in terms.into_iter().enumerate() {
        if term.dtype != term.dtype.widened() {
            term = term.converted(term.dtype.widened(), term.device)?;
        }
        match totals.get(index) {
            Some(total) => add_to(total, &term)?,
            None => totals.push(term),
        }
    }
    Ok(())
}

/// `0..len` in the fewest parts of at most `most`.
fn even_parts(len: usize, most: usize) -> impl Iterator<Item = Range<usize>> {
    let step = len.div_ceil(len.div_ceil(most));
    (0..len).step_by(step).map(move |first| first..len.min(first + step))
}

fn sizes(volumes: &Array) -> [usize; 5] {
    volumes.shape().try_into().expect("volumes have a batch axis")
}

fn without(weight: &Array, axis: usize) -> Array {
    weight.with_layout(weight.layout.without(&[axis]))
}

/// The slices of all samples as one batch.
fn images(volumes: &Array) -> Result<Array> {
    let [batch, channels, depth, height, width] = sizes(volumes);
    channels_last(volumes, [batch * depth, channels, height, width])
}

/// Dense memory as images of this shape.
fn channels_last(dense: &Array, shape: [usize; 4]) -> Result<Array> {
    let layout = Layout::dense(&shape, &Layout::innermost(1, 4))?;
    Ok(dense.with_layout(Layout { offset: dense.layout.offset, ..layout }))
}
