//! Gather and scatter.
#![allow(unsafe_code)]

use std::ops::Range;

use parking_lot::Mutex;

use super::Cpu;
use super::number::{Number, with_number, with_size};
use super::threads::{self, GRAIN, share};
use crate::backend::{Axes, Axis, View, ViewMut, index_error};
use crate::base::Result;

/// Moves a run of elements, or gives the index that is out of range.
type MoveRun = unsafe fn(&Lookup, [usize; 3], Axis<3>) -> Option<i64>;

/// Strides and offsets are those of `plain`, `index` and `indexed`, in that order.
struct Lookup<'a> {
    /// The view that has the index's shape.
    plain: View<'a>,
    index: View<'a>,
    indexed: View<'a>,
    axis: usize,
    mover: MoveRun,
    /// The bad index that the earliest task met, after that task's number.
    fault: Mutex<Option<(usize, i64)>>,
}

impl Cpu {
    /// `output[.., i, ..] = input[.., index[.., i, ..], ..]` along `axis`, for any dtype and
    /// strides. `index` is `I64`, has the output's shape and is often broadcast. Off that axis the
    /// input has the output's sizes. An index outside `0..size` is an `Index` error, found on the
    /// read that uses it.
    pub fn gather(&self, input: View, axis: usize, index: View, output: ViewMut) -> Result<()> {
        let mover = with_size!(input.dtype(), T => move_run::<T, GATHER> as MoveRun);
        Lookup { plain: *output, index, indexed: input, axis, mover, fault: None.into() }
            .run_all(|_| true)
    }

    /// The reverse of `gather`: `index` has the input's shape, and the output keeps what it holds
    /// elsewhere. Repeated indices add up in order if `accumulate`; otherwise the last one wins.
    /// If an index is out of range, nothing is written.
    pub fn scatter(
        &self,
        input: View,
        axis: usize,
        index: View,
        accumulate: bool,
        output: ViewMut,
    ) -> Result<()> {
        let mover = if accumulate {
            with_number!(input.dtype(), T => move_run::<T, ADD> as MoveRun)
        } else {
            with_size!(input.dtype(), T => move_run::<T, PUT> as MoveRun)
        };
        let with = |mover| Lookup {
            plain: input,
            index,
            indexed: *output,
            axis,
            mover,
            fault: None.into(),
        };
        with(move_run::<u8, CHECK>).run_all(|axis| axis.strides[1] != 0)?;
        let lookup = with(mover);
        // Tasks share out another axis, in strips that span several cache lines of the output.
        let strips = |cut: Axis<3>| cut.size.min(cut.size * cut.strides[2] / 64);
        let cut =
            lookup.axes().enumerate().max_by_key(|(_, cut)| (strips(*cut).min(16), cut.strides[2]));
        let (position, cut) = cut.unwrap_or((0, Axis::UNIT));
        let tasks = strips(cut).min(index.numel() / GRAIN).clamp(1, 4 * threads::num_threads());
        threads::for_each(tasks, |task| {
            let strip = share(cut.size, task, tasks);
            let axes = Axes::merged(lookup.axes().enumerate().map(|(index, axis)| {
                if index == position { Axis { size: strip.len(), ..axis } } else { axis }
            }));
            // SAFETY: with several tasks the cut is not along the indexed axis, whose stride counts
            // as 0, so they write different elements.
            unsafe { lookup.run(task, &axes, cut.at(strip.start, [0; 3]), 0..axes.count()) };
        });
        lookup.finish()
    }
}

impl Lookup<'_> {
    fn axes(&self) -> impl DoubleEndedIterator<Item = Axis<3>> + ExactSizeIterator {
        self.index.shape().iter().enumerate().map(|(axis, &size)| {
            let indexed = if axis == self.axis { 0 } else { self.indexed.strides()[axis] };
            Axis {
                size,
                strides: [self.plain.strides()[axis], self.index.strides()[axis], indexed],
            }
        })
    }

    /// Visits every position along the chosen axes, for a mover that writes at most to `plain`.
    fn run_all(self, chosen: impl Fn(&Axis<3>) -> bool) -> Result<()> {
        let axes = Axes::merged(self.axes().filter(chosen));
        let count = axes.count();
        // SAFETY: the ranges are disjoint, and each position has its own element of `plain`.
        threads::for_each_range(count, count, &|range| unsafe {
            self.run(range.start, &axes, [0; 3], range);
        });
        self.finish()
    }

    /// # Safety
    /// The positions must be the index's, and no other thread may write the same elements.
    unsafe fn run(&self, task: usize, axes: &Axes<3>, base: [usize; 3], range: Range<usize>) {
        let mut fault = None;
        axes.for_each_run(range, |offsets, run| {
            let offsets = std::array::from_fn(|view| base[view] + offsets[view]);
            // SAFETY: the caller's promise.
            fault = fault.or_else(|| unsafe { (self.mover)(self, offsets, run) });
        });
        if let Some(index) = fault {
            let mut earliest = self.fault.lock();
            *earliest = earliest.filter(|&(other, _)| other < task).or(Some((task, index)));
        }
    }

    fn finish(self) -> Result<()> {
        let Some((_, index)) = self.fault.into_inner() else { return Ok(()) };
        Err(index_error(index, self.axis, self.indexed.shape()[self.axis]))
    }
}

const GATHER: u8 = 0;
const PUT: u8 = 1;
const ADD: u8 = 2;
const CHECK: u8 = 3;

unsafe fn move_run<T: Number, const MODE: u8>(
    lookup: &Lookup,
    offsets: [usize; 3],
    run: Axis<3>,
) -> Option<i64> {
    let Lookup { plain, index, indexed, axis, .. } = lookup;
    let (size, step) = (indexed.shape()[*axis], indexed.strides()[*axis]);
    let (plain, indexed) = (plain.address().cast::<T>(), indexed.address().cast::<T>());
    let index = index.address().cast::<i64>();
    // Under a broadcast index, a whole row moves at once.
    let (count, len) = if run.strides == [1, 0, 1] { (1, run.size) } else { (run.size, 1) };
    for position in 0..count {
        let [plain_at, index_at, indexed_at] = run.at(position, offsets);
        // SAFETY: the offsets lie within the views, once the index is checked. It is read only
        // once, since NumPy may be writing to it.
        unsafe {
            let chosen = index.add(index_at).read_volatile();
            if chosen as u64 >= size as u64 {
                return Some(chosen);
            }
            let ends = (plain.add(plain_at), indexed.add(indexed_at + chosen as usize * step));
            let (to, from) = if MODE == GATHER { ends } else { (ends.1, ends.0) };
            match (MODE, len) {
                (CHECK, _) => {}
                (ADD, _) => (0..len).for_each(|i| *to.add(i) = (*to.add(i)).plus(*from.add(i))),
                (_, 1) => *to = *from,
                _ => to.copy_from_nonoverlapping(from, len),
            }
        }
    }
    None
}
