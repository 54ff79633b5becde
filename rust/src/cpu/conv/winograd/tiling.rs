//! Cuts a correlation into the tiles and kernel pieces that a pair of schemes can take.
//!
//! A kernel that is longer than its scheme, or strided, becomes several pieces, which act as more
//! input channels. A dilated one runs on interleaved tiles.

use std::ops::Range;

use super::scheme::{MAX_POINTS, Scheme};
use crate::cpu::conv::geometry::{Axis, Geometry};
use crate::cpu::simd::{Float, Ptr};

/// The addresses of a tile's points, row by row.
pub type Table<T> = [Ptr<T>; MAX_POINTS * MAX_POINTS];

#[derive(Clone, Copy, Debug)]
pub struct TiledAxis {
    pub axis: Axis,
    pub scheme: Scheme,
    /// The distance between a tile's outputs, and between a piece's slots.
    output_gap: usize,
    slot_gap: usize,
    pub tiles: usize,
}

impl TiledAxis {
    /// An axis of one tap has nothing to gain from a scheme.
    pub fn new(axis: &Axis, scheme: Scheme) -> Self {
        let scheme = if axis.taps == 1 { Scheme::PLAIN } else { scheme };
        let (output_gap, slot_gap) =
            if scheme == Scheme::PLAIN { (1, 1) } else { axis.interleaving() };
        let run = scheme.outputs * output_gap;
        let tiles = axis.outputs / run * output_gap + output_gap.min(axis.outputs % run);
        Self { axis: *axis, scheme, output_gap, slot_gap, tiles }
    }

    /// The first slot of each piece, and whether it is short of taps.
    pub fn pieces(&self) -> impl Iterator<Item = (usize, bool)> + Clone + use<> {
        let (taps, gap, len) = (self.axis.taps, self.slot_gap, self.scheme.taps);
        let firsts = (0..gap.min(taps)).flat_map(move |phase| (phase..taps).step_by(gap * len));
        firsts.map(move |first| (first, first + (len - 1) * gap >= taps))
    }

    fn first_output(&self, tile: usize) -> usize {
        match self.output_gap {
            1 => tile * self.scheme.outputs,
            gap => tile / gap * gap * self.scheme.outputs + tile % gap,
        }
    }

    /// `step` times the source position of each point, unless it is padding. What lies past the
    /// last window counts as padding too, so that its size cannot add to the error.
    #[inline]
    fn inputs(
        &self,
        tile: usize,
        slot: usize,
        len: usize,
        step: usize,
    ) -> [Option<usize>; MAX_POINTS] {
        let axis = &self.axis;
        let end =
            (axis.position(axis.outputs - 1, axis.taps - 1) + 1).clamp(0, len as isize) as usize;
        let mut position = axis.position(self.first_output(tile), slot) as usize;
        [(); MAX_POINTS].map(|()| {
            let offset = (position < end).then(|| position * step);
            position = position.wrapping_add(self.output_gap * axis.stride);
            offset
        })
    }

    /// `step` times each output of a tile, unless it lies past the end.
    #[inline]
    fn outputs(&self, tile: usize, step: usize) -> [Option<usize>; MAX_POINTS] {
        let first = self.first_output(tile);
        std::array::from_fn(|i| {
            let output = first + i * self.output_gap;
            (output < self.axis.outputs).then(|| output * step)
        })
    }

    /// The slots of a piece, unless they lie past the kernel's end.
    fn slots(&self, first: usize) -> [Option<usize>; MAX_POINTS] {
        std::array::from_fn(|i| {
            Some(first + i * self.slot_gap).filter(|&slot| slot < self.axis.taps)
        })
    }
}

/// A part of the kernel that the schemes take at once.
#[derive(Clone, Copy, Debug)]
pub struct Piece {
    slots: [usize; 2],
    /// Whether it lacks the last tap of a scheme. Its weight at that axis's last point, infinity,
    /// is then zero, and the product is left out.
    short: [bool; 2],
}

impl Piece {
    /// Whether it contributes at a point, given on which axes that is the last.
    pub fn reaches(&self, last: [bool; 2]) -> bool {
        !(self.short[0] && last[0] || self.short[1] && last[1])
    }
}

/// An image, and the number of a tile down and across it.
pub type Tile = [usize; 3];

pub struct Tiling<'a> {
    geometry: &'a Geometry,
    pub axes: [TiledAxis; 2],
    /// The first piece reaches every point.
    pub pieces: Vec<Piece>,
    pub tiles: usize,
    pub points: usize,
}

