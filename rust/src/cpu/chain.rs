//! Runs a chain of formulas on one tile after the other, so that the values in between stay in the
//! first-level cache.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;

use smallvec::SmallVec;

use super::formulas::{Grid, Kernel, MAX_INPUTS};
use super::lookahead::Lookahead;
use super::tile::{Extent, Tile, transfer};
use super::tiling::{StagedInput, Tiling};
use super::{Cpu, waves};
use crate::backend::{Chain, Source, Term, View, ViewMut};
use crate::base::{CollectFew, DType, Result};

const SOURCES: usize = Chain::MOST_SOURCES;
/// The sources come first, and then the results of links.
const SLOTS: usize = SOURCES + Chain::MOST_LINKS;
/// The elements of all stages together.
const ROOM: usize = 16 << 10;
/// The most elements of a tile, and about those of each row that a kernel sees.
const TILE: usize = 1536;
const ROW: usize = 256;
/// Keeps neighbouring stages out of each other's cache sets.
const SPARE: usize = 16;
/// A value that the threads have made between them is best read by the same threads, so they share
/// less work than is otherwise worth it.
const EAGERNESS: usize = 4;

#[repr(align(64))]
struct Stages(MaybeUninit<[f32; ROOM]>);

struct Instruction {
    kernel: Kernel<f32>,
    weight: usize,
    /// The slots that it reads, and the one that it writes.
    operands: [usize; MAX_INPUTS],
    result: usize,
}

/// Also gives the number of slots. A result takes the slot of one that is no longer needed.
fn assemble(chain: &Chain, inputs: usize) -> (SmallVec<[Instruction; 4]>, usize) {
    let numbers = chain.numbers();
    let (mut slots, mut free) = (inputs + numbers.len(), SmallVec::<[usize; 4]>::new());
    let mut program = SmallVec::<[Instruction; 4]>::new();
    for (index, link) in chain.links.iter().enumerate() {
        let slot = |term: &Term| match term {
            Term::Input(input) => *input,
            Term::Number(number) => inputs + numbers.iter().take_while(|n| *n != number).count(),
            Term::Link(earlier) => program[*earlier].result,
        };
        let operands = std::array::from_fn(|place| link.terms.get(place).map_or(0, slot));
        let result = free.pop().unwrap_or(slots);
        slots = slots.max(result + 1);
        for (term, slot) in link.terms.iter().zip(operands) {
            let is_read_later = chain.links[index + 1..].iter().any(|l| l.terms.contains(term));
            if matches!(term, Term::Link(_)) && !is_read_later && !free.contains(&slot) {
                free.push(slot);
            }
        }
        program.push(Instruction {
            kernel: waves::kernel(link.op),
            weight: link.weight(),
            operands,
            result,
        });
    }
    (program, slots)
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

impl Cpu {
    /// Applies a chain to float32 views of the output's shape, with any strides. The bits are those
    /// that its links would give one by one.
    pub fn chain(&self, chain: &Chain, inputs: &[View], output: ViewMut) -> Result<()> {
        let (program, slots) = assemble(chain, inputs.len());
        let numbers = chain.numbers().into_iter().map(|number| Source::Scalar(number.0.into()));
        let sources: SmallVec<[_; SOURCES]> =
            inputs.iter().copied().map(Source::View).chain(numbers).collect_few();
        assert!(sources.len() <= SOURCES && slots <= SLOTS);
        let (len, mut constants) = (((ROOM / slots - SPARE) / ROW * ROW).min(TILE), [0; SOURCES]);
        if program.is_empty() {
            let tiling = Tiling::<2>::new(&output, &sources, DType::F32, &mut constants, 4 * TILE);
            tiling.share(EAGERNESS, &|range| {
                // SAFETY: the tiles lie within the views, and each goes to one task.
                tiling.for_each(range, |[to, from], extent| unsafe { transfer(from, to, extent) });
            });
            return Ok(());
        }
        let mut tiling =
            Tiling::<{ SOURCES + 1 }>::new(&output, &sources, DType::F32, &mut constants, len);
        let joined = shape(&mut tiling, len);
        tiling.share(EAGERNESS * chain.weight(), &|range| {
            let (mut stages, mut ahead) = (Stages(MaybeUninit::uninit()), Lookahead::new());
            let first = stages.0.as_mut_ptr().cast::<f32>();
            let stage = |slot: usize| first.wrapping_add(slot * (len + SPARE));
            let mut operands: [_; SOURCES] =
                std::array::from_fn(|slot| StagedInput::new(stage(slot).cast()));
            let mut values = [(first, 0); SLOTS];
            // SAFETY: the tiles lie within the views, and each goes to one task. Each slot in use has
            // a stage of `len` elements, and no instruction writes one that it reads.
            tiling.for_each(range, |tiles, extent| unsafe {
                let rows = Rows::new(extent, joined);
                for slot in 0..sources.len() {
                    values[slot] = rows.read(tiles[1 + slot], &mut operands[slot]);
                }
                let direct = rows.in_place(tiles[0]);
                for (index, instruction) in program.iter().enumerate() {
                    let own = (stage(instruction.result), rows.len);
                    let output = direct.filter(|_| index + 1 == program.len()).unwrap_or(own);
                    let inputs = instruction
                        .operands
                        .map(|slot| (values[slot].0.cast_const(), values[slot].1));
                    ahead.fetch(extent.len() * instruction.weight / 4);
                    (instruction.kernel)(&Grid {
                        inputs,
                        output,
                        rows: rows.count,
                        columns: rows.len,
                    });
                    values[instruction.result] = own;
                }
                if direct.is_none() {
                    let results = stage(program[program.len() - 1].result).cast();
                    transfer(Tile::dense(results, DType::F32, extent.columns), tiles[0], extent);
                }
            });
        });
        Ok(())
    }
}

/// A tile as the kernels see it.
struct Rows {
    tile: Extent,
    /// The part of the tile that one row is.
    each: Extent,
    count: usize,
    len: usize,
}

impl Rows {
    #[inline(always)]
    fn new(tile: Extent, joined: usize) -> Self {
        let each = match tile.rows {
            1 if tile.columns.is_multiple_of(ROW) => Extent { rows: 1, columns: ROW },
            rows if rows.is_multiple_of(joined) => Extent { rows: joined, ..tile },
            _ => tile,
        };
        Self { tile, each, count: tile.len() / each.len(), len: each.len() }
    }

    /// The first row of an operand and the step to the next, if it needs no copy.
    #[inline(always)]
    fn in_place(&self, at: Tile) -> Option<(*mut f32, usize)> {
        let step = if self.tile.rows == 1 { self.len } else { self.each.rows * at.row_stride };
        at.is_dense(self.each).then_some((at.address.cast(), step))
    }

    /// # Safety
    /// As for `StagedInput::read`.
    #[inline(always)]
    unsafe fn read(&self, at: Tile, operand: &mut StagedInput) -> (*mut f32, usize) {
        self.in_place(at).unwrap_or_else(|| {
            let repeats =
                if self.tile.rows == 1 { at.column_stride == 0 } else { at.row_stride == 0 };
            let (extent, step) = if repeats { (self.each, 0) } else { (self.tile, self.len) };
            // SAFETY: the caller's promise.
            (unsafe { operand.read::<f32>(at, extent, false) }.as_ptr().cast_mut(), step)
        })
    }
}
