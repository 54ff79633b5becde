//! Tasks that several threads work off together.

use std::any::Any;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use parking_lot::Mutex;

use super::crew::{self, Crew};
use super::{IN_ERRAND, PLACE, Place, pause, share};
use crate::cpu::float_mode::FloatMode;

pub type Task<'a> = dyn Fn(usize) + Sync + 'a;

/// The tasks that one thread starts with. Neighbouring tasks tend to share cache lines.
struct Share {
    next: AtomicUsize,
    end: usize,
    /// Keeps the next share out of its lines. Aligning it would take the allocator's slow path.
    _gap: MaybeUninit<[usize; 14]>,
}

impl Share {
    fn new(range: Range<usize>) -> Self {
        Self { next: AtomicUsize::new(range.start), end: range.end, _gap: MaybeUninit::uninit() }
    }

    fn has_some(&self) -> bool {
        self.next.load(Relaxed) < self.end
    }

    fn claim(&self) -> Option<usize> {
        // Every thread tries every share, and only reading a spent one keeps its line shared.
        self.has_some().then(|| self.next.fetch_add(1, Relaxed)).filter(|&index| index < self.end)
    }
}

pub struct Job {
    /// It dangles once the job is finished, while a board may keep the job.
    task: *const Task<'static>,
    shares: Box<[Share]>,
    /// One for each thread, if the tasks may post jobs of their own.
    crews: Box<[Crew]>,
    unfinished: AtomicUsize,
    float_mode: FloatMode,
    pub is_of_errand: bool,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

// SAFETY: the task is `Sync`, and so may be called from any thread.
unsafe impl Send for Job {}
// SAFETY: as above.
unsafe impl Sync for Job {}

impl Job {
    /// `task(0..count)` for `width` threads.
    ///
    /// # Safety
    /// The task must live until `finish` has returned.
    pub unsafe fn new(task: &Task, count: usize, width: usize, has_crews: bool) -> Self {
        Self {
            // SAFETY: only the lifetime changes, and `work` answers for using the pointer.
            task: unsafe { std::mem::transmute::<*const Task, *const Task<'static>>(task) },
            shares: (0..width).map(|rank| Share::new(share(count, rank, width))).collect(),
            crews: if has_crews { crew::crews(count, width) } else { Box::default() },
            unfinished: AtomicUsize::new(count),
            float_mode: FloatMode::current(),
            is_of_errand: IN_ERRAND.get(),
            panic: Mutex::new(None),
        }
    }

    pub fn width(&self) -> usize {
        self.shares.len()
    }

    /// Waits for the tasks that other threads have begun, and passes on a panic.
    pub fn finish(&self) {
        let mut spins = 0;
        while self.unfinished.load(Acquire) > 0 {
            pause(&mut spins);
        }
        if let Some(payload) = self.panic.lock().take() {
            resume_unwind(payload);
        }
    }

    /// Runs the share of a thread's rank in the job, then helps with the others.
    pub fn work(&self, rank: usize) {
        let _mode = self.float_mode.enter();
        let done = match self.crews.get(rank) {
            Some(_) if self.others_soon_take_all(rank) => 0,
            Some(crew) => crew.lead(|| self.run_tasks(rank, Place::Leading(crew))),
            None => self.run_tasks(rank, Place::Alone),
        };
        if done > 0 {
            self.unfinished.fetch_sub(done, Release);
        }
        crew::help(&self.crews, rank);
    }

    /// A thread without a share leaves the others a moment to arrive, since they have the data.
    fn others_soon_take_all(&self, rank: usize) -> bool {
        const PATIENCE: usize = 100;
        let looks = if self.shares[rank].has_some() { 0 } else { PATIENCE };
        let mut open = self.shares.iter().peekable();
        (0..looks).any(|_| {
            while open.next_if(|share| !share.has_some()).is_some() {}
            std::hint::spin_loop();
            open.peek().is_none()
        })
    }

    /// Returns how many it has found.
    fn run_tasks(&self, rank: usize, place: Place) -> usize {
        let (earlier, later) = self.shares.split_at(rank);
        let (outer, mut done) = (PLACE.replace(place), 0);
        for share in later.iter().chain(earlier) {
            while let Some(index) = share.claim() {
                // SAFETY: the task lives until every claimed index is finished.
                let task = unsafe { &*self.task };
                if let Err(payload) = catch_unwind(AssertUnwindSafe(|| task(index))) {
                    *self.panic.lock() = Some(payload);
                }
                done += 1;
            }
        }
        PLACE.set(outer);
        done
    }
}
