//! What the words of a kernel's argument stand for, where their bits cannot say.

use std::ops::Range;

/// Positions count words of 8 bytes.
#[derive(Clone, Copy)]
pub struct Words {
    /// How many at its start only the driver understands.
    pub opaque: usize,
    /// Where it has a `RandomKey`.
    pub key: Option<usize>,
    /// Which hold addresses. Two small numbers side by side can look like one.
    pub addresses: &'static [Range<usize>],
}

impl Words {
    pub fn is_address(&self, word: usize) -> bool {
        self.addresses.iter().any(|range| range.contains(&word))
    }
}

/// The words of the field at `offset`, which the function picks.
pub const fn field<Args, Field>(offset: usize, _: fn(&Args) -> &Field) -> Range<usize> {
    offset / 8..(offset + size_of::<Field>()) / 8
}

/// The `Words` of a struct that has addresses in these fields.
macro_rules! addresses_in {
    ($args:ty { $($($part:ident).+),* }) => {
        $crate::cuda::words::Words {
            opaque: 0,
            key: None,
            addresses: &[$($crate::cuda::words::field(
                std::mem::offset_of!($args, $($part).+),
                |args: &$args| &args.$($part).+,
            )),*],
        }
    };
}

pub(super) use addresses_in;
