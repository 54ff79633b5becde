//! Chooses how to cut a segment, by the cycles that all cores together are expected to spend.
//!
//! Arithmetic that every choice has is left out. Nothing here knows the number of threads, since a
//! cut decides the order of sums.

use smallvec::SmallVec;

use super::bands::{Bands, OWN};
use super::segment::Segment;
use super::slices::{self, Slices};
use super::task::{Conv, Kernel, Place, Task};
use crate::base::ParamsConv2D;

/// Starting the threads on a step, and waiting for the last.
const STEP: f64 = 10e3;
/// The elements that one stage of a tile should touch, to stay in the second-level cache.
const TILE: f64 = 96e3;
/// Moving an element: within a tile, through the shared cache, and through memory.
const NEAR: f64 = 0.08;
const SHARED: f64 = 0.35;
const FAR: f64 = 1.0;
/// Computing an element, for each unit of a formula's weight.
const FORMULA: f64 = 0.15;
/// The elements from which a value is unlikely to stay in the shared cache.
pub const LARGE: usize = 2 << 20;

/// Setting up its kernel.
fn call(task: &Task) -> f64 {
    if task.params().is_some() { 4000.0 } else { 1200.0 }
}

/// Whether Winograd's method is likely, which enlarges weights and likes tall bands.
fn is_dense_window(task: &Task) -> bool {
    task.params().is_some_and(|params| {
        let taps: usize = params.axes().iter().map(|axis| axis.kernel).product();
        taps > 1 && params.in_channels() / params.groups() >= 16
    })
}

/// The products for each pixel, or what a pool does in their place.
fn taps(params: &ParamsConv2D) -> f64 {
    params.weight_shape().iter().product::<usize>() as f64
}

fn weights(task: &Task) -> f64 {
    task.params().filter(|_| !matches!(task.kernel, Kernel::Pool { .. })).map_or(0.0, taps)
}

fn arithmetic(task: &Task) -> f64 {
    let elements = task.inputs[0].layout.numel() as f64;
    match (&task.kernel, task.params()) {
        (kernel, Some(params)) => {
            let pixels = params.batch() * params.axes().iter().map(|x| x.output).product::<usize>();
            let activation = match kernel {
                Kernel::Conv(Conv { activation: Some(op), .. }) => op.weight(),
                _ => 0,
            };
            pixels as f64 * taps(params) / if params.groups() == 1 { 14.0 } else { 9.0 }
                + FORMULA * (activation * task.outputs[0].layout.numel()) as f64
        }
        (Kernel::Chain(chain), _) => FORMULA * elements * chain.weight() as f64,
        (Kernel::Matmul, _) => elements * task.outputs[0].layout.shape[2] as f64 / 12.0,
        _ => elements,
    }
}

fn moving(place: &Place) -> f64 {
    place.distinct() as f64 * if place.distinct() < LARGE { SHARED } else { FAR }
}

/// A task as a step of its own.
pub fn alone(task: &Task) -> f64 {
    STEP + call(task) + task.places().map(moving).sum::<f64>()
}

/// What all cuts into `tiles` share. `load` is the most elements that a stage touches.
fn together(
    segment: &Segment,
    is_tile_local: impl Fn(usize) -> bool,
    tiles: usize,
    load: f64,
) -> f64 {
    let near = NEAR * (load / tiles as f64 / TILE).clamp(1.0, 4.0);
    let (mut seen, mut cycles) = (SmallVec::<[_; 16]>::new(), STEP);
    for task in segment.tasks {
        // With an odd number of tiles, one of two cores waits for the last.
        cycles += tiles as f64 * call(task) + (tiles % 2) as f64 / tiles as f64 * arithmetic(task);
        for place in task.places() {
            let key = (place.buffer, place.layout.offset);
            let is_near = is_tile_local(place.buffer) || seen.contains(&key);
            cycles += if is_near { near * place.distinct() as f64 } else { moving(place) };
            seen.push(key);
        }
    }
    cycles
}

/// Numbers of tiles that are worth a look.
fn counts(load: f64) -> impl Iterator<Item = usize> {
    [1.0, 2.0, 4.0]
        .into_iter()
        .map(move |size| ((load / (size * TILE)).ceil() as usize).next_multiple_of(2))
}

