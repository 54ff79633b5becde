//! The threads that compile kernels, and the message to a user who waits for them.

use std::io::{Write, stderr};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rayon::{ThreadPool, ThreadPoolBuilder};

/// A shorter wait needs no explanation.
const LONG_WAIT: Duration = Duration::from_secs(5);

/// Runs `job` on another thread, or on this one if there can be no other.
pub fn spawn(job: impl FnOnce() + Send + 'static) {
    // NVRTC recurses deeply.
    static POOL: LazyLock<Option<ThreadPool>> = LazyLock::new(|| {
        let named = ThreadPoolBuilder::new().thread_name(|index| format!("faltung-nvrtc-{index}"));
        named.stack_size(16 << 20).build().ok()
    });
    match &*POOL {
        Some(pool) => pool.spawn(job),
        None => job(),
    }
}

/// A stretch of compilations without a long pause between them.
struct Spell {
    start: Instant,
    latest: Instant,
    /// Time spent in the compiler, over all threads.
    spent: Duration,
    explained: bool,
}

/// Runs a compilation. The first time that they go on for long, it says so on standard error.
pub fn announcing<R>(compile: impl FnOnce() -> R) -> R {
    static SPELL: Mutex<Option<Spell>> = Mutex::new(None);
    let start = Instant::now();
    let result = compile();
    let (now, mut spell) = (Instant::now(), SPELL.lock());
    spell.take_if(|spell| !spell.explained && spell.latest + LONG_WAIT < start);
    let spell =
        spell.get_or_insert(Spell { start, latest: now, spent: Duration::ZERO, explained: false });
    spell.latest = now;
    spell.spent += now - start;
    if !spell.explained && spell.spent.min(now - spell.start) >= LONG_WAIT {
        spell.explained = true;
        _ = writeln!(
            stderr(),
            "faltung: compiling GPU kernels. They are kept on disk, so later runs start at once."
        );
    }
    result
}
