//! Shapes and strides: how a tensor's elements are placed in its storage.

use std::fmt;

use smallvec::SmallVec;

use super::{CollectFew, Result, bail, ensure, error};

const INLINE_RANK: usize = 4;

/// One number per axis.
pub type Dims = SmallVec<[usize; INLINE_RANK]>;

/// Prints sizes as Python prints a tuple, for error messages.
pub struct Tuple<'a, T>(pub &'a [T]);

impl<T: fmt::Display> fmt::Display for Tuple<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let items: Vec<_> = self.0.iter().map(T::to_string).collect();
        write!(f, "({}{})", items.join(", "), if items.len() == 1 { "," } else { "" })
    }
}

/// Turns an axis that may count from the end into one of `0..rank`. A scalar takes 0 and -1.
pub fn resolve_axis(op: &str, axis: isize, rank: usize) -> Result<usize> {
    let count = rank.max(1) as isize;
    ensure!(
        (-count..count).contains(&axis),
        Index,
        "{op}: dimension {axis} is out of range; expected {} to {}",
        -count,
        count - 1
    );
    Ok(axis.rem_euclid(count) as usize)
}

/// The shape that two shapes broadcast to.
pub fn broadcast_shapes(op: &str, a: &[usize], b: &[usize]) -> Result<Dims> {
    let (long, short) = if a.len() >= b.len() { (a, b) } else { (b, a) };
    let mut shape = dims_of(long);
    for (size, &other) in shape.iter_mut().rev().zip(short.iter().rev()) {
        if *size == 1 {
            *size = other;
        } else if other != 1 && other != *size {
            bail!(
                Value,
                "{op}: shapes {} and {} do not broadcast; from the right, sizes must be equal or 1",
                Tuple(a),
                Tuple(b)
            );
        }
    }
    Ok(shape)
}

/// Element `i` lies at `offset + Σ i[axis] * strides[axis]`, counted in elements.
#[derive(Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Layout {
    pub shape: Dims,
    pub strides: Dims,
    pub offset: usize,
}

/// Every op clones several layouts, and `SmallVec::clone` goes element by element.
impl Clone for Layout {
    #[inline]
    #[allow(unsafe_code)]
    fn clone(&self) -> Self {
        if self.shape.spilled() || self.strides.spilled() {
            return self.clone_spilled();
        }
        // SAFETY: it owns no memory, and holds nothing but numbers.
        unsafe { std::ptr::read(self) }
    }
}

/// `value(axis)` for each axis. For the usual ranks this compiles to straight code.
#[inline]
pub fn dims(rank: usize, value: impl Fn(usize) -> usize) -> Dims {
    if rank > INLINE_RANK {
        return Dims::from_vec((0..rank).map(value).collect());
    }
    Dims::from_buf_and_len(
        std::array::from_fn(|axis| if axis < rank { value(axis) } else { 0 }),
        rank,
    )
}

/// Quicker than `Dims::from_slice`.
#[inline]
pub fn dims_of(values: &[usize]) -> Dims {
    dims(values.len(), |axis| values[axis])
}

#[allow(missing_docs)]
impl Layout {
    #[inline(never)]
    fn clone_spilled(&self) -> Self {
        let [shape, strides] = [&self.shape, &self.strides].map(|all| Dims::from_slice(all));
        Self { shape, strides, offset: self.offset }
    }

    /// A gapless layout whose axes lie in memory in the given order, outermost first.
    pub fn dense(shape: &[usize], order: &[usize]) -> Result<Self> {
        Self::check_size(shape)?;
        let (mut strides, mut step): (Dims, _) = (dims(shape.len(), |_| 0), 1);
        for &axis in order.iter().rev() {
            strides[axis] = step;
            step *= shape[axis].max(1);
        }
        Ok(Self { shape: dims_of(shape), strides, offset: 0 })
    }

    /// The row-major layout.
    pub fn contiguous(shape: &[usize]) -> Result<Self> {
        Self::dense(shape, &Self::row_major(shape.len()))
    }

    /// Any strides, as long as the span cannot overflow.
    pub fn strided(shape: &[usize], strides: &[usize], offset: usize) -> Result<Self> {
        ensure!(
            shape.len() == strides.len(),
            Value,
            "as_strided: got shape {} and strides {}, but needs one stride per size",
            Tuple(shape),
            Tuple(strides)
        );
        Self::check_size(shape)?;
        let reaches =
            shape.iter().zip(strides).map(|(size, step)| step.saturating_mul(*size.max(&1)));
        Self::check_size(&[reaches.fold(offset, usize::saturating_add)])?;
        Ok(Self { shape: dims_of(shape), strides: dims_of(strides), offset })
    }

