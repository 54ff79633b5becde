//! Runs a chain of formulas on one tile after the other, so that the values in between stay in the
//! first-level cache.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::slice::{from_raw_parts, from_raw_parts_mut};

use smallvec::SmallVec;

use super::Cpu;
use super::formulas::{self, Kernel, MAX_INPUTS};
use super::tile::{Tile, transfer};
use super::tiling::{Operand, Tiling};
use crate::backend::{Chain, Source, Term, View, ViewMut};
use crate::base::{CollectFew, DType, Result};

const SOURCES: usize = Chain::MOST_SOURCES;
/// The sources come first, and then the results of links.
const SLOTS: usize = SOURCES + Chain::MOST_LINKS;
/// The elements of all stages together.
const ROOM: usize = 8 << 10;
/// Keeps neighbouring stages out of each other's cache sets.
const SPARE: usize = 16;
/// A value that the threads have made between them is best read by the same threads, so they share
/// less work than is otherwise worth it.
const EAGERNESS: usize = 4;

#[repr(align(64))]
struct Stages(MaybeUninit<[f32; ROOM]>);

struct Instruction {
    kernel: Kernel<f32>,
    /// The slots that it reads, and the one that it writes.
    operands: SmallVec<[usize; MAX_INPUTS]>,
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
        let operands: SmallVec<_> = link.terms.iter().map(slot).collect_few();
        let result = free.pop().unwrap_or(slots);
        slots = slots.max(result + 1);
        for (term, slot) in link.terms.iter().zip(&operands) {
            let is_read_later = chain.links[index + 1..].iter().any(|l| l.terms.contains(term));
            if matches!(term, Term::Link(_)) && !is_read_later && !free.contains(slot) {
                free.push(*slot);
            }
        }
        program.push(Instruction { kernel: formulas::single::kernel(link.op), operands, result });
    }
    (program, slots)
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
        let len = ((ROOM / slots - SPARE) / 256 * 256).min(1024);
        let mut constants = [0; SOURCES];
        let tiling =
            Tiling::<{ SOURCES + 1 }>::new(&output, &sources, DType::F32, &mut constants, len);
        let Some((last, earlier)) = program.split_last() else {
            tiling.share(EAGERNESS, &|range| {
                // SAFETY: the tiles lie within the views, and each goes to one task.
                tiling.for_each(range, |[to, from, ..], extent| unsafe {
                    transfer(from, to, extent)
                });
            });
            return Ok(());
        };
        tiling.share(EAGERNESS * chain.weight(), &|range| {
            let mut stages = Stages(MaybeUninit::uninit());
            let first = stages.0.as_mut_ptr().cast::<f32>();
            let mut values: [_; SLOTS] =
                std::array::from_fn(|slot| first.wrapping_add(slot * (len + SPARE)));
            let mut operands: [_; SOURCES] =
                std::array::from_fn(|slot| Operand::new(values[slot].cast()));
            // SAFETY: the tiles lie within the views, and each goes to one task. Each slot in use has
            // a stage of `len` elements, and no instruction writes one that it reads.
            tiling.for_each(range, |[to, from @ ..], extent| unsafe {
                for slot in 0..sources.len() {
                    let tile = operands[slot].read::<f32>(from[slot], extent, false);
                    values[slot] = tile.as_ptr().cast_mut();
                }
                for instruction in earlier {
                    instruction.run(&values, values[instruction.result], extent.len());
                }
                if to.is_dense(extent) {
                    return last.run(&values, to.address.cast(), extent.len());
                }
                last.run(&values, values[last.result], extent.len());
                let results = Tile::dense(values[last.result].cast(), DType::F32, extent.columns);
                transfer(results, to, extent);
            });
        });
        Ok(())
    }
}

impl Instruction {
    /// # Safety
    /// Its operands and the separate `result` must each be `len` elements.
    #[inline(always)]
    unsafe fn run(&self, values: &[*mut f32; SLOTS], result: *mut f32, len: usize) {
        let mut inputs: [&[f32]; MAX_INPUTS] = [&[]; MAX_INPUTS];
        // SAFETY: the caller's promise.
        unsafe {
            for (input, &slot) in inputs.iter_mut().zip(&self.operands) {
                *input = from_raw_parts(values[slot], len);
            }
            (self.kernel)(&inputs, from_raw_parts_mut(result, len));
        }
    }
}
