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
    // An odd number of lines keeps equal values from starting in the same cache set.
    let room = |value: usize| values[value].0.next_multiple_of(ALIGN) | ALIGN;
    let steps = values.iter().map(|(_, steps)| steps.end() + 1).max().unwrap_or(0);
    let mut alive = vec![Vec::new(); steps];
    let (mut offsets, mut total, mut taken) = (vec![0; values.len()], 0, Vec::new());
    for value in by_size {
        let alive = &mut alive[values[value].1.clone()];
        taken.clear();
        taken.extend(alive.iter().flatten().copied());
        taken.sort_unstable();
        let mut offset = 0usize;
        for &(start, end) in &taken {
            if offset.saturating_add(room(value)) <= start {
                break;
            }
            offset = offset.max(end);
        }
        let end = offset.saturating_add(room(value));
        alive.iter_mut().for_each(|step| step.push((offset, end)));
        (offsets[value], total) = (offset, total.max(end));
    }
    (offsets, total)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_share_memory_only_if_they_never_meet() {
        let values: Vec<Lifetime> =
            (0..60).map(|i| (1 + i * 7919 % 3000, i / 2..=i / 2 + i * 31 % 5)).collect();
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
}