    /// Two layouts over one storage, moved together so that the earlier starts at 0.
    pub fn rebased(a: &Self, b: &Self) -> (Self, Self) {
        let shift = |layout: &Self| Self {
            offset: layout.offset - a.offset.min(b.offset),
            ..layout.clone()
        };
        (shift(a), shift(b))
    }

    /// The same elements after their dense memory has gone from one layout to another, if strides
    /// can still show them.
    pub fn moved(&self, from: &Self, to: &Self) -> Option<Self> {
        let order = from.order();
        let mut last = dims(from.rank(), |_| 0);
        let mut moved = |mut distance: usize, times: usize| {
            let steps = order.iter().filter(|&&axis| from.shape[axis] > 1).map(|&axis| {
                let steps = distance / from.strides[axis];
                distance %= from.strides[axis];
                last[axis] = steps.saturating_mul(times).saturating_add(last[axis]);
                steps.saturating_mul(to.strides[axis])
            });
            steps.fold(0, usize::saturating_add)
        };
        let offset = moved(self.offset, 1);
        let axes = self.shape.iter().zip(&self.strides);
        let strides = axes.map(|(&size, &stride)| moved(stride, size.saturating_sub(1))).collect();
        let fits = last.iter().zip(&from.shape).all(|(last, size)| last < size);
        fits.then(|| Self { shape: self.shape.clone(), strides, offset })
    }

    /// The order of axes in a contiguous tensor.
    pub fn row_major(rank: usize) -> Dims {
        dims(rank, |axis| axis)
    }

    /// The order that puts `axis` innermost. For axis 1 that is channels last.
    pub fn innermost(axis: usize, rank: usize) -> Dims {
        dims(rank, |place| {
            if place < axis {
                place
            } else if place + 1 < rank {
                place + 1
            } else {
                axis
            }
        })
    }

    /// Refuses a shape whose size in bytes could overflow, so that nothing else needs to check.
    pub fn check_size(shape: &[usize]) -> Result<()> {
        shape
            .iter()
            .try_fold(1usize, |product, &size| product.checked_mul(size.max(1)))
            .filter(|&product| product <= isize::MAX as usize / 16)
            .map(drop)
            .ok_or_else(|| error!(Memory, "a tensor of shape {} is too large", Tuple(shape)))
    }

    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    pub fn numel(&self) -> usize {
        self.shape.iter().product()
    }

    /// Elements from the first to the last, gaps included.
    pub fn span(&self) -> usize {
        if self.numel() == 0 {
            return 0;
        }
        1 + self
            .shape
            .iter()
            .zip(&self.strides)
            .map(|(size, step)| (size - 1) * step)
            .sum::<usize>()
    }

    /// One past the last element.
    pub fn end(&self) -> usize {
        self.offset + self.span()
    }

    /// The axes from outermost in memory to innermost. The stride of a broadcast or size-1 axis
    /// says nothing, so such an axis keeps its place.
    pub fn order(&self) -> Dims {
        let (shape, strides) = (&self.shape[..], &self.strides[..]);
        let telling = |&axis: &usize| shape[axis] > 1 && strides[axis] > 0;
        let mut order = Self::row_major(self.rank());
        for next in (1..self.rank()).filter(telling) {
            let mut place = next;
            for earlier in (0..next).rev().filter(telling) {
                if strides[order[earlier]] >= strides[order[place]] {
                    break;
                }
                order.swap(earlier, place);
                place = earlier;
            }
        }
        order
    }

    /// Whether the elements fill their span exactly, with the axes in the given order.
    pub fn is_dense_in(&self, order: &[usize]) -> bool {
        self.is_dense_from(order.iter().rev().copied())
    }

    #[inline]
    fn is_dense_from(&self, mut innermost_first: impl Iterator<Item = usize>) -> bool {
        let (shape, strides, mut step) = (&self.shape[..], &self.strides[..], 1);
        innermost_first.all(|axis| {
            let fits = shape[axis] == 1 || strides[axis] == step;
            step *= shape[axis];
            fits
        }) || shape.contains(&0)
    }

    pub fn is_contiguous(&self) -> bool {
        self.is_dense_from((0..self.rank()).rev())
    }

    pub fn is_dense(&self) -> bool {
        self.is_dense_in(&self.order())
    }

    /// Whether both place their elements alike, apart from the offset.
    pub fn matches(&self, other: &Self) -> bool {
        self.shape == other.shape
            && (0..self.rank()).all(|i| self.shape[i] <= 1 || self.strides[i] == other.strides[i])
    }

