//! State that a forked child must not inherit.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};

/// How many forks lie between the first process and this one.
static GENERATION: AtomicUsize = AtomicUsize::new(0);

/// A global that each process builds anew on first use. A child inherits its parent's locks but
/// not the threads that hold them, so it leaks the parent's value instead of touching it.
pub struct PerProcess<T> {
    current: AtomicPtr<(usize, T)>,
    build: fn() -> T,
}

impl<T: Send + Sync> PerProcess<T> {
    pub const fn new(build: fn() -> T) -> Self {
        Self { current: AtomicPtr::new(std::ptr::null_mut()), build }
    }

    #[inline]
    pub fn get(&'static self) -> &'static T {
        loop {
            let (seen, generation) = (self.current.load(Acquire), GENERATION.load(Relaxed));
            // SAFETY: the pointer is null or comes from a box that was published and is never freed.
            match unsafe { seen.as_ref() } {
                Some((built_in, value)) if *built_in == generation => return value,
                _ => self.replace(seen, generation),
            }
        }
    }

    #[cold]
    fn replace(&self, seen: *mut (usize, T), generation: usize) {
        count_forks();
        let fresh = Box::into_raw(Box::new((generation, (self.build)())));
        if self.current.compare_exchange(seen, fresh, AcqRel, Acquire).is_err() {
            // SAFETY: another thread published its value first, so nobody has seen this one.
            drop(unsafe { Box::from_raw(fresh) });
        }
    }
}

fn count_forks() {
    static COUNTING: AtomicBool = AtomicBool::new(false);
    if !COUNTING.swap(true, Relaxed) {
        #[cfg(unix)]
        {
            extern "C" fn in_child() {
                GENERATION.fetch_add(1, Relaxed);
            }
            // SAFETY: the handler only adds to an atomic, which is allowed straight after a fork.
            unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
        }
    }
}
