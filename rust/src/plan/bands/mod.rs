//! Tiles that are some whole images, or a band of the rows of one image.
//!
//! Each value has its own number of rows. A tile owns a share of those of each result that leaves
//! the segment, and computes of the others what those need. So where a window reaches across the
//! edge of a band, two tiles compute the same rows.

mod heights;
mod stage;
mod tiles;
mod window;

use std::ops::Range;

use smallvec::SmallVec;

pub use self::stage::OWN;
pub use self::tiles::{BandTiles, Stretch};

use self::stage::{Role, Stage, side_of};
use super::segment::Segment;
use crate::cpu::share;

/// For each stage, the rows on both of its sides.
pub type Spans = SmallVec<[[Range<usize>; 2]; 8]>;

/// A segment whose tasks can be cut alike.
#[derive(Clone)]
pub struct Bands {
    pub stages: Vec<Stage>,
    pub images: usize,
    /// The buffers of which a tile has its own part.
    tile_local: SmallVec<[usize; 8]>,
}

impl Bands {
    pub fn new(segment: &Segment) -> Option<Self> {
        let images = heights::count_images(segment.tasks)?;
        let stages = segment.tasks.iter().zip(heights::count_rows(segment.tasks, images)?);
        let stages = stages.map(|(task, heights)| Stage::new(task, images, heights));
        let stages: Vec<_> = stages.collect::<Option<_>>()?;

        let mut passed = SmallVec::<[(usize, usize); 8]>::new();
        for (place, role) in stages.iter().flat_map(Stage::operands) {
            let buffer = place.buffer;
            let is_possible = match role {
                Role::Whole | Role::Images => !segment.writes(buffer),
                // A sum is not there until all tiles have run, and is then added up as a whole.
                Role::Partial => {
                    !segment.reads(buffer) && place.layout.numel() == segment.elements(place)
                }
                // What is passed on must lie row after row, for all who use it.
                Role::Rows(rows) if segment.passes_on(buffer) => {
                    let known = passed.iter().find(|(known, _)| *known == buffer).copied();
                    passed.extend(known.is_none().then_some((buffer, rows.height)));
                    known.is_none_or(|(_, height)| height == rows.height)
                        && rows.follow_buffer(&place.layout, segment.elements(place))
                }
                Role::Rows(_) => true,
            };
            if !is_possible {
                return None;
            }
        }
        let tile_local =
            passed.iter().map(|&(buffer, _)| buffer).filter(|&x| segment.is_private(x)).collect();
        Some(Self { stages, images, tile_local })
    }

    pub fn is_tile_local(&self, buffer: usize) -> bool {
        self.tile_local.contains(&buffer)
    }

    /// Whether a result of the stage leaves the segment.
    fn owns(&self, stage: &Stage) -> bool {
        stage.task.outputs.iter().any(|output| !self.is_tile_local(output.buffer))
    }

    /// The most bands that an image can be cut into. Two tiles must never write the same row of a
    /// result that leaves the segment.
    pub fn most_bands(&self) -> usize {
        // The buffers of which a band needs other rows than its share.
        let (mut overlapping, mut most) = (SmallVec::<[usize; 8]>::new(), usize::MAX);
        for stage @ Stage { task, window, heights, .. } in self.stages.iter().rev() {
            let overlaps = overlapping.iter().any(|&buffer| task.writes(buffer));
            if (overlaps && self.owns(stage)) || window.is_some_and(|own| !own.takes_bands()) {
                return 1;
            }
            most = most.min(heights[OWN]);
            let slides = window.is_some_and(|own| own.slides());
            let count = if overlaps { task.inputs.len() } else { usize::from(slides) };
            overlapping.extend(task.inputs[..count].iter().map(|input| input.buffer));
        }
        most
    }

    /// What each stage reads and computes for one of so many bands.
    pub fn spans(&self, band: usize, bands: usize) -> Spans {
        let whole = |stage: &Stage| stage.heights.map(|height| 0..height);
        let mut spans: Spans = self.stages.iter().map(whole).collect();
        if bands == 1 {
            return spans;
        }
        // The rows of each buffer that the later stages read.
        let mut needs = SmallVec::<[(usize, Range<usize>); 16]>::new();
        for (stage, span) in self.stages.iter().zip(&mut spans).rev() {
            let needed = needs.iter().filter(|(buffer, _)| stage.task.writes(*buffer));
            let rows = match needed.map(|(_, rows)| rows.clone()).reduce(hull) {
                Some(rows) if !self.owns(stage) => rows,
                _ => share(stage.heights[OWN], band, bands),
            };
            *span = [stage.window.map_or(rows.clone(), |window| window.source_of(&rows)), rows];
            for (index, input) in stage.task.inputs.iter().enumerate() {
                needs.push((input.buffer, span[side_of(index)].clone()));
            }
        }
        spans
    }
}

fn hull(a: Range<usize>, b: Range<usize>) -> Range<usize> {
    a.start.min(b.start)..a.end.max(b.end)
}
