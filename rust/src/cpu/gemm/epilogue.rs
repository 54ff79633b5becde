//! What a convolution does to its sums.

use super::activation::{Activate, Activations};
use crate::backend::Pointwise;
use crate::cpu::Isa;
use crate::cpu::simd::{Float, Ptr, Vector, compiled_for, unroll};

/// Adds a residual, clamps, and then applies an activation.
#[derive(Clone, Copy)]
pub struct Epilogue<T> {
    /// Bytes from any result to its residual, which is laid out alike.
    residual: Option<usize>,
    /// The lower bound, and the upper unless it is infinite, as for a ReLU.
    bounds: Option<(T, Option<T>)>,
    /// It needs too many registers to run beside the sums, so it follows their stores.
    pub activate: Option<Activate<T>>,
}

impl<T: Float> Epilogue<T> {
    pub const NONE: Self = Self { residual: None, bounds: None, activate: None };

    pub fn new(results: Ptr<T>, residual: Option<Ptr<T>>, bounds: Option<[f64; 2]>) -> Self {
        let distance = |to: Ptr<T>| to.raw().expose_provenance().wrapping_sub(results.raw().addr());
        let needed = |[low, high]: [f64; 2]| {
            (T::from_f64(low), (high < f64::INFINITY).then(|| T::from_f64(high)))
        };
        Self { residual: residual.map(distance), bounds: bounds.map(needed), activate: None }
    }

    /// `isa` must be available when the epilogue is used.
    pub fn followed_by(self, activation: Option<Pointwise>, isa: Isa) -> Self {
        Self { activate: activation.map(|op| T::kernels::<Activations<T>>(isa).get(op)), ..self }
    }

    #[inline(always)]
    pub fn is_none(&self) -> bool {
        !self.changes_vectors() && self.activate.is_none()
    }

    #[inline(always)]
    pub fn changes_vectors(&self) -> bool {
        self.residual.is_some() || self.bounds.is_some()
    }

    /// Does all but the activation, to vectors that each hold up to `count` results, and go to `place(i)`.
    ///
    /// # Safety
    /// Those places must be among the results that the epilogue was made for.
    #[inline(always)]
    pub unsafe fn apply<V: Vector<Elem = T>, const N: usize>(
        &self,
        vectors: &mut [V; N],
        place: impl Fn(usize) -> (Ptr<T>, usize),
    ) {
        // SAFETY: the residual has an element for every result, and `vectors` prove the instructions.
        unsafe {
            if let Some(distance) = self.residual {
                unroll!(i < N, {
                    let (result, count) = place(i);
                    vectors[i] = vectors[i].add(V::load_up_to(result.elsewhere(distance), count));
                });
            }
            let Some((low, high)) = self.bounds else { return };
            unroll!(i < N, {
                vectors[i] = V::splat(low).max_or_other(vectors[i]);
            });
            let Some(high) = high else { return };
            unroll!(i < N, {
                vectors[i] = V::splat(high).min_or_other(vectors[i]);
            });
        }
    }

    /// Applies the activation to the `len` results from each of these pixels on.
    ///
    /// # Safety
    /// They must be the caller's alone, and the pixels must ascend without overlap.
    #[inline(always)]
    pub unsafe fn activate_pixels(&self, pixels: &[Ptr<T>], len: usize) {
        let (Some(activate), [first, .., last] | [first @ last]) = (self.activate, pixels) else {
            return;
        };
        // As one run, narrow pixels fill the vectors.
        let are_adjacent = (*first + (pixels.len() - 1) * len).raw() == last.raw();
        let (runs, len) =
            if are_adjacent { (&pixels[..1], pixels.len() * len) } else { (pixels, len) };
        // SAFETY: the caller's promise.
        unsafe { activate(&Stored { runs, offset: 0, len }) };
    }
}

/// Results that are stored already: `len` from `offset` on, in each run.
pub struct Stored<'a, T> {
    pub runs: &'a [Ptr<T>],
    pub offset: usize,
    pub len: usize,
}

/// # Safety
/// The runs must be the caller's alone, and among the results that the epilogue was made for.
pub unsafe fn finish<V: Vector>(epilogue: &Epilogue<V::Elem>, stored: &Stored<V::Elem>) {
    // SAFETY: the caller's promise.
    unsafe {
        if epilogue.changes_vectors() {
            apply_to_stored::<V>(epilogue, stored);
        }
        if let Some(activate) = epilogue.activate {
            activate(stored);
        }
    }
}

unsafe fn apply_to_stored<V: Vector>(epilogue: &Epilogue<V::Elem>, stored: &Stored<V::Elem>) {
    const AT_ONCE: usize = 2;
    // SAFETY: only `len` elements of each run are touched.
    unsafe {
        compiled_for!(V, {
            let (epilogue, &Stored { runs, offset, len }) = (*epilogue, stored);
            let whole = len / (AT_ONCE * V::LANES) * AT_ONCE * V::LANES;
            for &run in runs {
                for first in (offset..offset + whole).step_by(AT_ONCE * V::LANES) {
                    let places = [run + first, run + first + V::LANES];
                    let mut vectors = [V::load(places[0]), V::load(places[1])];
                    epilogue.apply(&mut vectors, |index| (places[index], V::LANES));
                    vectors[0].store(places[0]);
                    vectors[1].store(places[1]);
                }
                for first in (whole..len).step_by(V::LANES) {
                    let (place, count) = (run + offset + first, len - first);
                    let mut vector = [V::load_up_to(place, count)];
                    epilogue.apply(&mut vector, |_| (place, count));
                    vector[0].store_up_to(place, count);
                }
            }
        })
    }
}
