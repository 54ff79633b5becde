//! The sums over paths of the CTC loss, as its kernels store them.

/// Stands for the logarithm of 0, whose gradients would be NaN. It equals `_NEVER` in `_ctc.py`.
pub const NEVER: f64 = -1e30;
/// A path stays at its symbol, or moves on by one or two. So each row of sums starts with so many
/// places that no path reaches.
pub const BEFORE: usize = 2;