    /// Whether two elements may share an address. It errs towards true.
    pub fn may_self_overlap(&self) -> bool {
        let mut reach = 0;
        !self.is_contiguous()
            && self.order().iter().rev().any(|&axis| {
                let (size, step) = (self.shape[axis], self.strides[axis]);
                let overlaps = size > 1 && step <= reach;
                reach += (size - 1) * step;
                overlaps
            })
    }

    pub fn permute(&self, axes: &[usize]) -> Self {
        let pick = |values: &Dims| dims(axes.len(), |place| values[axes[place]]);
        Self { shape: pick(&self.shape), strides: pick(&self.strides), offset: self.offset }
    }

    /// `len` elements along `axis`, from `start` on and `step` apart.
    pub fn slice(&self, axis: usize, start: usize, len: usize, step: usize) -> Self {
        let mut layout = self.clone();
        layout.shape[axis] = len;
        if layout.numel() > 0 {
            layout.offset += start * self.strides[axis];
        }
        if len > 1 {
            layout.strides[axis] *= step;
        }
        layout
    }

    /// Inserts an axis of size 1.
    pub fn unsqueeze(&self, axis: usize) -> Self {
        let mut layout = self.clone();
        let step = self.shape.get(axis).map_or(1, |size| size * self.strides[axis]);
        layout.shape.insert(axis, 1);
        layout.strides.insert(axis, step);
        layout
    }

    /// Drops axes, which shows the first position along each.
    pub fn without(&self, axes: &[usize]) -> Self {
        let kept: Dims = (0..self.rank()).filter(|axis| !axes.contains(axis)).collect_few();
        self.permute(&kept)
    }

    /// Repeats axes of size 1, and adds leading ones, to reach `shape`.
    pub fn broadcast_to(&self, shape: &[usize]) -> Option<Self> {
        let added = shape.len().checked_sub(self.rank())?;
        let mut strides: Dims = dims(shape.len(), |_| 0);
        for (axis, &size) in self.shape.iter().enumerate() {
            if size == shape[added + axis] {
                strides[added + axis] = self.strides[axis];
            } else if size != 1 {
                return None;
            }
        }
        Some(Self { shape: dims_of(shape), strides, offset: self.offset })
    }

    /// The same elements in row-major order under a shape of the same size, if strides allow.
    pub fn reshape(&self, shape: &[usize]) -> Option<Self> {
        if self.numel() == 0 {
            return Some(Self { offset: self.offset, ..Self::contiguous(shape).ok()? });
        }
        let mut old = self.shape.iter().zip(&self.strides).filter(|(size, _)| **size > 1).rev();
        let mut strides: Dims = dims(shape.len(), |_| 0);
        // `left` evenly spaced elements, `step` apart, are still to be handed to new axes.
        let (mut left, mut step) = (1, 1);
        for (axis, &size) in shape.iter().enumerate().rev() {
            while left % size != 0 {
                let (&old_size, &old_step) = old.next()?;
                if left == 1 {
                    step = old_step;
                } else if old_step != left * step {
                    return None;
                }
                left *= old_size;
            }
            strides[axis] = step;
            (left, step) = (left / size, step * size);
        }
        Some(Self { shape: dims_of(shape), strides, offset: self.offset })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn channels_last(shape: &[usize]) -> Layout {
        Layout::dense(shape, &Layout::innermost(1, shape.len())).unwrap()
    }

    #[test]
    fn reshape_merges_only_axes_that_are_evenly_spaced() {
        let layout = channels_last(&[2, 3, 4, 5]);
        assert_eq!(layout.reshape(&[2, 3, 20]).unwrap().strides[..], [60, 1, 3]);
        assert_eq!(layout.reshape(&[2, 3, 2, 10]).unwrap().strides[..], [60, 1, 30, 3]);
        assert!(layout.reshape(&[2, 60]).is_none());
    }

    #[test]
    fn the_stride_of_a_unit_axis_says_nothing() {
        let layout = channels_last(&[2, 1, 4, 5]);
        assert!(layout.is_contiguous() && layout.is_dense_in(&[0, 2, 3, 1]));
    }

    #[test]
    fn broadcasts_overlap_and_slices_do_not() {
        let layout = Layout::contiguous(&[1, 6]).unwrap();
        assert!(layout.broadcast_to(&[2, 6]).unwrap().may_self_overlap());
        assert!(!layout.slice(1, 1, 3, 2).may_self_overlap());
    }

    #[test]
    fn an_empty_shape_can_still_be_too_large() {
        assert!(Layout::contiguous(&[0, 1 << 40, 1 << 40]).is_err());
    }
}
