//! The place where threads find a job to help with.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Release};

use parking_lot::{Mutex, MutexGuard};

use super::job::Job;
use super::pause;

/// A newer job replaces an older one, whose caller finishes it anyway.
#[derive(Default)]
pub struct Board {
    job: Mutex<Option<Arc<Job>>>,
    /// How often there has been news.
    posted: AtomicUsize,
}

impl Board {
    pub fn post(&self, job: &Arc<Job>) {
        let _older = self.lock().replace(job.clone());
        self.announce();
    }

    pub fn announce(&self) {
        self.posted.fetch_add(1, Release);
    }

    /// `seen` is the reader's own count, which starts at 0.
    pub fn has_news(&self, seen: &mut usize) -> bool {
        let posted = self.posted.load(Acquire);
        std::mem::replace(seen, posted) != posted
    }

    /// It may be finished.
    pub fn job(&self) -> Option<Arc<Job>> {
        self.lock().clone()
    }

    /// All readers come at once, and one that slept on the lock would miss a short job.
    fn lock(&self) -> MutexGuard<'_, Option<Arc<Job>>> {
        let mut spins = 0;
        loop {
            match self.job.try_lock() {
                Some(job) => return job,
                None => pause(&mut spins),
            }
        }
    }
}