/// The cheapest numbers of groups of images and of bands, with their cost.
pub fn of_bands(segment: &Segment, bands: &Bands) -> Option<(f64, [usize; 2])> {
    let touched = bands.stages.iter().map(|x| x.in_rows().map(|(place, _)| place.distinct()).sum());
    let (load, images) = (touched.fold(0, usize::max) as f64, bands.images);
    let all_weights: f64 = segment.tasks.iter().map(weights).sum();
    let cost = |[groups, count]: [usize; 2]| {
        let tiles = groups * count;
        let mut cycles = together(segment, |buffer| bands.is_tile_local(buffer), tiles, load);
        for (stage, span) in bands.stages.iter().zip(bands.spans(count / 2, count)) {
            let (task, height) = (&stage.task, stage.heights[OWN]);
            // The rows that a band in the middle computes beyond its share.
            let waste = if is_dense_window(task) && count > 1 { 2 } else { 0 };
            let extra = (span[OWN].len() + waste).saturating_sub(height.div_ceil(count));
            let repeated = (extra * (count - 1)) as f64 / height as f64;
            let idle = (unevenness(images, groups) + unevenness(height, count)) / tiles as f64;
            cycles += (repeated + idle) * arithmetic(task);
            cycles += rereading(task, tiles, all_weights);
        }
        (cycles, [groups, count])
    };
    let most_bands = bands.most_bands();
    let cuts = counts(load).map(|tiles| match tiles.div_ceil(images) {
        1 => [images.div_ceil(images / tiles), 1],
        count => [images, count.min(most_bands)],
    });
    cuts.filter(|[groups, count]| groups * count > 1).map(cost).min_by(|a, b| a.0.total_cmp(&b.0))
}

/// By what share the largest of some parts exceeds their mean.
fn unevenness(len: usize, parts: usize) -> f64 {
    len.next_multiple_of(parts) as f64 / len as f64 - 1.0
}

/// Each band reads all weights of a task, or adds to all their gradients.
fn rereading(task: &Task, tiles: usize, all_weights: f64) -> f64 {
    let each = match task.kernel {
        Kernel::WeightGrad(_) => 1.5,
        _ if all_weights < TILE => NEAR,
        _ => SHARED,
    };
    // Few pixels do not hide the time that the weights take to arrive.
    let waiting = if task.inputs[0].layout.shape[0] < 64 * tiles { FAR } else { 0.0 };
    let enlarged = if is_dense_window(task) { 4.0 } else { 1.0 };
    ((tiles - 1) as f64 * each + waiting) * enlarged * weights(task)
}

/// The cheapest number of tiles, with its cost.
pub fn of_slices(segment: &Segment, slices: &Slices) -> Option<(f64, usize)> {
    // The most elements that a stage touches, the cycles to move all slices of whole buffers, and the
    // elements that every tile reads.
    let (mut load, mut sliced, mut uncut) = (0, 0.0, 0.0);
    for stage in &slices.stages {
        let mut touched = 0;
        for (place, axis) in stage.task.places().zip(&stage.axes) {
            match axis {
                None => uncut += place.distinct() as f64,
                Some(axis) if axis + 1 == place.layout.rank() => {
                    touched += place.distinct();
                    sliced += if slices.is_tile_local(place.buffer) { 0.0 } else { moving(place) };
                }
                Some(_) => {}
            }
        }
        load = load.max(touched);
    }
    let units = slices.channels.div_ceil(slices::UNIT);
    let work: f64 = segment.tasks.iter().map(arithmetic).sum();
    let cost = |tiles: usize| {
        let cycles = together(segment, |buffer| slices.is_tile_local(buffer), tiles, load as f64);
        let uneven = unevenness(slices.channels, 2 * slices::UNIT);
        // Short runs of memory are not fetched ahead, and narrow products load more for each sum.
        let narrow = 2.0 * tiles as f64 / units as f64;
        let again = (tiles - 1) as f64 * uncut * if uncut < TILE { 2.0 * NEAR } else { SHARED };
        (cycles + again + 2.0 * narrow * sliced + (uneven + 0.05 * narrow) * work, tiles)
    };
    counts(load as f64).map(|tiles| cost(tiles.min(units / 2))).min_by(|a, b| a.0.total_cmp(&b.0))
}
