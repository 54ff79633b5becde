//! Arrays for testing kernels that work on raw addresses.

use super::Float;
use crate::backend::{View, ViewMut};
use crate::base::Layout;
use crate::cpu::Isa;

/// The instruction sets to test: all that the processor has, or the one that `FALTUNG_ISA` names.
pub fn isas() -> impl Iterator<Item = Isa> {
    let only = std::env::var("FALTUNG_ISA").ok();
    let isas: Vec<_> = Isa::available()
        .filter(|isa| only.as_ref().is_none_or(|name| isa.name() == name))
        .collect();
    assert!(!isas.is_empty(), "this processor has no instruction set {only:?}");
    isas.into_iter()
}

/// A small seeded generator.
pub struct Random(pub u64);

impl Random {
    fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.0 ^ (self.0 >> 29)).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32
    }

    /// From `low` to `high`, both included.
    pub fn between(&mut self, low: usize, high: usize) -> usize {
        low + self.next() as usize % (high - low + 1)
    }

    pub fn pick<T: Copy>(&mut self, items: &[T]) -> T {
        items[self.between(0, items.len() - 1)]
    }

    /// Close to normal noise, and exact in `f32`.
    pub fn noise(&mut self, len: usize) -> Vec<f64> {
        let mut uniform = || (self.next() >> 12) as f64 / f64::from(1 << 19) - 1.0;
        (0..len).map(|_| uniform() + uniform() + uniform()).collect()
    }

    /// Any order of the axes, sometimes with gaps.
    pub fn layout(&mut self, shape: &[usize]) -> Layout {
        let mut order = Layout::row_major(shape.len());
        for index in 1..order.len() {
            order.swap(index, self.between(0, index));
        }
        let (axis, step) = (self.between(0, shape.len() - 1), self.pick(&[1, 1, 2]));
        let mut wider = shape.to_vec();
        wider[axis] *= step;
        Layout::dense(&wider, &order).unwrap().slice(axis, 0, shape[axis], step)
    }
}

pub trait Sample: Float {
    /// The largest error of a plain sum, as a share of the largest result.
    const TOLERANCE: f64;
}

impl Sample for f32 {
    const TOLERANCE: f64 = 3e-6;
}

impl Sample for f64 {
    const TOLERANCE: f64 = 1e-13;
}

/// Elements amid NaN. Where the system allows, one end borders on a page that faults when touched.
pub struct Array<T> {
    layout: Layout,
    memory: Vec<T>,
    /// The index in `memory` of the page that faults.
    fence: usize,
}

fn page_size() -> usize {
    #[cfg(unix)]
    // SAFETY: the call only reads a setting.
    return unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    #[cfg(not(unix))]
    4096
}

impl<T: Sample> Array<T> {
    /// `values` are in row-major order. If there are none, the elements are NaN.
    pub fn new(layout: Layout, values: &[f64], fence_in_front: bool) -> Self {
        let (page, span) = (page_size() / size_of::<T>(), layout.span());
        let mut memory = vec![T::from_f64(f64::NAN); span + 2 * page];
        let aligned = memory.as_ptr().align_offset(page_size());
        let (fence, offset) = if fence_in_front {
            (aligned, aligned + page)
        } else {
            let fence = aligned + span.saturating_sub(aligned).next_multiple_of(page);
            (fence, fence - span)
        };
        let layout = Layout { offset, ..layout };
        offsets(&layout).zip(values).for_each(|(at, &value)| memory[at] = T::from_f64(value));
        let mut array = Self { layout, memory, fence };
        array.set_fence(true);
        array
    }

    pub fn view(&self) -> View<'_> {
        let first = self.memory.as_ptr().wrapping_add(self.layout.offset).cast_mut();
        // SAFETY: the layout lies within the memory.
        unsafe { View::new(first.cast(), T::DTYPE, &self.layout.shape, &self.layout.strides) }
    }

    pub fn view_mut(&mut self) -> ViewMut<'_> {
        // SAFETY: the array is borrowed exclusively.
        unsafe { ViewMut::new(self.view()) }
    }

    /// The elements in row-major order. Panics if anything around them was written.
    pub fn into_values(mut self) -> Vec<f64> {
        self.set_fence(false);
        let mut take =
            |at: usize| std::mem::replace(&mut self.memory[at], T::from_f64(f64::NAN)).cast();
        let values = offsets(&self.layout).map(&mut take).collect();
        let (first, end) = (self.layout.offset, self.layout.offset + self.layout.span());
        let around = &self.memory[first.saturating_sub(256)..self.memory.len().min(end + 256)];
        assert!(around.iter().all(|value| value.is_nan()), "a write went astray");
        values
    }
}

impl<T> Array<T> {
    fn set_fence(&mut self, _faults: bool) {
        #[cfg(unix)]
        {
            let access = if _faults { libc::PROT_NONE } else { libc::PROT_READ | libc::PROT_WRITE };
            let page = self.memory.as_mut_ptr().wrapping_add(self.fence);
            // SAFETY: the page lies within the array's memory, and is restored before that is freed.
            assert_eq!(unsafe { libc::mprotect(page.cast(), page_size(), access) }, 0);
        }
    }
}

impl<T> Drop for Array<T> {
    fn drop(&mut self) {
        self.set_fence(false);
    }
}

fn offsets(layout: &Layout) -> impl Iterator<Item = usize> + use<> {
    let mut offsets = vec![layout.offset];
    for (&size, &step) in layout.shape.iter().zip(&layout.strides) {
        offsets =
            offsets.iter().flat_map(|first| (0..size).map(move |i| first + i * step)).collect();
    }
    offsets.into_iter()
}

/// The largest difference as a share of the largest finite value. It is infinite unless both are
/// finite in the same places. A few sums may all cancel by chance, so the share is never of less
/// than a typical sum of `terms` products of noise.
pub fn relative_error(actual: &[f64], expected: &[f64], terms: usize) -> f64 {
    assert_eq!(actual.len(), expected.len());
    let finite = expected.iter().filter(|x| x.is_finite());
    let scale = finite.fold((terms as f64).sqrt(), |most, x| x.abs().max(most));
    let difference = |(a, b): (&f64, &f64)| match (a.is_finite(), b.is_finite()) {
        (true, true) => (a - b).abs(),
        (false, false) => 0.0,
        _ => f64::INFINITY,
    };
    actual.iter().zip(expected).map(difference).fold(0.0, f64::max) / scale
}
