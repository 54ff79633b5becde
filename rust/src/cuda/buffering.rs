//! The scopes in which a thread's launches collect in a command buffer, to become a CUDA graph.

use std::cell::Cell;

use super::gpu::Gpu;
use crate::base::Result;

/// How many of a thread's launches a command buffer takes before it is submitted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Buffering {
    /// None: each goes to the stream.
    Off,
    /// A few layers' worth, so that the GPU starts soon even if the host waits for it in each step.
    Short,
    /// Those of a whole step.
    Long,
}

thread_local! {
    static MODE: Cell<Buffering> = const { Cell::new(Buffering::Off) };
    /// Whether the open scope has launched anything. One that stays on the CPU leaves GPUs alone.
    static HAS_LAUNCHED: Cell<bool> = const { Cell::new(false) };
}

/// Ends the command buffer of every GPU.
pub fn submit() -> Result<()> {
    Gpu::opened().map(|gpu| gpu.queue.submit()).fold(Ok(()), Result::and)
}

impl Buffering {
    /// Opens a scope on this thread, and returns the mode to `restore` at its end.
    pub fn begin(self) -> Self {
        MODE.replace(self.max(MODE.get()))
    }

    /// Ends a scope. Returns whether the caller must now [`submit`] what was buffered.
    #[must_use]
    pub fn restore(self) -> bool {
        MODE.set(self);
        self == Self::Off && HAS_LAUNCHED.take()
    }

    /// Runs `body` in a scope.
    pub(crate) fn during(self, body: impl FnOnce() -> Result<()>) -> Result<()> {
        struct Unwinding(Buffering);
        impl Drop for Unwinding {
            fn drop(&mut self) {
                MODE.set(self.0);
            }
        }
        let outer = Unwinding(self.begin());
        let outcome = body();
        outcome.and(if outer.0.restore() { submit() } else { Ok(()) })
    }

    pub(super) fn is_on() -> bool {
        MODE.get() != Self::Off
    }

    /// Announces a launch. Returns the capacity of its command buffer, if it goes into one.
    pub(super) fn note_launch() -> Option<usize> {
        let capacity = match MODE.get() {
            Self::Off => return None,
            Self::Short => 128,
            Self::Long => 4096,
        };
        HAS_LAUNCHED.set(true);
        Some(capacity)
    }
}