impl<'a> Tiling<'a> {
    pub fn new(geometry: &'a Geometry, axes: [&Axis; 2], schemes: [Scheme; 2]) -> Self {
        let [y, x] = [0, 1].map(|index| TiledAxis::new(axes[index], schemes[index]));
        let piece =
            |(row, low), (column, narrow)| Piece { slots: [row, column], short: [low, narrow] };
        let mut pieces: Vec<_> =
            y.pieces().flat_map(|a| x.pieces().map(move |b| piece(a, b))).collect();
        pieces.sort_by_key(|piece| piece.short);
        pieces[0].short = [false; 2];
        let (tiles, points) =
            (geometry.batch * y.tiles * x.tiles, y.scheme.points() * x.scheme.points());
        Self { geometry, axes: [y, x], pieces, tiles, points }
    }

    /// On which axes a point is the last.
    pub fn is_last(&self, point: usize) -> [bool; 2] {
        let across = self.axes[1].scheme.points();
        [point + across >= self.points, (point + 1).is_multiple_of(across)]
    }

    pub fn tiles_in(&self, range: Range<usize>) -> impl Iterator<Item = Tile> + use<> {
        let [down, across] = self.axes.map(|axis| axis.tiles);
        let first =
            [range.start / across / down, range.start / across % down, range.start % across];
        let next = move |&[n, i, j]: &Tile| {
            Some(match (i + 1 < down, j + 1 < across) {
                (_, true) => [n, i, j + 1],
                (true, false) => [n, i + 1, 0],
                (false, false) => [n + 1, 0, 0],
            })
        };
        std::iter::successors(Some(first), next).take(range.len())
    }

    /// Lists the pixels of the source that a piece reads for a tile, with `zeros` for padding.
    pub fn list_inputs<T: Float>(
        &self,
        [n, i, j]: Tile,
        piece: &Piece,
        [source, zeros]: [Ptr<T>; 2],
        table: &mut Table<T>,
    ) {
        let ([y, x], image) = (&self.axes, &self.geometry.source);
        let steps = image.steps();
        let rows = y.inputs(i, piece.slots[0], image.size[0], steps[1]);
        let columns = x.inputs(j, piece.slots[1], image.size[1], steps[2]);
        let (rows, columns) = (&rows[..y.scheme.points()], &columns[..x.scheme.points()]);
        fill(table, source + n * steps[0], rows, columns, zeros);
    }

    /// Lists a tile's pixels of the target, with `spare` for those past the edge.
    pub fn list_outputs<T: Float>(
        &self,
        [n, i, j]: Tile,
        [target, spare]: [Ptr<T>; 2],
        table: &mut Table<T>,
    ) {
        let [y, x] = &self.axes;
        let (first, steps) = self.geometry.placement([&y.axis, &x.axis]);
        let (rows, columns) = (y.outputs(i, steps[1]), x.outputs(j, steps[2]));
        let (rows, columns) = (&rows[..y.scheme.outputs], &columns[..x.scheme.outputs]);
        fill(table, target + first + n * steps[0], rows, columns, spare);
    }

    /// Lists the taps of a piece, `step` apart from the kernel's first, with `spare` for those that
    /// it lacks.
    pub fn list_taps<T: Float>(
        &self,
        piece: &Piece,
        [first, spare]: [Ptr<T>; 2],
        step: usize,
        table: &mut Table<T>,
    ) {
        let [y, x] = &self.axes;
        let offsets = |axis: &TiledAxis, first, step| {
            axis.slots(first).map(|slot| slot.map(|slot| axis.axis.tap_in(slot) * step))
        };
        let rows = offsets(y, piece.slots[0], self.geometry.kernel[1] * step);
        let columns = offsets(x, piece.slots[1], step);
        fill(table, first, &rows[..y.scheme.taps], &columns[..x.scheme.taps], spare);
    }

    /// Elements from a tile's pixels to those of the next, in the source and in the target.
    pub fn ahead(&self) -> [usize; 2] {
        let x = &self.axes[1];
        let outputs = if x.output_gap == 1 { x.scheme.outputs } else { 1 };
        let Geometry { source, target, .. } = self.geometry;
        [outputs * x.axis.stride * source.channels, outputs * x.axis.output_step * target.channels]
    }
}

#[inline(always)]
fn fill<T: Float>(
    table: &mut Table<T>,
    first: Ptr<T>,
    rows: &[Option<usize>],
    columns: &[Option<usize>],
    otherwise: Ptr<T>,
) {
    for (line, row) in table.chunks_mut(columns.len()).zip(rows) {
        for (entry, column) in line.iter_mut().zip(columns) {
            *entry = row.zip(*column).map_or(otherwise, |(row, column)| first + (row + column));
        }
    }
}
