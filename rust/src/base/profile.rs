//! The time that each kernel, or each fused step, takes on this thread.

use std::cell::{Cell, RefCell};
use std::time::Instant;

/// A name, and seconds.
pub type Entry = (String, f64);

thread_local! {
    /// Quicker to ask than `ENTRIES`, and off inside what is being timed.
    static IS_ON: Cell<bool> = const { Cell::new(false) };
    static ENTRIES: RefCell<Vec<Entry>> = const { RefCell::new(Vec::new()) };
}

/// Whether this thread times its kernels.
pub fn is_on() -> bool {
    IS_ON.get()
}

/// Starts or stops timing, and gives what was timed since the last call, in its order.
pub fn switch(is_on: bool) -> Vec<Entry> {
    IS_ON.set(is_on);
    ENTRIES.take()
}

/// Runs `body` as one entry, whatever it runs in its turn.
#[inline]
pub fn timed<R>(name: impl FnOnce() -> String, body: impl FnOnce() -> R) -> R {
    let start = IS_ON.replace(false).then(Instant::now);
    let result = body();
    if let Some(start) = start {
        let seconds = start.elapsed().as_secs_f64();
        ENTRIES.with_borrow_mut(|entries| entries.push((name(), seconds)));
        IS_ON.set(true);
    }
    result
}
