//! The order of all work on a GPU.
//!
//! Work normally goes straight to the stream. Two things hold it back, and whatever waits for the
//! GPU empties both first.
//!
//! - While a thread is [`Buffering`], its launches collect in the command buffer, which is submitted
//!   as one CUDA graph if the same kernels have come before. Any other work submits it too. A
//!   [`capture`] keeps its thread's launches, for [`Queue::replay`].
//! - A kernel that is still being compiled waits in the backlog, with all that follows it. The
//!   caller runs on and asks for further kernels, and so they compile in parallel.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use cudarc::driver::sys;
use parking_lot::{Mutex, MutexGuard};

use super::buffering::Buffering;
use super::capture;
use super::driver::{Context, Driver, Properties};
use super::function::Launch;
use super::graph::{self, GraphCache, GraphExec};
use super::staging::Staging;
use crate::base::{Error, Result, error};

/// Enough for the training step of a deep network.
const LONGEST_BACKLOG: usize = 4096;

enum Command {
    Launch(Launch),
    Upload(Box<[u8]>, u64),
    Free(u64, usize),
}

impl Command {
    /// The memory that it keeps from other use while it waits.
    fn bytes(&self) -> usize {
        match self {
            Self::Launch(_) => 0,
            Self::Upload(bytes, _) => bytes.len(),
            Self::Free(_, bytes) => *bytes,
        }
    }
}

/// It comes after all of the backlog.
#[derive(Default)]
struct CommandBuffer {
    launches: Vec<Launch>,
    /// Of memory that the launches may use.
    frees: Vec<Command>,
    freed_bytes: usize,
    /// Whether a capture keeps any of the launches. It has its own graphs, so none is cached.
    is_captured: bool,
}

struct Pending {
    backlog: VecDeque<Command>,
    backlog_bytes: usize,
    buffer: CommandBuffer,
    /// Work that failed after its op returned has left tensors unwritten, so nothing may follow it.
    failure: Option<Error>,
    graphs: GraphCache,
    staging: Staging,
}

pub struct Queue {
    pub context: &'static Context,
    /// The most memory that may lie idle for the sake of work that is held back.
    pub most_idle_bytes: usize,
    has_pools: bool,
    /// Another library orders its work by our stream, so nothing may stay in the backlog.
    shared: AtomicBool,
    pending: Mutex<Pending>,
}

impl Queue {
    pub fn new(context: &'static Context, device: &Properties) -> Self {
        let pending = Pending {
            backlog: VecDeque::new(),
            backlog_bytes: 0,
            buffer: CommandBuffer::default(),
            failure: None,
            graphs: GraphCache::default(),
            staging: Staging::new(context),
        };
        Self {
            context,
            most_idle_bytes: (device.total_memory / 8).min(4 << 30),
            has_pools: device.has_pools,
            shared: false.into(),
            pending: pending.into(),
        }
    }

    pub fn launch(&self, launch: &Launch<&[u8]>) -> Result<()> {
        if let Some(capacity) = Buffering::note_launch() {
            return self.buffer(launch, capacity);
        }
        let mut pending = self.advance(false)?;
        if pending.backlog.is_empty() && (launch.function.is_ready() || self.shared.load(Relaxed)) {
            return launch.start(self.context);
        }
        pending.hold(Command::Launch(launch.to_owned()));
        Ok(())
    }

    fn buffer(&self, launch: &Launch<&[u8]>, capacity: usize) -> Result<()> {
        launch.function.check()?;
        let launch = launch.to_owned();
        let is_captured = capture::keep(self.context.ordinal, &launch)?;
        let mut pending = self.lock()?;
        let buffer = &mut pending.buffer;
        buffer.launches.push(launch);
        buffer.is_captured |= is_captured;
        if buffer.launches.len() >= capacity || buffer.freed_bytes > self.most_idle_bytes {
            self.submit_buffer(&mut pending);
        }
        pending.check()
    }

    /// Queues launches that were kept from a command buffer, as the graph that is kept with them.
    pub fn replay(&self, launches: &[Launch], slot: &mut Option<GraphExec>) -> Result<()> {
        let mut pending = self.advance(true)?;
        if !self.launch_graph(&mut pending, launches, slot) {
            launches.iter().for_each(|launch| pending.hold(Command::Launch(launch.to_owned())));
            self.run_backlog(&mut pending, true);
        }
        pending.check()
    }

    /// Queues a copy to the device. The host's bytes may change as soon as this returns.
    pub fn upload(&self, bytes: &[u8], address: u64) -> Result<()> {
        let mut pending = self.advance(bytes.len() > self.most_idle_bytes / 8)?;
        if pending.backlog.is_empty() {
            return pending.staging.upload(bytes, address);
        }
        pending.hold(Command::Upload(bytes.into(), address));
        Ok(())
    }

    /// Frees an allocation, once the work that is queued has used it.
    pub fn free(&self, address: u64, bytes: usize) {
        let Ok(mut pending) = self.lock() else { return };
        if !pending.buffer.launches.is_empty() {
            pending.buffer.frees.push(Command::Free(address, bytes));
            pending.buffer.freed_bytes += bytes;
        } else if !pending.backlog.is_empty() {
            pending.hold(Command::Free(address, bytes));
        } else {
            self.free_now(address);
        }
    }

