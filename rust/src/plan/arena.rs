//! Places values in one block of memory, so that those which are alive together do not overlap.

use std::ops::RangeInclusive;

/// One cache line.
const ALIGN: usize = 64;

/// A value's bytes, and the steps from its first use to its last.
pub type Lifetime = (usize, RangeInclusive<usize>);

/// The offset of each value, and the bytes of the block. Large values choose first, and each takes
/// the lowest gap that fits.
pub fn place(values: &[Lifetime]) -> (Vec<usize>, usize) {
    let mut by_size: Vec<_> = (0..values.len()).collect();
    by_size.sort_by_key(|&value| std::cmp::Reverse(values[value].0));
    let mut placed =
        IntervalTree::new(values.iter().map(|(_, steps)| steps.end() + 1).max().unwrap_or(0));
    let (mut offsets, mut total, mut taken) = (vec![0; values.len()], 0, Vec::new());
    for value in by_size {
        let (bytes, steps) = &values[value];
        // An odd number of lines keeps equal values from starting in the same cache set.
        let size = bytes.next_multiple_of(ALIGN) | ALIGN;
        taken.clear();
        taken.extend(placed.during(steps));
        taken.sort_unstable();
        let mut offset = 0usize;
        for &(start, end) in &taken {
            if offset.saturating_add(size) <= start {
                break;
            }
            offset = offset.max(end);
        }
        let end = offset.saturating_add(size);
        placed.add((offset, end), steps);
        (offsets[value], total) = (offset, total.max(end));
    }
    (offsets, total)
}

/// The start and the end of a value's bytes.
type Region = (usize, usize);

/// Regions by the steps in which they are taken. Listing each under every step would take cubic time
/// where many values live long, as the parts of a long stack do.
struct IntervalTree {
    /// By their first step.
    starting: Vec<Vec<Region>>,
    /// A binary tree whose second half is the steps. A region is at the fewest nodes that cover all of
    /// its steps but the first.
    lasting: Vec<Vec<Region>>,
}

impl IntervalTree {
    fn new(steps: usize) -> Self {
        Self { starting: vec![vec![]; steps], lasting: vec![vec![]; 2 * steps] }
    }

    fn add(&mut self, region: Region, steps: &RangeInclusive<usize>) {
        self.starting[*steps.start()].push(region);
        let [mut low, mut high] = [steps.start(), steps.end()].map(|x| self.starting.len() + x + 1);
        while low < high {
            if low % 2 == 1 {
                self.lasting[low].push(region);
            }
            if high % 2 == 1 {
                self.lasting[high - 1].push(region);
            }
            (low, high) = (low.div_ceil(2), high / 2);
        }
    }

    /// Each region once.
    fn during(&self, steps: &RangeInclusive<usize>) -> impl Iterator<Item = Region> {
        let leaf = self.starting.len() + steps.start();
        let earlier = (0..=leaf.ilog2()).map(move |level| &self.lasting[leaf >> level]);
        earlier.chain(&self.starting[steps.clone()]).flatten().copied()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_share_memory_only_if_they_never_meet() {
        let lifetime = |i: usize| i / 2..=i / 2 + if i % 17 == 3 { i % 41 } else { i * 31 % 5 };
        let values: Vec<Lifetime> = (0..200).map(|i| (1 + i * 7919 % 3000, lifetime(i))).collect();
        let (offsets, total) = place(&values);
        for (a, (bytes, steps)) in values.iter().enumerate() {
            assert!(offsets[a].is_multiple_of(ALIGN) && offsets[a] + bytes <= total);
            for (b, (other_bytes, other)) in values[..a].iter().enumerate() {
                let meet = steps.start() <= other.end() && other.start() <= steps.end();
                let apart =
                    offsets[a] + bytes <= offsets[b] || offsets[b] + other_bytes <= offsets[a];
                assert!(apart || !meet);
            }
        }
        assert!(total < values.iter().map(|(bytes, _)| bytes).sum::<usize>() / 3);
    }

    #[test]
    fn a_region_is_listed_once_however_long_it_is_taken() {
        let all = || (0..13).flat_map(|first| (first..13).map(move |last| first..=last));
        for own in all() {
            let mut placed = IntervalTree::new(13);
            placed.add((0, 1), &own);
            for other in all() {
                let meet = own.start() <= other.end() && other.start() <= own.end();
                assert_eq!(placed.during(&other).count(), usize::from(meet));
            }
        }
    }
}
