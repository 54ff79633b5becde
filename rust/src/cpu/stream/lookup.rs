//! Gather and scatter within frames.

use std::marker::PhantomData;

use super::{Call, Kernel};
use crate::backend::{Axes, Axis, index_error};
use crate::base::{DType, Layout, Result};
use crate::cpu::number::{Number, with_number};

/// What happens at each position of the index.
#[derive(Clone, Copy, PartialEq)]
pub enum Direction {
    /// The output gets the element of the first input that the index names.
    Gather,
    /// The element of the output that the index names is replaced by that of the first input.
    Put,
    /// Like `Put`, but it is added to.
    Add,
}

struct Lookup<T> {
    direction: Direction,
    /// Strides are those of the view that has the index's shape, the index and the indexed view.
    axes: Axes<3>,
    axis: usize,
    indexed: Axis<1>,
    element: PhantomData<T>,
}

/// The second input is the `I64` index. `plain` has its shape, and `indexed` is no smaller apart
/// from `axis`.
pub fn lookup(
    direction: Direction,
    dtype: DType,
    axis: usize,
    [plain, index, indexed]: [&Layout; 3],
) -> Box<dyn Kernel> {
    let fits = |other: usize| other == axis || index.shape[other] <= indexed.shape[other];
    assert!(plain.shape == index.shape && (0..index.rank()).all(fits));
    let axes = Axes::merged(index.shape.iter().enumerate().map(|(own, &size)| {
        let step = if own == axis { 0 } else { indexed.strides[own] };
        Axis { size, strides: [plain.strides[own], index.strides[own], step] }
    }));
    let indexed = Axis { size: indexed.shape[axis], strides: [indexed.strides[axis]] };
    with_number!(dtype, T => {
        Box::new(Lookup::<T> { direction, axes, axis, indexed, element: PhantomData })
    })
}

impl<T: Number> Lookup<T> {
    /// Moves a run of elements, or gives the index that is out of range.
    unsafe fn move_run(
        &self,
        (plain, index, indexed): (*mut T, *mut i64, *mut T),
        offsets: [usize; 3],
        run: Axis<3>,
    ) -> Option<i64> {
        // Under a broadcast index, a whole row moves at once.
        let (count, len) = if run.strides == [1, 0, 1] { (1, run.size) } else { (run.size, 1) };
        for position in 0..count {
            let [plain_at, index_at, indexed_at] = run.at(position, offsets);
            // SAFETY: the offsets lie within the frames, once the index is checked.
            unsafe {
                let chosen = index.add(index_at).read();
                if chosen as u64 >= self.indexed.size as u64 {
                    return Some(chosen);
                }
                let [indexed_at] = self.indexed.at(chosen as usize, [indexed_at]);
                let (plain, indexed) = (plain.add(plain_at), indexed.add(indexed_at));
                match self.direction {
                    Direction::Gather if len == 1 => *plain = *indexed,
                    Direction::Gather => plain.copy_from_nonoverlapping(indexed, len),
                    Direction::Put => indexed.copy_from_nonoverlapping(plain, len),
                    Direction::Add => (0..len)
                        .for_each(|i| *indexed.add(i) = (*indexed.add(i)).plus(*plain.add(i))),
                }
            }
        }
        None
    }
}

impl<T: Number> Kernel for Lookup<T> {
    unsafe fn run(&self, call: &Call) -> Result<()> {
        let (plain, indexed) = match self.direction {
            Direction::Gather => (call.output, call.inputs[0]),
            _ => (call.inputs[0], call.output),
        };
        let mut fault = None;
        for frame in 0..call.count() {
            let views = (plain.at(frame), call.inputs[1].at(frame), indexed.at(frame));
            self.axes.for_each_run(0..self.axes.count(), |offsets, run| {
                // SAFETY: the positions are those of one frame.
                fault = fault.or_else(|| unsafe { self.move_run(views, offsets, run) });
            });
        }
        fault.map_or(Ok(()), |index| Err(index_error(index, self.axis, self.indexed.size)))
    }
}
