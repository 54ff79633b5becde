//! Hints that memory will soon be needed, so that the processor waits for many lines at once.
#![allow(unsafe_code)]

/// The bytes of a cache line.
pub const LINE: usize = 64;

/// Asks for the cache line, which need not exist.
#[inline(always)]
pub fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::asm!(
            "prfm pldl1keep, [{}]",
            in(reg) address.addr(),
            options(nostack, readonly, preserves_flags)
        );
    }
}

/// Like `prefetch`, for a line that is not needed soon, and should stay out of the first cache.
#[inline(always)]
pub fn prefetch_far(address: usize) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address as *const i8);
    }
    #[cfg(not(target_arch = "x86_64"))]
    prefetch(address as *const u8);
}

/// Asks for so many bytes, which need not exist.
#[inline]
pub fn prefetch_bytes(start: *const u8, len: usize) {
    let lead = start.addr() % LINE;
    (0..lead + len).step_by(LINE).for_each(|offset| prefetch(start.wrapping_add(offset)));
}

/// Asks for a value, without what it points to.
#[inline]
pub fn prefetch_value<T: ?Sized>(value: &T) {
    prefetch_bytes(std::ptr::from_ref(value).cast(), size_of_val(value));
}
