//! Uploads that overlap with the kernels queued before them.
//!
//! The host copies a piece into pinned memory, and a second stream takes it to a buffer on the
//! device at once. The target may still be in use by earlier kernels, so only a last, quick copy
//! within the device takes its turn on the main stream.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::ffi::c_void;
use std::ptr::null_mut;

use cudarc::driver::sys::{self, CUresult};

use super::driver::Context;
use crate::base::{ErrorKind, Result};

const DOING: &str = "copying to the GPU";
/// The driver puts this much into the stream's own commands, without waiting.
const SMALL: usize = 64 << 10;
const PIECE: usize = 4 << 20;
/// How many pieces the host can be ahead by.
const MOST_SLOTS: usize = 32;

pub struct Staging {
    context: &'static Context,
    /// Null until it is needed.
    stream: sys::CUstream,
    /// The one that was used longest ago is first.
    slots: VecDeque<StagingBuffer>,
}

// SAFETY: the driver's handles may be used from any thread, and the pinned memory is ours alone.
unsafe impl Send for Staging {}

/// The buffers of one piece. It must not be dropped before `emptied` has happened.
struct StagingBuffer {
    context: &'static Context,
    pinned: *mut c_void,
    device: u64,
    arrived: sys::CUevent,
    emptied: sys::CUevent,
}

impl Staging {
    pub fn new(context: &'static Context) -> Self {
        Self { context, stream: null_mut(), slots: VecDeque::new() }
    }

    /// Queues a copy. The host's bytes may change as soon as this returns.
    pub fn upload(&mut self, bytes: &[u8], address: u64) -> Result<()> {
        for (piece, address) in bytes.chunks(PIECE).zip((address..).step_by(PIECE)) {
            if piece.len() > SMALL && self.free_a_slot()? {
                self.slots.rotate_left(1);
                self.send(&self.slots[self.slots.len() - 1], piece, address)?;
            } else {
                upload_in_turn(self.context, piece, address)?;
            }
        }
        Ok(())
    }

    pub fn release(&mut self) -> Result<()> {
        self.context.synchronize().map(|()| self.slots.clear())
    }

    /// Sees to it that the first slot is idle. False if there is no memory for any.
    fn free_a_slot(&mut self) -> Result<bool> {
        let context = self.context;
        if self.stream.is_null() {
            let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
            // SAFETY: writes the handle, which is then kept for good.
            context.call(DOING, || unsafe { sys::cuStreamCreate(&mut self.stream, flags) })?;
        }
        if self.slots.front().map_or(Ok(false), StagingBuffer::is_idle)? {
            return Ok(true);
        }
        match (self.slots.len() < MOST_SLOTS).then(|| StagingBuffer::new(context)) {
            Some(Ok(slot)) => self.slots.push_front(slot),
            Some(Err(error)) if error.kind() != ErrorKind::Memory => return Err(error),
            _ => {
                let Some(oldest) = self.slots.front() else { return Ok(false) };
                // SAFETY: the event is live.
                context.call(DOING, || unsafe { sys::cuEventSynchronize(oldest.emptied) })?;
            }
        }
        Ok(true)
    }

    fn send(&self, slot: &StagingBuffer, piece: &[u8], address: u64) -> Result<()> {
        let (context, main, len) = (self.context, self.context.stream, piece.len());
        // SAFETY: the slot is idle and holds a piece, and the handles are live.
        unsafe {
            slot.pinned.cast::<u8>().copy_from_nonoverlapping(piece.as_ptr(), len);
            context.call(DOING, || {
                sys::cuMemcpyHtoDAsync_v2(slot.device, slot.pinned, len, self.stream)
            })?;
            context.call(DOING, || sys::cuEventRecord(slot.arrived, self.stream))?;
            context.call(DOING, || sys::cuStreamWaitEvent(main, slot.arrived, 0))?;
            context.call(DOING, || sys::cuMemcpyDtoDAsync_v2(address, slot.device, len, main))?;
            context.call(DOING, || sys::cuEventRecord(slot.emptied, main))
        }
    }
}

impl StagingBuffer {
    fn new(context: &'static Context) -> Result<Self> {
        let (arrived, emptied) = (null_mut(), null_mut());
        let mut slot = Self { context, pinned: null_mut(), device: 0, arrived, emptied };
        let flags = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        // SAFETY: each call writes one field. The pool's memory would belong to the main stream.
        unsafe {
            context.call(DOING, || sys::cuMemHostAlloc(&mut slot.pinned, PIECE, 0))?;
            context.call(DOING, || sys::cuMemAlloc_v2(&mut slot.device, PIECE))?;
            context.call(DOING, || sys::cuEventCreate(&mut slot.arrived, flags))?;
            context.call(DOING, || sys::cuEventCreate(&mut slot.emptied, flags))?;
        }
        Ok(slot)
    }

    fn is_idle(&self) -> Result<bool> {
        let mut idle = true;
        // SAFETY: the event is live.
        self.context.call(DOING, || match unsafe { sys::cuEventQuery(self.emptied) } {
            CUresult::CUDA_ERROR_NOT_READY => {
                idle = false;
                CUresult::CUDA_SUCCESS
            }
            status => status,
        })?;
        Ok(idle)
    }
}

impl Drop for StagingBuffer {
    fn drop(&mut self) {
        let Self { context, pinned, device, arrived, emptied } = *self;
        // SAFETY: nothing that is queued uses them, and each that exists is freed once.
        unsafe {
            if !pinned.is_null() {
                _ = context.call(DOING, || sys::cuMemFreeHost(pinned));
            }
            if device != 0 {
                _ = context.call(DOING, || sys::cuMemFree_v2(device));
            }
            for event in [arrived, emptied].into_iter().filter(|event| !event.is_null()) {
                _ = context.call(DOING, || sys::cuEventDestroy_v2(event));
            }
        }
    }
}

/// A plain copy on the main stream.
fn upload_in_turn(context: &Context, bytes: &[u8], address: u64) -> Result<()> {
    let host = bytes.as_ptr();
    // The kind stays 0 unless the driver has pinned the memory.
    let (mut attribute, mut kind) =
        (sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE, 0u32);
    let mut result = (&raw mut kind).cast();
    // SAFETY: the one attribute is written to a local of its type. The driver copies ordinary
    // memory aside before it returns; pinned memory it reads later, so that case waits.
    unsafe {
        context.call(DOING, || {
            sys::cuPointerGetAttributes(1, &mut attribute, &mut result, host as u64)
        })?;
        context.call(DOING, || {
            sys::cuMemcpyHtoDAsync_v2(address, host.cast(), bytes.len(), context.stream)
        })?;
    }
    if kind == 0 { Ok(()) } else { context.synchronize() }
}
