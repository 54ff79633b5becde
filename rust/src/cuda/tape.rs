//! Notes the kernels that this thread launches, so that they can become a graph.
//!
//! They also run, as they always do. The stream is never in CUDA's capture mode, which would
//! concern every thread and library that uses it, and would lose the step that cannot be captured.

use std::cell::RefCell;
use std::sync::Arc;

use parking_lot::Mutex;
use xxhash_rust::xxh3::Xxh3;

use super::arena::{Arena, Block};
use super::function::Launch;
use super::memory::Pool;
use super::words::Words;
use crate::base::{Device, ErrorKind, RandomKey, Result, ensure};

thread_local! {
    static RUNNING: RefCell<Option<Box<Tape>>> = const { RefCell::new(None) };
}

/// The state of a generator.
pub type KeySource = Arc<Mutex<RandomKey>>;

pub(super) struct Noted {
    pub launch: Launch,
    /// The word at which its random key lies, and the draw that gave it.
    pub key: Option<(usize, usize)>,
}

/// What ran between a `start` and the next `stop`.
#[derive(Default)]
pub(super) struct Part {
    pub launches: Vec<Noted>,
    pub draws: Vec<KeySource>,
}

pub struct Tape {
    /// That of the GPU that was used first.
    pub(super) pool: Option<&'static Pool>,
    pub(super) arena: Arena,
    pub(super) parts: Vec<Part>,
    /// The key of each draw, over all parts.
    keys: Vec<RandomKey>,
    digest: Xxh3,
    /// Whether an obstacle is an error where it happens.
    strict: bool,
    obstacle: Option<String>,
}

impl Tape {
    pub fn new(strict: bool) -> Box<Self> {
        let (arena, parts, keys, digest) = Default::default();
        Box::new(Self { pool: None, arena, parts, keys, digest, strict, obstacle: None })
    }

    /// Begins a new part, on this thread.
    pub fn start(mut self: Box<Self>) {
        self.parts.push(Part::default());
        self.digest.update(b"part");
        RUNNING.set(Some(self));
    }

    pub fn stop() -> Option<Box<Self>> {
        RUNNING.take()
    }

    /// The first thing that the step did and that a replay would not.
    pub fn obstacle(&self) -> Option<&str> {
        self.obstacle.as_deref()
    }

    /// Equal for two tapes of the same work, whatever their own memory and random keys.
    pub fn digest(&self) -> u128 {
        self.digest.digest128()
    }

    fn forbid(&mut self, what: &str) -> Result<()> {
        self.obstacle.get_or_insert_with(|| what.into());
        self.arena = Arena::default();
        ensure!(!self.strict, Device, "cuda.graph: the step cannot be replayed, since it {what}");
        Ok(())
    }

    /// Whether there is still a point in noting work, and this is the tape's GPU.
    fn covers(&mut self, pool: &'static Pool) -> Result<bool> {
        if !std::ptr::eq(*self.pool.get_or_insert(pool), pool) {
            self.forbid("uses more than one GPU")?;
        }
        Ok(self.obstacle.is_none())
    }

    fn part(&mut self) -> &mut Part {
        self.parts.last_mut().expect("a running tape has a part")
    }

    fn note(&mut self, launch: &Launch<&[u8]>, words: Words) {
        let (whole, rest) = launch.args.as_chunks::<8>();
        let word = |at: usize| u64::from_ne_bytes(whole[at]);
        let key = words.key.and_then(|at| {
            let used = RandomKey { seed: word(at), stream: word(at + 1) };
            Some((at, self.keys.iter().rposition(|key| *key == used)?))
        });
        let mut add =
            |pair: [u64; 2]| self.digest.update(pair.map(u64::to_ne_bytes).as_flattened());
        add([std::ptr::from_ref(launch.function) as u64, launch.blocks.into()]);
        for at in words.opaque..whole.len() {
            add(match key {
                Some((start, draw)) if (start..start + 2).contains(&at) => [u64::MAX, draw as u64],
                _ if words.is_address(at) => self.arena.locate(word(at)).unwrap_or([0, word(at)]),
                _ => [0, word(at)],
            });
        }
        self.digest.update(rest);
        self.part().launches.push(Noted { launch: launch.to_owned(), key });
    }
}

fn if_running<R>(act: impl FnOnce(&mut Tape) -> Result<Option<R>>) -> Result<Option<R>> {
    // A tensor that dies with its thread may still be computed then.
    let outcome = RUNNING.try_with(|tape| tape.borrow_mut().as_deref_mut().map(act));
    outcome.ok().flatten().unwrap_or(Ok(None))
}

/// Announces something that a replay cannot do. `what` continues "the step ...".
pub fn forbid(what: &str) -> Result<()> {
    if_running(|tape| tape.forbid(what).map(Some)).map(drop)
}

/// Announces that a generator has given a key.
pub fn note_draw(source: &KeySource, key: RandomKey, device: Device) -> Result<()> {
    let noted = if_running(|tape| {
        if device == Device::Cpu {
            tape.forbid("draws random numbers on the CPU; draw them on the GPU")?;
        } else if tape.keys.contains(&key) {
            tape.forbid("draws from two generators in the same state; seed them differently")?;
        }
        tape.digest.update(&(Arc::as_ptr(source) as usize).to_ne_bytes());
        tape.keys.push(key);
        tape.part().draws.push(source.clone());
        Ok(Some(()))
    });
    noted.map(drop)
}

pub(super) fn note_launch(pool: &'static Pool, launch: &Launch<&[u8]>, words: Words) -> Result<()> {
    if_running(|tape| Ok(tape.covers(pool)?.then(|| tape.note(launch, words)))).map(drop)
}

/// Memory of the running tape, if there is one.
pub(super) fn allocate(pool: &'static Pool, bytes: usize) -> Result<Option<Block>> {
    if_running(|tape| match tape.covers(pool)?.then(|| tape.arena.allocate(pool, bytes)) {
        // The pool wastes less, and may still have room.
        Some(Err(error)) if error.kind() == ErrorKind::Memory && !tape.strict => {
            tape.forbid("needs too much memory").map(|()| None)
        }
        outcome => outcome.transpose(),
    })
}

/// Where the running tape, if there is one, keeps these bytes of the host.
pub(super) fn constant(pool: &'static Pool, bytes: &[u8]) -> Result<Option<u64>> {
    if_running(|tape| {
        if !tape.covers(pool)? {
            return Ok(None);
        }
        let address = tape.arena.allocate_for_good(pool, bytes.len())?;
        tape.digest.update(bytes);
        pool.queue.upload(bytes, address).map(|()| Some(address))
    })
}
