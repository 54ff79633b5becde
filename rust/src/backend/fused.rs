//! What a convolution can do on top of its sums.

use std::any::Any;
use std::ops::{Deref, Range};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::{Pointwise, View};
use crate::base::Result;

/// The output is `activation(clamp(sums + bias + residual))`.
#[derive(Clone, Copy)]
pub struct ConvFusion<'a> {
    /// Whether the sums are the gradient of the input, which is also the transposed convolution.
    pub transposed: bool,
    pub bias: Option<View<'a>>,
    /// Laid out like the output.
    pub residual: Option<View<'a>>,
    /// The lower and the upper bound. NaN stays NaN.
    pub clamp: Option<[f64; 2]>,
    /// Only the CPU takes one, in float32.
    pub activation: Option<Pointwise>,
    /// For a weight that never changes.
    pub packed: Option<&'a PackedWeights>,
}

type Packed = Arc<dyn Any + Send + Sync>;

/// A form of a weight, for as long as a kernel needs it.
pub enum Held<'a, T> {
    Borrowed(&'a T),
    Shared(Arc<T>),
    Own(T),
}

impl<T> Deref for Held<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        match self {
            Self::Borrowed(form) => form,
            Self::Shared(form) => form,
            Self::Own(form) => form,
        }
    }
}

/// The forms in which a backend keeps one weight from call to call.
#[derive(Default)]
pub struct PackedWeights {
    /// Most weights have only one. It stays, so that threads find it without writing a shared line.
    first: OnceLock<(Vec<usize>, Packed)>,
    others: Mutex<Vec<(Vec<usize>, Packed)>>,
    parts: Mutex<Vec<(Range<usize>, Arc<Self>)>>,
}

impl PackedWeights {
    /// Inputs of other sizes can call for other forms, but those must not pile up.
    const MOST: usize = 8;

    /// The form that `key` names, which `pack` makes if it is not there.
    pub fn get<T: Any + Send + Sync>(
        &self,
        key: &[usize],
        pack: impl FnOnce() -> Result<T>,
    ) -> Result<Held<'_, T>> {
        let first = || self.first.get().filter(|(known, _)| known == key)?.1.downcast_ref();
        if let Some(form) = first() {
            return Ok(Held::Borrowed(form));
        }
        let found =
            self.others.lock().iter().find(|(known, _)| known == key).map(|(_, p)| p.clone());
        if let Some(form) = found.and_then(|packed| packed.downcast().ok()) {
            return Ok(Held::Shared(form));
        }
        let form = Arc::new(pack()?);
        // Another thread may have made the same form meanwhile.
        if self.first.set((key.to_vec(), form.clone())).is_err() && first().is_none() {
            let mut others = self.others.lock();
            others.retain(|(known, _)| known != key);
            others.truncate(Self::MOST - 2);
            others.insert(0, (key.to_vec(), form.clone()));
        }
        Ok(Held::Shared(form))
    }

    /// The forms of the weights of some channels.
    pub fn part(&self, channels: Range<usize>) -> Arc<Self> {
        let mut parts = self.parts.lock();
        if let Some((_, forms)) = parts.iter().find(|(known, _)| *known == channels) {
            return forms.clone();
        }
        // Inputs of other sizes cut the channels elsewhere, and each cut is a copy of all weights.
        let cuts = parts.iter().filter(|(known, _)| known.contains(&channels.start)).count();
        if cuts >= Self::MOST {
            parts.clear();
        }
        let forms = Arc::<Self>::default();
        parts.push((channels, forms.clone()));
        forms
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_form_and_the_latest_ones_are_kept() {
        let weights = PackedWeights::default();
        let get = |key: usize, value: usize| *weights.get(&[key], || Ok(value)).unwrap();
        (0..20).for_each(|key| assert_eq!(get(key, key), key));
        assert_eq!([0, 13, 19].map(|key| get(key, 99)), [0, 13, 19]);
        assert_eq!(get(12, 99), 99);
    }

    #[test]
    fn the_parts_of_many_cuts_do_not_pile_up() {
        let (weights, channels) = (PackedWeights::default(), 720);
        for width in (1..=channels).rev().filter(|width| channels % width == 0) {
            let cut = || (0..channels / width).map(|i| weights.part(i * width..(i + 1) * width));
            let parts: Vec<_> = cut().collect();
            assert!(cut().zip(&parts).all(|(again, part)| Arc::ptr_eq(&again, part)));
            let held: usize = weights.parts.lock().iter().map(|(known, _)| known.len()).sum();
            assert!(held <= PackedWeights::MOST * channels);
        }
    }
}
