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

    /// The source positions that count. What lies past the last window is treated as padding, so
    /// that its size cannot add to the error.
    fn used(&self, len: usize) -> usize {
        (self.axis.position(self.axis.outputs - 1, self.axis.taps - 1) + 1).clamp(0, len as isize)
            as usize
    }

    fn point_gap(&self) -> usize {
        self.output_gap * self.axis.stride
    }

    /// The source position of a tile's first point, unless any of its points is padding.
    #[inline]
    fn inner_input(&self, tile: usize, slot: usize, len: usize) -> Option<usize> {
        let first = usize::try_from(self.axis.position(self.first_output(tile), slot)).ok()?;
        let reach = (self.scheme.points() - 1).saturating_mul(self.point_gap());
        (first.saturating_add(reach) < self.used(len)).then_some(first)
    }

    /// A tile's first output, unless any lies past the end.
    #[inline]
    fn inner_output(&self, tile: usize) -> Option<usize> {
        let first = self.first_output(tile);
        (first + (self.scheme.outputs - 1) * self.output_gap < self.axis.outputs).then_some(first)
    }

    /// `step` times the source position of each point, unless it is padding.
    #[inline]
    fn inputs(
        &self,
        tile: usize,
        slot: usize,
        len: usize,
        step: usize,
    ) -> [Option<usize>; MAX_POINTS] {
        let (end, mut position) =
            (self.used(len), self.axis.position(self.first_output(tile), slot) as usize);
        [(); MAX_POINTS].map(|()| {
            let offset = (position < end).then(|| position * step);
            position = position.wrapping_add(self.point_gap());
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

    /// For the pixels of the source that a piece reads; `zeros` stands in for padding.
    pub fn input_pixels<T: Float>(&self, source: Ptr<T>, zeros: Ptr<T>) -> Pixels<T> {
        let ([y, x], [_, row, pixel]) = (&self.axes, self.geometry.source.steps());
        let steps = [y.point_gap().wrapping_mul(row), x.point_gap().wrapping_mul(pixel)];
        Pixels::new(source, [y.scheme.points(), x.scheme.points()], steps, zeros)
    }

    /// For a tile's pixels of the target; `spare` stands in for those past the edge.
    pub fn output_pixels<T: Float>(&self, target: Ptr<T>, spare: Ptr<T>) -> Pixels<T> {
        let [y, x] = &self.axes;
        let (first, [_, row, pixel]) = self.geometry.placement([&y.axis, &x.axis]);
        let steps = [y.output_gap.wrapping_mul(row), x.output_gap.wrapping_mul(pixel)];
        Pixels::new(target + first, [y.scheme.outputs, x.scheme.outputs], steps, spare)
    }

    /// The pixels that a piece reads for a tile, as a table and an offset for all of its entries.
    #[inline]
    pub fn inputs<'p, T: Float>(
        &self,
        [n, i, j]: Tile,
        piece: &Piece,
        pixels: &'p mut Pixels<T>,
    ) -> (&'p Table<T>, usize) {
        let ([y, x], [height, width]) = (&self.axes, self.geometry.source.size);
        let ([top, left], steps) = (piece.slots, self.geometry.source.steps());
        if let Some((row, column)) =
            y.inner_input(i, top, height).zip(x.inner_input(j, left, width))
        {
            return (&pixels.inner, n * steps[0] + row * steps[1] + column * steps[2]);
        }
        pixels.at_edge(
            n * steps[0],
            y.inputs(i, top, height, steps[1]),
            x.inputs(j, left, width, steps[2]),
        )
    }

    /// Like `inputs`, for the target.
    #[inline]
    pub fn outputs<'p, T: Float>(
        &self,
        [n, i, j]: Tile,
        pixels: &'p mut Pixels<T>,
    ) -> (&'p Table<T>, usize) {
        let [y, x] = &self.axes;
        let (_, steps) = self.geometry.placement([&y.axis, &x.axis]);
        if let Some((row, column)) = y.inner_output(i).zip(x.inner_output(j)) {
            return (&pixels.inner, n * steps[0] + row * steps[1] + column * steps[2]);
        }
        pixels.at_edge(n * steps[0], y.outputs(i, steps[1]), x.outputs(j, steps[2]))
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
        [outputs * x.axis.stride * source.step, outputs * x.axis.output_step * target.step]
    }
}

/// Tables of an image's pixels. All tiles that stay inside the image share one.
pub struct Pixels<T> {
    first: Ptr<T>,
    size: [usize; 2],
    otherwise: Ptr<T>,
    inner: Table<T>,
    edge: Table<T>,
}

impl<T: Float> Pixels<T> {
    fn new(first: Ptr<T>, size: [usize; 2], steps: [usize; 2], otherwise: Ptr<T>) -> Self {
        let mut inner = [first; _];
        for (i, row) in inner.chunks_mut(size[1]).take(size[0]).enumerate() {
            for (j, entry) in row.iter_mut().enumerate() {
                // A pattern that overflows fits no image, and is never used.
                *entry = first + i.wrapping_mul(steps[0]) + j.wrapping_mul(steps[1]);
            }
        }
        Self { first, size, otherwise, inner, edge: inner }
    }

    fn at_edge(
        &mut self,
        image: usize,
        rows: [Option<usize>; MAX_POINTS],
        columns: [Option<usize>; MAX_POINTS],
    ) -> (&Table<T>, usize) {
        fill(
            &mut self.edge,
            self.first + image,
            &rows[..self.size[0]],
            &columns[..self.size[1]],
            self.otherwise,
        );
        (&self.edge, 0)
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
            *entry = match (row, column) {
                (Some(row), Some(column)) => first + (row + column),
                _ => otherwise,
            };
        }
    }
}
