//! Runs a chain of formulas on one tile after the other, so that the values in between stay in the
//! first-level cache.
#![allow(unsafe_code)]

use std::array::from_fn;
use std::mem::MaybeUninit;

use smallvec::SmallVec;

use super::composites::{Composite, MOST_OPERANDS};
use super::formulas::{Grid, Kernel};
use super::lookahead::Lookahead;
use super::tile::{Extent, Tile, transfer};
use super::tiling::{Direction, StagedInput, Tiling};
use super::{Cpu, waves};
use crate::backend::{Chain, Constant, Source, Term, View, ViewMut};
use crate::base::{DType, Result};

const SOURCES: usize = Chain::MOST_SOURCES;
/// The sources come first, and then the results of links.
const SLOTS: usize = SOURCES + Chain::MOST_LINKS;
/// The elements of all stages together.
const ROOM: usize = 16 << 10;
/// The most elements of a tile, and about those of each row that a kernel sees.
const TILE: usize = 3072;
const ROW: usize = 256;
/// Keeps neighbouring stages out of each other's cache sets.
const SPARE: usize = 16;
/// A value that the threads have made between them is best read by the same threads, so they share
/// less work than is otherwise worth it.
const EAGERNESS: usize = 4;

#[repr(align(64))]
struct Stages(MaybeUninit<[f32; ROOM]>);

