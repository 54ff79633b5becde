//! Bands whose number is decided: what each tile holds, and what each task does in it.

use std::ops::Range;

use smallvec::SmallVec;

use super::heights::fixed_images;
use super::stage::{OWN, Role};
use super::{Bands, Spans, hull};
use crate::base::ConvAxis;
use crate::cpu::share;
use crate::plan::segment::Part;
use crate::plan::task::{Kernel, Place};

/// Some bytes of a buffer.
pub type Stretch = (usize, Range<usize>);

pub struct BandTiles {
    pub bands: Bands,
    /// How many groups the images form, and the spans of each band of a group.
    groups: usize,
    spans: Vec<Spans>,
}

impl BandTiles {
    /// Only a group of one image can have several bands.
    pub fn new(bands: Bands, [groups, count]: [usize; 2]) -> Self {
        assert!(count <= bands.most_bands() && (count == 1 || groups == bands.images));
        Self { spans: (0..count).map(|band| bands.spans(band, count)).collect(), bands, groups }
    }

    pub fn count(&self) -> usize {
        self.groups * self.spans.len()
    }

    /// Its images, and its band.
    fn locate(&self, tile: usize) -> (Range<usize>, usize) {
        (share(self.bands.images, tile / self.spans.len(), self.groups), tile % self.spans.len())
    }

    /// The rows of a tile-local buffer that a band has, and the rows of an image.
    fn held(&self, buffer: usize, band: usize) -> (Range<usize>, usize) {
        let stages = self.bands.stages.iter().zip(&self.spans[band]);
        let writers = stages.filter(|(stage, _)| stage.task.writes(buffer));
        let written = writers.map(|(stage, span)| (span[OWN].clone(), stage.heights[OWN]));
        written.reduce(|a, b| (hull(a.0, b.0), a.1)).expect("a tile_local buffer has a writer")
    }

    /// Of a tile-local buffer of so many bytes, the most that a tile has.
    pub fn held_bytes(&self, buffer: usize, bytes: usize) -> usize {
        let images = self.bands.images;
        let of_band = |band| {
            let (rows, height) = self.held(buffer, band);
            bytes / (images * height) * rows.len() * images.div_ceil(self.groups)
        };
        (0..self.spans.len()).map(of_band).max().unwrap_or(0)
    }

    /// How many terms each result of a partial sum has. Sums by image are cut only by bands.
    pub fn terms(&self, stage: usize) -> usize {
        if self.sums_by_image(stage) { self.spans.len() } else { self.count() }
    }

    fn sums_by_image(&self, stage: usize) -> bool {
        let task = &self.bands.stages[stage].task;
        matches!(task.kernel, Kernel::Sums { .. }) && fixed_images(task).is_some()
    }

    /// The bytes of whole buffers that a tile reads or writes, without those that have wide gaps.
    pub fn memory_of(&self, tile: usize) -> Vec<Stretch> {
        let (images, band) = self.locate(tile);
        let (mut runs, mut seen) = (vec![], SmallVec::<[usize; 8]>::new());
        for (stage, span) in self.bands.stages.iter().zip(&self.spans[band]) {
            for (place @ &Place { buffer, dtype, .. }, rows) in stage.in_rows() {
                let is_repeated = place.distinct() < place.layout.numel();
                if is_repeated || self.bands.is_tile_local(buffer) || seen.contains(&buffer) {
                    continue;
                }
                seen.push(buffer);
                let layout = rows.cut(&place.layout, &images, &span[rows.side]);
                if layout.span() < 2 * layout.numel() {
                    runs.push((buffer, layout.offset * dtype.size()..layout.end() * dtype.size()));
                }
            }
        }
        runs
    }

    /// The terms of a partial sum follow each other, each as long as the sum's buffer.
    pub fn part(&self, index: usize, tile: usize, elements: impl Fn(&Place) -> usize) -> Part {
        let (images, band) = self.locate(tile);
        let (stage, span) = (&self.bands.stages[index], &self.spans[band][index]);
        let mut part = Part::whole(&stage.task);
        for (Place { layout, .. }, (whole, role)) in part.places.iter_mut().zip(stage.operands()) {
            match role {
                Role::Whole => {}
                Role::Images => *layout = layout.slice(0, images.start, images.len(), 1),
                Role::Partial if self.sums_by_image(index) => {
                    *layout = layout.slice(0, images.start, images.len(), 1);
                    layout.offset += band * elements(whole);
                }
                Role::Partial => layout.offset += tile * elements(whole),
                Role::Rows(rows) => {
                    *layout = rows.cut(layout, &images, &span[rows.side]);
                    if self.bands.is_tile_local(whole.buffer) {
                        let (held, _) = self.held(whole.buffer, band);
                        let first = images.start * rows.height + held.start;
                        layout.offset -= first * (elements(whole) / rows.count());
                    }
                }
            }
        }
        part.params = part.params.map(|params| match stage.window {
            Some(window) => window.between(params, images.len(), span),
            None => {
                let pixels = part.places[0].layout.shape[0];
                let line = ConvAxis { input: pixels, output: pixels, ..ConvAxis::UNIT };
                params.resized(1, 0, ConvAxis::UNIT).resized(1, 1, line)
            }
        });
        part
    }
}
