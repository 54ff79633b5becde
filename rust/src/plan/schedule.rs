//! Divides the tasks into steps, each a task alone or a segment that runs tile by tile.

use std::ops::Range;

use super::bands::{BandTiles, Bands};
use super::cost;
use super::cut::Cut;
use super::segment::{Segment, uses};
use super::slices::Slices;
use super::step::Step;
use super::task::{Buffer, Kernel, Task};

/// The most tasks of a segment.
const LONGEST: usize = 12;
/// The elements below which a task is not worth cutting.
const SMALLEST: usize = 2 << 10;

/// The cheapest schedule for a prefix of the tasks: its cost, and where its last step starts and
/// how that is cut.
struct Choice {
    cycles: f64,
    first: usize,
    cut: Tiles,
}

#[derive(Clone, Copy)]
enum Tiles {
    None,
    Bands([usize; 2]),
    Slices(usize),
}

/// Opaque tasks are never cut. They alone may have inputs of any rank, or no inputs.
fn is_worth_cutting(task: &Task) -> bool {
    let mut places = task.inputs.iter().take(1).chain(&task.outputs);
    !matches!(task.kernel, Kernel::Opaque(_)) && places.any(|x| x.layout.numel() >= SMALLEST)
}

/// Finds the cheapest division by dynamic programming over the prefixes of `tasks`.
pub fn steps(tasks: &[Task], buffers: &[Buffer]) -> Vec<Step> {
    let uses = uses(tasks, buffers);
    let segment = |range: Range<usize>| Segment {
        first: range.start,
        tasks: &tasks[range],
        buffers,
        uses: &uses,
    };
    let unknown = |_| Choice { cycles: f64::INFINITY, first: 0, cut: Tiles::None };
    let mut best: Vec<_> = (0..=tasks.len()).map(unknown).collect();
    best[0].cycles = 0.0;
    for first in 0..tasks.len() {
        let before = best[first].cycles;
        let mut offer = |end: usize, cycles: f64, cut| {
            if before + cycles < best[end].cycles {
                best[end] = Choice { cycles: before + cycles, first, cut };
            }
        };
        offer(first + 1, cost::alone(&tasks[first]), Tiles::None);
        let large =
            tasks[first..].iter().take(LONGEST).take_while(|task| is_worth_cutting(task)).count();
        let mut is_open = [true; 2];
        for end in first + 2..=first + large {
            let segment = segment(first..end);
            // Chains take their cuts from the other tasks.
            if segment.tasks.iter().all(|task| task.chain().is_some()) {
                continue;
            }
            let bands = is_open[0].then(|| Bands::new(&segment)).flatten();
            let slices = is_open[1].then(|| Slices::new(&segment)).flatten();
            is_open = [bands.is_some(), slices.is_some()];
            if let Some((cycles, counts)) = bands.and_then(|own| cost::of_bands(&segment, &own)) {
                offer(end, cycles, Tiles::Bands(counts));
            }
            if let Some((cycles, tiles)) = slices.and_then(|own| cost::of_slices(&segment, &own)) {
                offer(end, cycles, Tiles::Slices(tiles));
            }
        }
    }

    let (mut steps, mut end) = (vec![], tasks.len());
    while end > 0 {
        let Choice { first, cut, .. } = best[end];
        let segment = segment(first..end);
        let cut = match cut {
            Tiles::None => Cut::Whole(Box::new(tasks[first].clone())),
            Tiles::Bands(counts) => {
                Cut::Bands(BandTiles::new(Bands::new(&segment).expect("it was offered"), counts))
            }
            Tiles::Slices(tiles) => {
                let mut slices = Slices::new(&segment).expect("it was offered");
                slices.tiles = tiles;
                Cut::Slices(slices)
            }
        };
        steps.push(Step::new(cut, buffers));
        end = first;
    }
    steps.reverse();
    steps
}
