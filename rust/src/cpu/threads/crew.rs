//! Threads that have run out of tasks help with the jobs of the tasks that still run.
//!
//! A helper stays with one task to its end, and keeps its rank there, so that the data which one
//! kernel leaves in its cache is what the next one gives it.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::board::Board;
use super::pause;

/// A thread that runs tasks, and its helpers.
#[derive(Default)]
#[repr(align(128))]
pub struct Crew {
    pub board: Board,
    /// Its leader included. 0 while it has none.
    members: AtomicUsize,
    /// The members that it will have once the threads without a task have arrived.
    expected: usize,
}

impl Crew {
    pub fn size(&self) -> usize {
        self.members.load(Relaxed).max(self.expected)
    }

    /// Takes helpers while `tasks` runs.
    pub fn lead<R>(&self, tasks: impl FnOnce() -> R) -> R {
        self.members.store(1, Relaxed);
        let result = tasks();
        self.members.store(0, Relaxed);
        result
    }

    fn serve(&self, rank: usize) {
        let (mut seen, mut spins) = (0, 0);
        while self.members.load(Relaxed) > 0 {
            match self.board.has_news(&mut seen).then(|| self.board.job()) {
                Some(Some(job)) if rank < job.width() => job.work(rank),
                _ => pause(&mut spins),
            }
        }
    }
}

/// One for each of `width` threads that share `tasks`.
pub fn crews(tasks: usize, width: usize) -> Box<[Crew]> {
    (0..width).map(|_| Crew { expected: (width / tasks).max(1), ..Crew::default() }).collect()
}

/// Joins the smallest crew, again and again, until none has a leader. Threads of different `rank`
/// look at them in different orders, so that they seldom want the same place.
pub fn help(crews: &[Crew], rank: usize) {
    loop {
        let led = crews.iter().enumerate().filter_map(|(index, crew)| {
            let members = crew.members.load(Relaxed);
            (members > 0).then_some((members, index ^ rank, crew))
        });
        let Some((members, _, crew)) = led.min_by_key(|&(members, order, _)| (members, order))
        else {
            return;
        };
        if crew.members.compare_exchange(members, members + 1, Relaxed, Relaxed).is_ok() {
            crew.serve(members);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::panic::catch_unwind;
    use std::sync::Barrier;

    use super::*;
    use crate::cpu::team::tests::with_team;
    use crate::cpu::threads::{for_each, for_each_large};

    #[test]
    fn threads_without_a_task_join_the_jobs_of_those_that_have_one() {
        let everyone = Barrier::new(4);
        let meet = |_| {
            // It opens only if the inner tasks of both crews all run at once.
            for_each(2, |_| _ = everyone.wait());
            Ok(())
        };
        with_team(6, || for_each_large(2, &meet)).unwrap();
    }

    #[test]
    fn crews_within_crews_run_every_task_once() {
        for (threads, outer, middle) in [(2, 3, 2), (5, 2, 2), (16, 2, 3), (7, 9, 1), (3, 1, 4)] {
            let counts: Vec<_> = (0..outer * middle * 10).map(|_| AtomicUsize::new(0)).collect();
            let run = |first: usize| {
                for_each_large(middle, &|second| {
                    let own = &counts[(first * middle + second) * 10..][..10];
                    (0..20).for_each(|_| for_each(10, |i| _ = own[i].fetch_add(1, Relaxed)));
                    Ok(())
                })
            };
            with_team(threads, || for_each_large(outer, &run)).unwrap();
            assert!(counts.iter().all(|count| count.load(Relaxed) == 20));
        }
    }

    #[test]
    fn a_panic_in_a_crew_reaches_the_caller() {
        let failing = |_| {
            for_each(8, |index| assert_ne!(index, 7));
            Ok(())
        };
        assert!(catch_unwind(|| with_team(6, || for_each_large(2, &failing))).is_err());
    }
}
