//! Whether ops on this thread record their gradients.

use std::cell::Cell;
use std::marker::PhantomData;

thread_local!(static ENABLED: Cell<bool> = const { Cell::new(true) });

/// Whether ops on this thread record their gradients.
pub fn is_grad_enabled() -> bool {
    ENABLED.get()
}

/// Switches recording on or off for this thread, and returns the previous mode.
pub fn set_grad_enabled(enabled: bool) -> bool {
    ENABLED.replace(enabled)
}

/// Runs `body` without recording gradients.
pub fn no_grad<R>(body: impl FnOnce() -> R) -> R {
    let _mode = GradMode::set(false);
    body()
}

/// Puts this thread's previous mode back when dropped.
#[must_use]
pub struct GradMode {
    previous: bool,
    this_thread: PhantomData<*const ()>,
}

impl GradMode {
    pub fn set(enabled: bool) -> Self {
        Self { previous: set_grad_enabled(enabled), this_thread: PhantomData }
    }
}

impl Drop for GradMode {
    fn drop(&mut self) {
        set_grad_enabled(self.previous);
    }
}
