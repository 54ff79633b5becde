//! The order of all work on a GPU.
//!
//! Work normally goes straight to the stream. A kernel that is still being compiled waits in a
//! backlog instead, with all that follows it. The caller runs on and asks for further kernels, and
//! so they compile in parallel. Whatever waits for the GPU empties the backlog first.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use cudarc::driver::sys;
use parking_lot::{Mutex, MutexGuard};

use super::driver::{Context, Driver, Properties};
use super::function::Launch;
use super::staging::Staging;
use crate::base::{Error, Result, error};

/// Enough for the training step of a deep network.
const LONGEST_BACKLOG: usize = 4096;

enum Work {
    Launch(Launch),
    Upload(Box<[u8]>, u64),
    Free(u64, usize),
}

impl Work {
    /// The memory that it keeps from other use while it waits.
    fn bytes(&self) -> usize {
        match self {
            Self::Launch(_) => 0,
            Self::Upload(bytes, _) => bytes.len(),
            Self::Free(_, bytes) => *bytes,
        }
    }
}

struct State {
    backlog: VecDeque<Work>,
    held_bytes: usize,
    /// Work that failed in the backlog has left tensors unwritten, so nothing may follow it.
    failure: Option<Error>,
    staging: Staging,
}

pub struct Queue {
    pub context: &'static Context,
    has_pools: bool,
    most_held_bytes: usize,
    /// Another library orders its work by our stream, so nothing may be held back from it.
    shared: AtomicBool,
    state: Mutex<State>,
}

impl Queue {
    pub fn new(context: &'static Context, device: &Properties) -> Self {
        let staging = Staging::new(context);
        Self {
            context,
            has_pools: device.has_pools,
            most_held_bytes: (device.total_memory / 8).min(4 << 30),
            shared: false.into(),
            state: State { backlog: VecDeque::new(), held_bytes: 0, failure: None, staging }.into(),
        }
    }

    pub fn launch(&self, launch: &Launch<&[u8]>) -> Result<()> {
        let mut state = self.advance(false)?;
        if state.backlog.is_empty() && (launch.function.is_ready() || self.shared.load(Relaxed)) {
            return launch.start(self.context);
        }
        state.hold(Work::Launch(launch.to_owned()));
        Ok(())
    }

    /// Queues a copy to the device. The host's bytes may change as soon as this returns.
    pub fn upload(&self, bytes: &[u8], address: u64) -> Result<()> {
        let mut state = self.advance(bytes.len() > self.most_held_bytes / 8)?;
        if state.backlog.is_empty() {
            return state.staging.upload(bytes, address);
        }
        state.hold(Work::Upload(bytes.into(), address));
        Ok(())
    }

    /// Frees an allocation, once the work that is queued has used it.
    pub fn free(&self, address: u64, bytes: usize) {
        // In a forked child the memory is lost anyway, and the lock may be held for good.
        if Driver::get().is_ok() {
            let mut state = self.state.lock();
            match state.backlog.is_empty() {
                true => self.free_now(address),
                false => state.hold(Work::Free(address, bytes)),
            }
        }
    }

    /// Takes back an allocation of this size that waits to be freed.
    pub fn reclaim(&self, bytes: usize) -> Result<Option<u64>> {
        let mut state = self.advance(false)?;
        let fits = |work: &Work| matches!(work, Work::Free(_, size) if *size == bytes);
        let found = state.backlog.iter().rposition(fits).and_then(|at| state.backlog.remove(at));
        let Some(Work::Free(address, _)) = found else { return Ok(None) };
        state.held_bytes -= bytes;
        Ok(Some(address))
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

    /// Waits for queued work, and gives back the buffers of uploads.
    pub fn release_staging(&self) -> Result<()> {
        self.advance(true)?.staging.release()
    }

    /// Starts the backlog's work as far as it is compiled, or if `all` or it is full, all of it.
    fn advance(&self, all: bool) -> Result<MutexGuard<'_, State>> {
        Driver::get()?;
        let mut state = self.state.lock();
        let all = all
            || state.backlog.len() >= LONGEST_BACKLOG
            || state.held_bytes > self.most_held_bytes;
        let is_due = |work: &Work| match work {
            Work::Launch(launch) => all || launch.function.is_ready(),
            _ => true,
        };
        while state.backlog.front().is_some_and(is_due) {
            let Some(work) = state.backlog.pop_front() else { break };
            state.held_bytes -= work.bytes();
            let outcome = match work {
                Work::Free(address, _) => {
                    self.free_now(address);
                    continue;
                }
                _ if state.failure.is_some() => continue,
                Work::Launch(launch) => launch.start(self.context),
                Work::Upload(bytes, address) => state.staging.upload(&bytes, address),
            };
            state.failure = outcome.err().map(|cause| {
                error!(Device, "an earlier op on cuda:{} failed: {cause}", self.context.ordinal)
            });
        }
        state.failure.clone().map_or(Ok(state), Err)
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

impl State {
    fn hold(&mut self, work: Work) {
        self.held_bytes += work.bytes();
        self.backlog.push_back(work);
    }
}