#[derive(Clone, Copy)]
enum Loop {
    Link(Kernel<f32>),
    Composite(&'static Composite),
}

struct Instruction {
    kernel: Loop,
    weight: usize,
    /// The slots that it reads, and the one that it writes.
    operands: [u8; MOST_OPERANDS],
    result: usize,
}

type Program = SmallVec<[Instruction; 8]>;

/// Fills the program, and gives the number of slots. A result takes the slot of one that is no longer needed.
fn assemble(chain: &Chain, inputs: usize, numbers: &[Constant], program: &mut Program) -> usize {
    let (mut slots, mut free) = (inputs + numbers.len(), SmallVec::<[usize; 4]>::new());
    let (mut results, mut start) = ([0; Chain::MOST_LINKS], 0);
    while start < chain.links.len() {
        let composite = Composite::at(chain, start);
        let end = start + composite.map_or(1, Composite::links);
        let (own, later) = (&chain.links[start..end], &chain.links[end..]);
        let (result, mut operands) = (free.pop().unwrap_or(slots), [0; MOST_OPERANDS]);
        let is_given = |term: &&Term| !matches!(term, Term::Link(link) if *link >= start);
        let terms = own.iter().flat_map(|link| &link.terms).filter(is_given);
        for (term, operand) in terms.zip(&mut operands) {
            let slot = match term {
                Term::Input(input) => *input,
                Term::Number(number) => {
                    inputs + numbers.iter().take_while(|n| *n != number).count()
                }
                Term::Link(earlier) => results[*earlier],
            };
            let is_read_later = || later.iter().any(|link| link.terms.contains(term));
            if matches!(term, Term::Link(_)) && !is_read_later() && !free.contains(&slot) {
                free.push(slot);
            }
            *operand = slot as u8;
        }
        program.push(Instruction {
            kernel: composite.map_or_else(|| Loop::Link(waves::kernel(own[0].op)), Loop::Composite),
            weight: own.iter().map(|link| link.op.weight()).sum(),
            operands,
            result,
        });
        (slots, results[end - 1], start) = (slots.max(result + 1), result, end);
    }
    slots
}

/// Shapes the tiles, and returns how many of their rows a kernel takes as one. Operands that are the
/// same for all rows then need only so many copies, and stay in the cache beside the others.
fn shape<const N: usize>(tiling: &mut Tiling<N>, len: usize) -> usize {
    let (rows, columns) = (tiling.rows, tiling.columns);
    if rows.size == 1 || columns.strides.iter().any(|&stride| stride > 1) {
        return 1;
    }
    let has_gaps = rows.strides.iter().any(|&stride| stride > columns.size);
    let to_fill = |unit: usize| unit >> columns.size.trailing_zeros().min(unit.ilog2());
    let least = [64, 16].map(to_fill).into_iter().find(|count| count * columns.size <= 2 * ROW);
    let (width, joined) = match least {
        Some(least) if !has_gaps || columns.size < 32 => {
            (columns.size, least * (ROW / (least * columns.size)).max(1))
        }
        _ => (columns.size.div_ceil(columns.size.div_ceil(2 * ROW)).next_multiple_of(64), 1),
    };
    let width = width.min(columns.size);
    tiling.tile = Extent { rows: rows.size.min(len / (joined * width) * joined), columns: width };
    joined
}

/// The direction in which tiles can merge, because each view is used in place, or is the same in all
/// the [`Rows`] that a kernel sees.
fn merging<const N: usize>(tiling: &Tiling<N>, joined: usize) -> Option<Direction> {
    let (rows, columns) = (tiling.rows, tiling.columns);
    let mut strides = rows.strides.into_iter().zip(columns.strides);
    if rows.size == 1 {
        return strides.all(|(_, across)| across <= 1).then_some(Direction::Across);
    }
    let is_in_place = |down, across| across == 1 && (joined == 1 || down == columns.size);
    let fits = |(down, across)| down == 0 || is_in_place(down, across);
    (tiling.tile.columns == columns.size && strides.all(fits)).then_some(Direction::Down)
}

impl Cpu {
    /// Applies a chain to float32 views of the output's shape, with any strides. The bits are those
    /// that its links would give one by one.
    pub fn chain(&self, chain: &Chain, inputs: &[View], output: ViewMut) -> Result<()> {
        if chain.links.is_empty() {
            let input = [Source::View(inputs[0])];
            // SAFETY: the tiles lie within the views, of which the output is ours alone.
            unsafe { Tiling::new(&output, &input, DType::F32, &mut [0], 2 * TILE).copy(EAGERNESS) };
            return Ok(());
        }
        let (numbers, mut program) = (chain.numbers(), Program::new());
        let slots = assemble(chain, inputs.len(), &numbers, &mut program);
        let mut sources = SmallVec::<[_; SOURCES]>::new();
        inputs.iter().for_each(|input| sources.push(Source::View(*input)));
        numbers.iter().for_each(|number| sources.push(Source::Scalar(number.0.into())));
        assert!(sources.len() <= SOURCES && slots <= SLOTS);
        // Setting up takes time for every view that there is room for, and most chains have few.
        let run = match sources.len() {
            0..=2 => run::<3>,
            3..=5 => run::<6>,
            _ => run::<{ SOURCES + 1 }>,
        };
        run(&program, ((ROOM / slots - SPARE) / ROW * ROW).min(TILE), &sources, output);
        Ok(())
    }
}

/// With stages of `len` elements, for fewer than `N` sources.
fn run<const N: usize>(program: &[Instruction], len: usize, sources: &[Source], output: ViewMut) {
    let mut constants = [0; N];
    let mut tiling = Tiling::<N>::new(&output, sources, DType::F32, &mut constants, len);
    let joined = shape(&mut tiling, len);
    let direction = merging(&tiling, joined);
    let weight: usize = program.iter().map(|instruction| instruction.weight).sum();
    tiling.share(EAGERNESS * weight, &|range| {
        let mut room = Stages(MaybeUninit::uninit());
        let mut runner = Runner::<N>::new(program, &mut room, len);
        tiling.for_each_merged(range, direction, |mut tiles, extent| {
            let tiles = &mut tiles[..=sources.len()];
            let (mut rows, mut rest) = Rows::split(extent, joined);
            // A loop, so that the large `run` is inlined only once.
            loop {
                // SAFETY: the tiles lie within the views, and each goes to one task. Each slot in use
                // has a stage of `len` elements.
                unsafe { runner.run(tiles, rows) };
                let Some(next) = rest.take() else { break };
                tiles.iter_mut().for_each(|tile| *tile = rows.after(*tile));
                rows = next;
            }
        });
    });
}

/// One thread's stages for a program.
struct Runner<'a, const N: usize> {
    program: &'a [Instruction],
    /// The first stage, and the elements of each.
    first: *mut f32,
    len: usize,
    sources: [StagedInput; N],
    ahead: Lookahead,
}

impl<'a, const N: usize> Runner<'a, N> {
    #[inline(always)]
    fn new(program: &'a [Instruction], room: &'a mut Stages, len: usize) -> Self {
        let first = room.0.as_mut_ptr().cast::<f32>();
        let source = |slot| StagedInput::new(first.wrapping_add(slot * (len + SPARE)).cast());
        Self { program, first, len, sources: from_fn(source), ahead: Lookahead::new() }
    }

