//! The workers, and how jobs and errands reach them.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::board::Board;
use super::job::Job;
use super::placement::{self, Seat};
use super::{num_threads, pause};
use crate::base::PerProcess;
use crate::cpu::memory::room_for;
use crate::cpu::scratch::Scratch;

const STACK: usize = 2 << 20;
/// The address space that glibc's allocator maps for a new thread.
const ARENA: usize = 64 << 20;
/// How long an idle worker stays awake. It bridges the Python between two ops.
const LINGER: Duration = Duration::from_millis(1);

static POOL: PerProcess<Mutex<Option<Arc<Pool>>>> = PerProcess::new(Mutex::default);

/// Work that one thread does alone, apart from the jobs that it posts.
type Solo = Box<dyn FnOnce() + Send>;

pub struct Pool {
    /// The workers that were asked for.
    wanted: usize,
    workers: rayon::ThreadPool,
    mailbox: Arc<Mailbox>,
}

/// Where callers reach the workers.
struct Mailbox {
    /// It announces work of both kinds.
    board: Board,
    /// For the worker of rank 1.
    solo: Mutex<Option<Solo>>,
    /// For rank 1 onwards, whether its worker is looking for jobs, or is being woken.
    is_awake: Box<[AtomicBool]>,
}

impl Pool {
    /// With fewer workers, or `None`, if the system lacks room. Others then do their work.
    pub fn current() -> Option<Arc<Self>> {
        let (mut pool, wanted) = (POOL.get().lock(), num_threads().max(2) - 1);
        if pool.as_ref().is_none_or(|pool| pool.wanted != wanted) {
            // A thread that gets its stack and then no memory at all aborts the process.
            let workers = Some(room_for(wanted, STACK + 2 * ARENA)).filter(|&count| count > 0)?;
            let builder = rayon::ThreadPoolBuilder::new().num_threads(workers).stack_size(STACK);
            // Its scratch memory is there from the start, and not a late step in a long run.
            let builder =
                builder.start_handler(|_| _ = Scratch::<u8>::new(1).map(|mut all| all.fill(0)));
            *pool = Some(Arc::new(Self {
                wanted,
                workers: builder.thread_name(|index| format!("faltung-{index}")).build().ok()?,
                mailbox: Arc::new(Mailbox {
                    board: Board::default(),
                    solo: Mutex::new(None),
                    is_awake: (0..workers).map(|_| AtomicBool::new(false)).collect(),
                }),
            }));
        }
        pool.clone()
    }

    pub fn post(&self, job: &Arc<Job>) {
        self.mailbox.board.post(job);
        self.wake(job.width());
    }

    /// Offers work to the first worker, which may never get to it. It replaces an earlier offer.
    pub fn post_solo(&self, work: Solo) {
        *self.mailbox.solo.lock() = Some(work);
        self.mailbox.board.announce();
        self.wake(2);
    }

    /// Takes the place of the first worker in the jobs that it posts, until the condition holds.
    pub fn stand_in(&self, until: impl Fn() -> bool) {
        let (board, mut seen, mut spins) = (&self.mailbox.board, 0, 0);
        while !until() {
            match board.has_news(&mut seen).then(|| board.job()) {
                Some(Some(job)) if job.is_of_errand => job.work(1),
                _ => pause(&mut spins),
            }
        }
    }

    /// Of the workers below this rank, those that sleep.
    fn wake(&self, width: usize) {
        let mut seat = None;
        for (rank, is_awake) in (1..width).zip(&self.mailbox.is_awake) {
            if !is_awake.load(Relaxed) && !is_awake.swap(true, Acquire) {
                seat = seat.or_else(Seat::current);
                let mailbox = self.mailbox.clone();
                self.workers.spawn(move || {
                    seat.inspect(Seat::vacate);
                    mailbox.serve(rank)
                });
            }
        }
        if seat.is_some() {
            placement::make_way();
        }
    }
}

impl Mailbox {
    fn serve(&self, rank: usize) {
        let (mut seen, mut idle_since, mut spins) = (0, Instant::now(), 0);
        loop {
            if self.board.has_news(&mut seen) {
                if let Some(work) = (rank == 1).then(|| self.solo.lock().take()).flatten() {
                    work();
                    idle_since = Instant::now();
                }
                if let Some(job) = self.board.job().filter(|job| rank < job.width()) {
                    job.work(rank);
                    idle_since = Instant::now();
                }
            } else if spins % 32 == 0 && idle_since.elapsed() > LINGER {
                let is_awake = &self.is_awake[rank - 1];
                is_awake.store(false, Release);
                // A job posted just now found it awake, and called nobody.
                if !self.board.has_news(&mut { seen }) || is_awake.swap(true, Acquire) {
                    return;
                }
            }
            pause(&mut spins);
        }
    }
}
