//! Lists whose length comes from the user.

use super::{Result, error};

/// Like `(0..len).map(entry).collect()`, but too large a length is an error instead of an abort.
pub fn tabulate<T>(len: usize, entry: impl Fn(usize) -> T) -> Result<Vec<T>> {
    let mut values = Vec::new();
    values.try_reserve_exact(len).map_err(|_| error!(Memory, "cannot allocate {len} elements"))?;
    values.extend((0..len).map(entry));
    Ok(values)
}