    /// Takes back an allocation of this size that waits in the backlog to be freed.
    pub fn reclaim(&self, bytes: usize) -> Result<Option<u64>> {
        let mut pending = self.lock()?;
        self.run_backlog(&mut pending, false);
        pending.check()?;
        let fits = |command: &Command| matches!(command, Command::Free(_, size) if *size == bytes);
        let position = pending.backlog.iter().rposition(fits);
        let found = position.and_then(|position| pending.backlog.remove(position));
        let Some(Command::Free(address, _)) = found else { return Ok(None) };
        pending.backlog_bytes -= bytes;
        Ok(Some(address))
    }

    /// Ends the command buffer.
    pub fn submit(&self) -> Result<()> {
        self.advance(false).map(drop)
    }

    /// Hands the stream all that was queued.
    pub fn flush(&self) -> Result<()> {
        self.advance(true).map(drop)
    }

    /// Readies the stream for another library.
    pub fn share(&self) -> Result<()> {
        self.shared.store(true, Relaxed);
        self.flush()
    }

    pub fn synchronize(&self) -> Result<()> {
        self.flush().and_then(|()| self.context.synchronize())
    }

    /// Waits for queued work, and copies from the device.
    pub fn download(&self, address: u64, bytes: &mut [u8]) -> Result<()> {
        self.flush()?;
        let (host, stream) = (bytes.as_mut_ptr().cast(), self.context.stream);
        // SAFETY: the slice has that length, and stays borrowed until the stream has finished.
        self.context.call("copying from the GPU", || unsafe {
            sys::cuMemcpyDtoHAsync_v2(host, address, bytes.len(), stream)
        })?;
        self.context.synchronize()
    }

    /// Waits for queued work, and gives back the graphs and the buffers of uploads.
    pub fn release_spare(&self) -> Result<()> {
        let mut pending = self.advance(true)?;
        pending.graphs = GraphCache::default();
        pending.staging.release()
    }

    /// Fails in a forked child, where the lock may be held for good.
    fn lock(&self) -> Result<MutexGuard<'_, Pending>> {
        Driver::get().map(|_| self.pending.lock())
    }

    /// Submits the command buffer, and runs the backlog.
    fn advance(&self, all: bool) -> Result<MutexGuard<'_, Pending>> {
        let mut pending = self.lock()?;
        self.submit_buffer(&mut pending);
        self.run_backlog(&mut pending, all);
        pending.check().map(|()| pending)
    }

    fn submit_buffer(&self, pending: &mut Pending) {
        if pending.buffer.launches.is_empty() {
            return;
        }
        let CommandBuffer { mut launches, frees, is_captured, .. } =
            std::mem::take(&mut pending.buffer);
        let mut graphs = std::mem::take(&mut pending.graphs);
        if !is_captured
            && let Some(slot) = graphs.slot(&launches)
            && self.launch_graph(pending, &launches, slot)
        {
            launches.clear();
        }
        pending.graphs = graphs;
        for command in launches.into_iter().map(Command::Launch).chain(frees) {
            pending.hold(command);
        }
        self.run_backlog(pending, self.shared.load(Relaxed));
    }

    /// Runs the backlog and then a graph. False if the launches must still be made one by one.
    fn launch_graph(
        &self,
        pending: &mut Pending,
        launches: &[Launch],
        slot: &mut Option<GraphExec>,
    ) -> bool {
        self.run_backlog(pending, true);
        if pending.failure.is_none() {
            match graph::launch(self.context, launches, slot) {
                Ok(started) => return started,
                Err(cause) => pending.failure = self.late_failure(Err(cause)),
            }
        }
        true
    }

    /// Starts the backlog's work as far as it is compiled, or if `all` or it is full, all of it.
    fn run_backlog(&self, pending: &mut Pending, all: bool) {
        let all = all
            || pending.backlog.len() >= LONGEST_BACKLOG
            || pending.backlog_bytes > self.most_idle_bytes;
        let is_due = |command: &Command| match command {
            Command::Launch(launch) => all || launch.function.is_ready(),
            _ => true,
        };
        while pending.backlog.front().is_some_and(is_due) {
            let Some(command) = pending.backlog.pop_front() else { break };
            pending.backlog_bytes -= command.bytes();
            let outcome = match command {
                Command::Free(address, _) => {
                    self.free_now(address);
                    continue;
                }
                _ if pending.failure.is_some() => continue,
                Command::Launch(launch) => launch.start(self.context),
                Command::Upload(bytes, address) => pending.staging.upload(&bytes, address),
            };
            pending.failure = self.late_failure(outcome);
        }
    }

    fn late_failure(&self, outcome: Result<()>) -> Option<Error> {
        let ordinal = self.context.ordinal;
        outcome.err().map(|cause| error!(Device, "an earlier op on cuda:{ordinal} failed: {cause}"))
    }

    fn free_now(&self, address: u64) {
        // This fails on a broken device alone, where the memory is lost anyway.
        // SAFETY: the address came from the matching allocator, and is freed once.
        _ = self.context.call("freeing memory", || unsafe {
            match self.has_pools {
                true => sys::cuMemFreeAsync(address, self.context.stream),
                false => sys::cuMemFree_v2(address),
            }
        });
    }
}

impl Pending {
    fn hold(&mut self, command: Command) {
        self.backlog_bytes += command.bytes();
        self.backlog.push_back(command);
    }

    fn check(&self) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)
    }
}
