//! A small first-in, first-out cache for values that are expensive to make.

use std::collections::VecDeque;

use parking_lot::Mutex;

use super::{PerProcess, Result};

const MOST_VALUES: usize = 64;
/// Values can be as long as a signal, and recordings come in any length.
pub const RECENT_BYTES: usize = 32 << 20;

/// Each entry has a key, a value and its bytes. The newest is first.
pub struct Recent<K: 'static, V: 'static>(PerProcess<Mutex<VecDeque<(K, V, usize)>>>);

impl<K: PartialEq + Send, V: Clone + Send> Recent<K, V> {
    pub const fn new() -> Self {
        Self(PerProcess::new(Mutex::default))
    }

    /// `make` gives the value and its bytes.
    pub fn get_or_make(
        &'static self,
        key: K,
        make: impl FnOnce() -> Result<(V, usize)>,
    ) -> Result<V> {
        if let Some((_, value, _)) = self.0.get().lock().iter().find(|(known, ..)| *known == key) {
            return Ok(value.clone());
        }
        let (value, bytes) = make()?;
        let (mut entries, mut room) = (self.0.get().lock(), RECENT_BYTES);
        entries.truncate(MOST_VALUES - 1);
        entries.push_front((key, value.clone(), bytes));
        entries
            .retain(|(.., bytes)| room.checked_sub(*bytes).inspect(|&left| room = left).is_some());
        Ok(value)
    }
}
