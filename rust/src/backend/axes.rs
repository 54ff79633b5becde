//! The loop nest that visits the elements of several views together.

use std::ops::{Deref, Range};

use smallvec::SmallVec;

/// One loop, with the step that it takes in each of `N` views.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Axis<const N: usize> {
    pub size: usize,
    pub strides: [usize; N],
}

impl<const N: usize> Axis<N> {
    pub const UNIT: Self = Self { size: 1, strides: [0; N] };

    /// The offsets of position `index`, from `base`.
    #[inline(always)]
    pub fn at(&self, index: usize, base: [usize; N]) -> [usize; N] {
        std::array::from_fn(|view| base[view] + index * self.strides[view])
    }
}

/// Loops from the innermost outwards.
#[derive(Clone, Debug, Default)]
pub struct Axes<const N: usize>(SmallVec<[Axis<N>; 4]>);

impl<const N: usize> Axes<N> {
    /// As few loops as possible, in the memory order of view 0. Its broadcast axes go outermost.
    #[inline]
    pub fn merged(axes: impl DoubleEndedIterator<Item = Axis<N>>) -> Self {
        let mut list = SmallVec::<[Axis<N>; 4]>::new();
        axes.rev().filter(|axis| axis.size != 1).for_each(|axis| list.push(axis));
        if list.len() > 1 {
            list.sort_by_key(|axis| axis.strides[0].wrapping_sub(1));
            list.dedup_by(|outer, inner| {
                let continues = outer.strides == inner.at(inner.size, [0; N]);
                inner.size *= if continues { outer.size } else { 1 };
                continues
            });
        }
        Self(list)
    }

    /// Takes out the loop at `position`, or gives one of size 1 if there is none.
    #[inline]
    pub fn take(&mut self, position: usize) -> Axis<N> {
        if position < self.0.len() { self.0.remove(position) } else { Axis::UNIT }
    }

    /// Adds an innermost loop.
    pub fn nest(&mut self, axis: Axis<N>) {
        self.0.insert(0, axis);
    }

    /// How many positions the loops visit.
    #[inline]
    pub fn count(&self) -> usize {
        self.0.iter().map(|axis| axis.size).product()
    }

    /// The offsets of the position that is visited as number `index`.
    #[inline]
    pub fn offsets(&self, mut index: usize) -> [usize; N] {
        let Some((outermost, inner)) = self.0.split_last() else { return [0; N] };
        let mut offsets = [0; N];
        for axis in inner {
            offsets = axis.at(index % axis.size, offsets);
            index /= axis.size;
        }
        outermost.at(index, offsets)
    }

    /// Visits a range of positions as runs along the innermost loop: first offsets, then the run.
    #[inline]
    pub fn for_each_run(&self, range: Range<usize>, mut visit: impl FnMut([usize; N], Axis<N>)) {
        let inner = self.0.first().copied().unwrap_or(Axis::UNIT);
        let (mut next, mut room) = (range.start, inner.size - range.start % inner.size);
        while next < range.end {
            let size = room.min(range.end - next);
            visit(self.offsets(next), Axis { size, ..inner });
            (next, room) = (next + size, inner.size);
        }
    }
}

impl<const N: usize> Deref for Axes<N> {
    type Target = [Axis<N>];

    #[inline]
    fn deref(&self) -> &[Axis<N>] {
        &self.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_per_channel_operand_leaves_two_loops_of_channels_last() {
        let axes = [(2, [60, 0]), (3, [1, 1]), (1, [7, 7]), (4, [15, 0]), (5, [3, 0])];
        let axes = Axes::merged(axes.into_iter().map(|(size, strides)| Axis { size, strides }));
        let expected = [Axis { size: 3, strides: [1, 1] }, Axis { size: 40, strides: [3, 0] }];
        assert_eq!(axes[..], expected);
        let mut runs = vec![];
        axes.for_each_run(4..10, |offsets, run| runs.push((offsets, run.size)));
        assert_eq!(runs, [([4, 1], 2), ([6, 0], 3), ([9, 0], 1)]);
    }
}
