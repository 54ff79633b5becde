//! The tables in which a line finds the pixels that it reads.

use smallvec::SmallVec;

use super::line::{RUN_TAPS, Run};
use super::ring::{Ring, RingSize};
use super::walk::Walk;
use crate::cpu::conv::geometry::{Axis, Geometry, inside};
use crate::cpu::conv::job::Job;
use crate::cpu::gemm::even_blocks;
use crate::cpu::simd::{Float, Ptr};

/// The entries by which the tables can move on together, before they are listed anew.
const SLACK: usize = 768;

/// Source positions that slide past some taps: output `o` starts at the `o`-th of them.
struct Strand {
    /// The slots of its first tap.
    slots: [usize; 2],
    /// Where its positions start in a line's table, and how many it has beyond one per output.
    first: usize,
    extra: usize,
}

pub struct Correlation<'a> {
    pub axes: [&'a Axis; 2],
    strands: SmallVec<[Strand; 8]>,
    pub runs: SmallVec<[Run; 16]>,
    table_len: usize,
    /// The entries that the next row of outputs no longer needs, if it needs the others.
    advance: Option<usize>,
}

impl<'a> Correlation<'a> {
    pub fn new(
        geometry: &Geometry,
        axes @ [y, x]: [&'a Axis; 2],
        row_len: usize,
        walk: Walk,
    ) -> Self {
        let gap = match x.interleaving() {
            (1, gap) => gap,
            _ => x.taps,
        };
        let (mut strands, mut runs, mut first) = (SmallVec::new(), SmallVec::new(), 0);
        for row in 0..y.taps {
            for phase in 0..gap.min(x.taps) {
                let taps = (x.taps - phase).div_ceil(gap);
                for input in 0..geometry.inputs {
                    runs.extend(even_blocks(taps, RUN_TAPS).map(|run| {
                        let tap = |t: usize| {
                            geometry
                                .tap_in(axes, [row, phase + (run.start + t).min(taps - 1) * gap])
                        };
                        let weights =
                            std::array::from_fn(|t| (tap(t) * geometry.inputs + input) * row_len);
                        Run { first: first + run.start, taps: run.len(), weights, input }
                    }));
                }
                strands.push(Strand { slots: [row, phase], first, extra: taps - 1 });
                first += walk.covered(x.outputs.min(walk.segment)) + taps - 1;
            }
        }
        let advance = (y.dilation == 1 && y.stride < y.taps).then(|| first / y.taps * y.stride);
        Self { axes, strands, runs, table_len: first, advance }
    }
}

/// One correlation's table, which moves through its room with the rows of outputs.
struct Table<'a, T> {
    room: &'a mut [Ptr<T>],
    start: usize,
    /// The image, row and column of the line after the one that it lists.
    below: Option<[usize; 3]>,
}

pub struct Sources<'a, T> {
    job: &'a Job<'a, T>,
    walk: Walk,
    /// What a pixel of padding points at.
    zeros: Ptr<T>,
    ring: Option<Ring<'a, T>>,
    tables: SmallVec<[Table<'a, T>; 4]>,
}

impl<'a, T: Float> Sources<'a, T> {
    /// The elements of scratch memory for the zeros, the tables and the ring.
    pub fn lens(job: &Job<T>, correlations: &[Correlation], ring: Option<RingSize>) -> [usize; 3] {
        let entries = correlations.iter().map(|own| own.table_len).sum::<usize>() + SLACK;
        let tables = entries * size_of::<Ptr<T>>().div_ceil(size_of::<T>());
        let [zeros, tables] =
            [job.geometry.source.channels, tables].map(|len| len.next_multiple_of(T::LINE));
        [zeros, tables, ring.map_or(0, |size| size.elements())]
    }

    #[inline(always)]
    pub fn new(
        job: &'a Job<T>,
        correlations: &[Correlation],
        (walk, ring): (Walk, Option<RingSize>),
        scratch: &'a mut [T],
    ) -> Self {
        let [zeros, tables, _] = Self::lens(job, correlations, ring);
        let (zeros, scratch) = scratch.split_at_mut(zeros);
        zeros.fill(T::ZERO);
        let (entries, copies) = scratch.split_at_mut(tables);
        // SAFETY: any bits are an address.
        let (_, mut entries, _) = unsafe { entries.align_to_mut() };
        let mut tables = SmallVec::new();
        for correlation in correlations {
            let len = correlation.table_len + SLACK / correlations.len();
            let room = entries.split_off_mut(..len).expect("scratch memory is aligned");
            tables.push(Table { room, start: 0, below: None });
        }
        let ring = ring.map(|size| Ring::new(job, size, copies));
        Self { job, walk, zeros: Ptr::to(zeros), ring, tables }
    }

    /// The table for `count` outputs from an image, row and column on, of the correlation with this index.
    #[inline(always)]
    pub fn of_line(
        &mut self,
        (index, correlation): (usize, &Correlation),
        [image, row, column]: [usize; 3],
        count: usize,
    ) -> &[Ptr<T>] {
        let (table, len) = (&mut self.tables[index], correlation.table_len);
        // Compared as a whole, the array would be read back in one load, which waits for all stores.
        let is_below = |[i, r, c]: [usize; 3]| (i ^ image) | (r ^ row) | (c ^ column) == 0;
        let follows = table.below.replace([image, row + 1, column]).is_some_and(is_below)
            && self.ring.is_none();
        let advance =
            correlation.advance.filter(|by| follows && table.start + by + len <= table.room.len());
        table.start = advance.map_or(0, |by| table.start + by);
        let (entries, known) =
            (&mut table.room[table.start..][..len], advance.map_or(0, |by| len - by));

        let ([y, x], source) = (correlation.axes, &self.job.geometry.source);
        let (steps, covered) = (source.steps(), self.walk.covered(count));
        let missing = correlation.strands.iter().rev().take_while(|strand| strand.first >= known);
        for &Strand { slots, first, extra } in missing {
            let entries = &mut entries[first..first + covered + extra];
            let (row, left) = (y.position(row, slots[0]) as usize, x.position(column, slots[1]));
            let live = inside(left, x.stride, count + extra, source.size[1]);
            if row >= source.size[0] || live.is_empty() {
                entries.fill(self.zeros);
                continue;
            }
            entries[..live.start].fill(self.zeros);
            entries[live.end..].fill(self.zeros);
            let column = left.wrapping_add_unsigned(live.start * x.stride) as usize;
            let pixel = self.job.source + image * steps[0] + row * steps[1] + column * steps[2];
            list_pixels(pixel, x.stride * steps[2], &mut entries[live.clone()]);
            if let Some(ring) = &mut self.ring {
                // SAFETY: the live entries lie inside the image.
                unsafe { ring.redirect(&mut entries[live], [row, column], x.stride) };
            }
        }
        entries
    }
}

/// In fours, which take half the instructions.
fn list_pixels<T: Float>(mut pixel: Ptr<T>, step: usize, entries: &mut [Ptr<T>]) {
    let (fours, rest) = entries.as_chunks_mut::<4>();
    for four in fours {
        (*four, pixel) = (std::array::from_fn(|index| pixel + index * step), pixel + 4 * step);
    }
    for entry in rest {
        (*entry, pixel) = (pixel, pixel + step);
    }
}
