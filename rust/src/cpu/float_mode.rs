//! The thread's floating-point control flags.
//!
//! Some processors take a hundred times as long over subnormal numbers, so products run with them
//! flushed to zero. Workers copy their caller's flags, or results would depend on who ran a task.
//!
//! The compiler assumes the default flags, so under others a sum that it works out beforehand may
//! differ in its subnormals. No address or length in a kernel depends on such a value.
#![allow(unsafe_code)]

/// Rounding and subnormal handling.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct FloatMode(arch::Register);

/// Puts the previous mode back when dropped.
#[must_use]
pub struct Restore(Option<FloatMode>);

impl FloatMode {
    pub fn current() -> Self {
        Self(arch::read())
    }

    pub fn enter(self) -> Restore {
        let previous = Self::current();
        if previous == self {
            return Restore(None);
        }
        arch::write(self.0);
        Restore(Some(previous))
    }
}

impl Drop for Restore {
    fn drop(&mut self) {
        if let Some(previous) = self.0 {
            arch::write(previous.0);
        }
    }
}

/// Treats subnormal inputs and results as zero while the guard lives.
pub fn flush_subnormals() -> Restore {
    FloatMode(arch::read() | arch::FLUSH).enter()
}

#[cfg(target_arch = "x86_64")]
mod arch {
    use std::arch::asm;

    pub type Register = u32;
    /// Flush to zero, and denormals are zero.
    pub const FLUSH: Register = 0x8040;

    pub fn read() -> Register {
        let mut flags = 0;
        // SAFETY: stores MXCSR into a local.
        unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut flags, options(nostack)) };
        flags
    }

    pub fn write(flags: Register) {
        // SAFETY: the value was read from MXCSR, at most with `FLUSH` added, so no reserved bit
        // is set.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &raw const flags, options(nostack)) };
    }
}

#[cfg(target_arch = "aarch64")]
mod arch {
    use std::arch::asm;

    pub type Register = u64;
    pub const FLUSH: Register = 1 << 24;

    pub fn read() -> Register {
        let flags;
        // SAFETY: reading FPCR has no effect.
        unsafe { asm!("mrs {}, fpcr", out(reg) flags, options(nostack)) };
        flags
    }

    pub fn write(flags: Register) {
        // SAFETY: the value was read from FPCR, at most with `FLUSH` added, so no reserved bit
        // is set.
        unsafe { asm!("msr fpcr, {}", in(reg) flags, options(nostack)) };
    }
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod arch {
    pub type Register = u32;
    pub const FLUSH: Register = 0;

    pub fn read() -> Register {
        0
    }

    pub fn write(_: Register) {}
}

#[cfg(all(test, any(target_arch = "x86_64", target_arch = "aarch64")))]
mod tests {
    use std::hint::black_box;

    #[test]
    fn flushing_ends_with_its_guard() {
        let doubled = || black_box(black_box(1e-40f32) * black_box(2.0)).to_bits();
        let guard = super::flush_subnormals();
        assert_eq!(doubled(), 0);
        drop(guard);
        assert_ne!(doubled(), 0);
    }
}
