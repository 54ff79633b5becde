//! Keeps what a thread puts in the command buffer, with its memory, to be launched again.
//!
//! The launches also run, as all buffered ones do. The stream is never in CUDA's capture mode, which
//! would concern every thread and library that uses it, and would lose a step that it refuses.

use std::cell::RefCell;
use std::sync::Arc;

use parking_lot::Mutex;
use xxhash_rust::xxh3::xxh3_64;

use super::arena::Arena;
use super::buffering::{Buffering, submit};
use super::function::Launch;
use super::gpu::Gpu;
use super::graph::GraphExec;
use super::memory::DeviceMemory;
use super::outline::Outline;
use crate::base::{Device, RandomKey, Result, bail};

thread_local! {
    /// With the mode of buffering to go back to.
    static RUNNING: RefCell<Option<(Box<Capture>, Buffering)>> = const { RefCell::new(None) };
}

/// The state of a generator.
pub type KeySource = Arc<Mutex<RandomKey>>;

/// What ran between a `start` and the next `stop`.
#[derive(Default)]
struct Part {
    launches: Vec<Launch>,
    /// The generator of each draw.
    draws: Vec<KeySource>,
    /// Each launch that has a random key, and the draw that gave it, counted over all parts.
    keyed: Vec<(usize, usize)>,
    graph: Option<GraphExec>,
}

#[derive(Default)]
pub struct Capture {
    /// Of the GPU that was used first.
    ordinal: Option<usize>,
    arena: Arena,
    constants: Vec<Arc<DeviceMemory>>,
    parts: Vec<Part>,
    /// The keys that the latest run has drawn so far.
    keys: Vec<RandomKey>,
    pub outline: Outline,
    /// The first thing that the step did and that a replay would not.
    pub obstacle: Option<&'static str>,
}

impl Capture {
    /// Begins a new part, on this thread.
    pub fn start(mut self: Box<Self>) {
        // Between parts the host may read what a later part left in the last replay, so no earlier
        // part may use that memory for a temporary.
        self.arena.seal();
        self.outline.push(self.parts.len() as u64);
        self.parts.push(Part::default());
        RUNNING.set(Some((self, Buffering::Long.begin())));
    }

    /// Ends this thread's part. Also returns whether its launches could be submitted.
    pub fn stop() -> Option<(Box<Self>, Result<()>)> {
        let (capture, outer) = RUNNING.take()?;
        Some((capture, if outer.restore() { submit() } else { Ok(()) }))
    }

    pub fn has_kernels(&self, part: usize) -> bool {
        !self.parts[part].launches.is_empty()
    }

    /// Queues a part again, with fresh random keys. A replay must queue all of them, in order.
    pub fn replay(&mut self, part: usize) -> Result<()> {
        if part == 0 {
            self.keys.clear();
        }
        let Part { launches, draws, keyed, graph } = &mut self.parts[part];
        self.keys.extend(draws.iter().map(|source| source.lock().advance()));
        for &(launch, draw) in keyed.iter() {
            launches[launch].set_key(self.keys[draw]);
        }
        let Some(ordinal) = self.ordinal.filter(|_| !launches.is_empty()) else { return Ok(()) };
        let gpu = Gpu::get(ordinal)?;
        gpu.with_fault_record(|_| gpu.queue.replay(launches, graph))
    }

    fn forbid(&mut self, what: &'static str) -> Result<()> {
        self.obstacle.get_or_insert(what);
        bail!(Device, "cuda.graph: the step cannot be replayed, since it {what}")
    }

    fn bind(&mut self, ordinal: usize) -> Result<()> {
        match *self.ordinal.get_or_insert(ordinal) == ordinal {
            true => Ok(()),
            false => self.forbid("uses more than one GPU"),
        }
    }

    fn part(&mut self) -> &mut Part {
        self.parts.last_mut().expect("a running capture has a part")
    }
}

fn if_running<R>(act: impl FnOnce(&mut Capture) -> Result<R>) -> Result<Option<R>> {
    // A tensor that dies with its thread may still be computed then.
    let outcome = RUNNING.try_with(|running| Some(act(&mut running.borrow_mut().as_mut()?.0)));
    outcome.ok().flatten().transpose()
}

/// Announces something that a replay cannot do. `what` continues "the step ...".
pub fn forbid(what: &'static str) -> Result<()> {
    if_running(|capture| capture.forbid(what)).map(drop)
}

/// Announces that a generator has given a key.
pub fn note_draw(source: &KeySource, key: RandomKey, device: Device) -> Result<()> {
    let noted = if_running(|capture| {
        if device == Device::Cpu {
            capture.forbid("draws random numbers on the CPU; draw them on the GPU")?;
        } else if capture.keys.contains(&key) {
            capture.forbid("draws from two generators in the same state; seed them differently")?;
        }
        capture.outline.push(Arc::as_ptr(source).addr() as u64);
        capture.keys.push(key);
        capture.part().draws.push(source.clone());
        Ok(())
    });
    noted.map(drop)
}

/// Offers a launch that enters a command buffer. Returns whether a capture keeps it.
pub(super) fn keep(ordinal: usize, launch: &Launch) -> Result<bool> {
    let kept = if_running(|capture| {
        capture.bind(ordinal)?;
        let draw = launch.key().and_then(|key| capture.keys.iter().rposition(|&k| k == key));
        capture.outline.push_launch(launch, draw, &capture.arena);
        let Part { launches, keyed, .. } = capture.part();
        keyed.extend(draw.map(|draw| (launches.len(), draw)));
        launches.push(launch.to_owned());
        Ok(())
    });
    Ok(kept?.is_some())
}

/// Memory of the running capture, if there is one.
pub(super) fn allocate(gpu: &Gpu, bytes: usize) -> Result<Option<Arc<DeviceMemory>>> {
    if_running(|capture| {
        capture.bind(gpu.context.ordinal)?;
        capture.arena.allocate(gpu.pool, bytes)
    })
}

/// Where the running capture, if there is one, keeps these bytes of the host.
pub(super) fn constant(gpu: &Gpu, bytes: &[u8]) -> Result<Option<u64>> {
    if_running(|capture| {
        capture.bind(gpu.context.ordinal)?;
        let memory = capture.arena.allocate_new(gpu.pool, bytes.len())?;
        let address = memory.address;
        capture.constants.push(memory);
        capture.outline.push(xxh3_64(bytes));
        gpu.queue.upload(bytes, address).map(|()| address)
    })
}
