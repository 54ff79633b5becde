//! Keeps a worker off the CPU of the thread that woke it.
//!
//! In a virtual machine, Linux takes a CPU that has been idle for a while to be unavailable, and often
//! wakes a thread beside its waker instead. The two would then share one CPU for milliseconds.

use std::cell::Cell;
use std::time::{Duration, Instant};

/// The CPU on which a thread was running.
#[derive(Clone, Copy, PartialEq)]
pub struct Seat(usize);

#[cfg(target_os = "linux")]
impl Seat {
    pub fn current() -> Option<Self> {
        // SAFETY: the call has no arguments.
        usize::try_from(unsafe { libc::sched_getcpu() }).ok().map(Self)
    }

    /// Moves this thread elsewhere, if it runs there and may. Its affinity ends as it was.
    pub fn vacate(&self) {
        let is_here = Self::current() == Some(*self) && self.0 < 8 * size_of::<libc::cpu_set_t>();
        let Some(allowed) = is_here.then(affinity).flatten() else { return };
        let mut others = allowed;
        // SAFETY: the set has a bit for this CPU.
        unsafe { libc::CPU_CLR(self.0, &mut others) };
        if set_affinity(&others) {
            set_affinity(&allowed);
        }
    }
}

#[cfg(not(target_os = "linux"))]
impl Seat {
    pub fn current() -> Option<Self> {
        None
    }

    pub fn vacate(&self) {}
}

#[cfg(target_os = "linux")]
fn affinity() -> Option<libc::cpu_set_t> {
    // SAFETY: zeros are an empty set, and the call writes no more than its size.
    unsafe {
        let mut cpus = std::mem::zeroed();
        (libc::sched_getaffinity(0, size_of_val(&cpus), &mut cpus) == 0).then_some(cpus)
    }
}

#[cfg(target_os = "linux")]
fn set_affinity(cpus: &libc::cpu_set_t) -> bool {
    // SAFETY: the call only reads the set.
    unsafe { libc::sched_setaffinity(0, size_of_val(cpus), cpus) == 0 }
}

/// Lets a worker that has woken on this CPU run, so that it can leave.
///
/// On a busy machine another program may take the turn instead, so this then stops for a while.
pub fn make_way() {
    const LOST_TURN: Duration = Duration::from_micros(500);
    const RESPITE: Duration = Duration::from_secs(3);
    thread_local!(static LAST_LOST: Cell<Option<Instant>> = const { Cell::new(None) });
    let start = Instant::now();
    if LAST_LOST.get().is_none_or(|lost| start - lost > RESPITE) {
        std::thread::yield_now();
        LAST_LOST.set((start.elapsed() > LOST_TURN).then_some(start));
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    /// Whether the thread has moved. It must keep its affinity either way.
    fn vacates() -> bool {
        let (before, seat) = (affinity().unwrap(), Seat::current().unwrap());
        seat.vacate();
        let has_moved = Seat::current() != Some(seat);
        // SAFETY: it only compares the sets.
        assert!(unsafe { libc::CPU_EQUAL(&before, &affinity().unwrap()) });
        has_moved
    }

    #[test]
    fn a_thread_leaves_its_cpu_only_for_one_that_it_may_use() {
        let check = || {
            let mut cpus = affinity().unwrap();
            // SAFETY: these only read and write the set.
            unsafe {
                // The system may move it back at any time.
                assert_eq!((0..20).any(|_| vacates()), libc::CPU_COUNT(&cpus) > 1);
                libc::CPU_ZERO(&mut cpus);
                libc::CPU_SET(Seat::current().unwrap().0, &mut cpus);
            }
            assert!(set_affinity(&cpus) && !vacates());
        };
        std::thread::spawn(check).join().unwrap();
    }
}