    /// Computes the first tile from the others, as many rows at a time as fill a stage.
    ///
    /// # Safety
    /// The first tile must be writable and the others readable, with the same strides on every call.
    /// Each slot must have a stage.
    #[inline(always)]
    unsafe fn run(&mut self, tiles: &[Tile], rows: Rows) {
        let (output, inputs) = (tiles[0], &tiles[1..]);
        let mut sources = [(self.first, 0); N];
        for ((source, staged), &tile) in sources.iter_mut().zip(&mut self.sources).zip(inputs) {
            // SAFETY: the caller's promise.
            *source = unsafe { rows.read(tile, staged, self.len) };
        }
        let stage = |slot: usize| (self.first.wrapping_add(slot * (self.len + SPARE)), rows.len);
        let (direct, at_once) = (rows.in_place(output), self.len / rows.len);
        assert!(direct.is_some() || rows.count <= at_once);
        let mut done = 0;
        while done < rows.count {
            let count = at_once.min(rows.count - done);
            let onward = |(first, step): (*mut f32, usize)| (first.wrapping_add(done * step), step);
            let operand = |slot: usize| {
                let (first, step) =
                    if slot < inputs.len() { onward(sources[slot]) } else { stage(slot) };
                (first.cast_const(), step)
            };
            for (index, instruction) in self.program.iter().enumerate() {
                let last = direct.filter(|_| index + 1 == self.program.len());
                let output = last.map_or(stage(instruction.result), onward);
                let input = |place: usize| operand(instruction.operands[place].into());
                self.ahead.fetch(count * rows.len * instruction.weight / 4);
                let (rows, columns) = (count, rows.len);
                // SAFETY: the rows lie in the tiles or fit a stage, and no instruction writes a stage
                // that it reads.
                unsafe {
                    match instruction.kernel {
                        Loop::Link(kernel) => {
                            kernel(&Grid { inputs: from_fn(input), output, rows, columns })
                        }
                        Loop::Composite(own) => {
                            (own.kernel)(&Grid { inputs: from_fn(input), output, rows, columns })
                        }
                    }
                }
            }
            done += count;
        }
        if direct.is_none() {
            let results = stage(self.program[self.program.len() - 1].result).0.cast();
            // SAFETY: the stage holds the whole tile.
            unsafe {
                transfer(Tile::dense(results, DType::F32, rows.tile.columns), output, rows.tile)
            };
        }
    }
}

/// A tile as the kernels see it.
#[derive(Clone, Copy)]
struct Rows {
    tile: Extent,
    /// The part of the tile that one row is.
    each: Extent,
    count: usize,
    len: usize,
}

impl Rows {
    #[inline(always)]
    fn new(tile: Extent, each: Extent) -> Self {
        Self { tile, each, count: tile.len() / each.len(), len: each.len() }
    }

    /// As much of a tile as makes rows of the usual length, and then what is left as one row.
    #[inline(always)]
    fn split(tile: Extent, joined: usize) -> (Self, Option<Self>) {
        let [each, whole, rest] =
            match tile {
                Extent { rows: 1, columns } => [ROW, columns / ROW * ROW, columns % ROW]
                    .map(|columns| Extent { columns, ..tile }),
                Extent { rows, .. } => [joined, rows / joined * joined, rows % joined]
                    .map(|rows| Extent { rows, ..tile }),
            };
        match whole.len() {
            0 => (Self::new(rest, rest), None),
            _ => (Self::new(whole, each), (rest.len() > 0).then(|| Self::new(rest, rest))),
        }
    }

    /// Where the rest of the tile starts.
    #[inline(always)]
    fn after(&self, at: Tile) -> Tile {
        let Extent { rows, columns } = self.tile;
        at.shifted(if rows == 1 { columns * at.column_stride } else { rows * at.row_stride })
    }

    /// The first row of an operand and the step to the next, if it needs no copy.
    #[inline(always)]
    fn in_place(&self, at: Tile) -> Option<(*mut f32, usize)> {
        let step = if self.tile.rows == 1 { self.len } else { self.each.rows * at.row_stride };
        at.is_dense(self.each).then_some((at.address.cast(), step))
    }

    /// # Safety
    /// As for `StagedInput::read`, whose stage has `room` for so many elements.
    #[inline(always)]
    unsafe fn read(&self, at: Tile, operand: &mut StagedInput, room: usize) -> (*mut f32, usize) {
        self.in_place(at).unwrap_or_else(|| {
            let repeats =
                if self.tile.rows == 1 { at.column_stride == 0 } else { at.row_stride == 0 };
            let (extent, step) = if repeats { (self.each, 0) } else { (self.tile, self.len) };
            assert!(extent.len() <= room);
            // SAFETY: the caller's promise.
            (unsafe { operand.read::<f32>(at, extent, false) }.as_ptr().cast_mut(), step)
        })
    }
}
