//! Chunks in the caller's own memory.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ops::Range;

use super::Stream;
use super::pipeline::Pipeline;
use super::signal::Port;
use super::state::State;
use super::step::Exchange;
use crate::base::{DType, Device, Element, Result, ensure};
use crate::cpu::stream::{Frames, transfer_frames};

/// The elements of a chunk or a control in row-major order, made from a slice.
#[derive(Clone, Copy)]
pub struct Samples<'a> {
    address: *mut u8,
    len: usize,
    dtype: DType,
    borrow: PhantomData<&'a [u8]>,
}

/// Room for the frames of an output, made from a mutable slice.
pub struct SamplesMut<'a>(Samples<'a>);

impl<'a, T: Element> From<&'a [T]> for Samples<'a> {
    fn from(values: &'a [T]) -> Self {
        // SAFETY: they are those of the slice.
        unsafe { Self::from_raw_parts(values.as_ptr().cast(), values.len(), T::DTYPE) }
    }
}

impl<'a, T: Element> From<&'a mut [T]> for SamplesMut<'a> {
    fn from(values: &'a mut [T]) -> Self {
        // SAFETY: they are those of the slice.
        unsafe { Self::from_raw_parts(values.as_mut_ptr().cast(), values.len(), T::DTYPE) }
    }
}

impl Samples<'_> {
    /// # Safety
    /// So many elements must be aligned, and readable for as long as the result lives.
    pub unsafe fn from_raw_parts(address: *const u8, len: usize, dtype: DType) -> Self {
        Self { address: address.cast_mut(), len, dtype, borrow: PhantomData }
    }
}

impl SamplesMut<'_> {
    /// # Safety
    /// So many elements must be aligned, and writable for as long as the result lives. Nothing else
    /// may use them meanwhile.
    pub unsafe fn from_raw_parts(address: *mut u8, len: usize, dtype: DType) -> Self {
        Self(Samples { address, len, dtype, borrow: PhantomData })
    }
}

/// The memory that a stream has been lent, while the stream itself is busy.
struct Lent<'a> {
    pipeline: &'a Pipeline,
    ticks: i64,
    memory: &'a [Frames],
    firsts: &'a [i64],
}

impl Lent<'_> {
    /// The block that some frames make, and its views in the queue and in the caller's memory,
    /// whose first frame has the number `first`.
    fn views(
        &self,
        port: &Port,
        (whole, first): (Frames, i64),
        frames: Range<i64>,
        queue: *mut u8,
    ) -> ([usize; 3], [(*mut u8, [usize; 3]); 2]) {
        let (outer, inner) = port.shape().split_at(port.axis.unwrap_or(0));
        let [outer, inner] = [outer, inner].map(|sizes| sizes.iter().product());
        let [start, end] =
            [frames.start, frames.end].map(|x| ((x - first) as usize).min(whole.step));
        let size = port.running().map_or(0, |signal| self.pipeline.signals[signal].size);
        let at =
            |address: *mut u8, elements: usize| address.wrapping_add(elements * port.dtype.size());
        let ours = (at(queue, port.layout.offset), [inner, size, 1]);
        let theirs = (at(whole.address, start * inner), [whole.step * inner, inner, 1]);
        ([outer, end - start, inner], [ours, theirs])
    }
}

impl Exchange for Lent<'_> {
    fn fill(
        &mut self,
        state: &State,
        input: usize,
        frames: Range<i64>,
        place: usize,
    ) -> Result<()> {
        let (port, each) = (&self.pipeline.inputs[input], self.pipeline.frames_per_tick(input));
        let whole = (self.memory[input], self.ticks * each.unwrap_or(0));
        let (sizes, [ours, theirs]) = self.views(port, whole, frames, state.address(place));
        // SAFETY: the queue has room for the frames, and the chunk has them.
        unsafe { transfer_frames(port.dtype, sizes, [theirs, ours]) };
        Ok(())
    }

    fn drain(
        &mut self,
        state: &State,
        output: usize,
        frames: Range<i64>,
        place: usize,
    ) -> Result<()> {
        let port = &self.pipeline.outputs[output];
        let whole = (self.memory[self.pipeline.inputs.len() + output], self.firsts[output]);
        let (sizes, views) = self.views(port, whole, frames, state.address(place));
        // SAFETY: the queue has the frames, and the caller's memory was seen to have room.
        unsafe { transfer_frames(port.dtype, sizes, views) };
        Ok(())
    }
}

impl Stream {
    /// Like [`push_all`](Self::push_all), from and into the caller's memory, for a model on the
    /// CPU. Returns how many frames each output got. They fill the start of its memory in row-major
    /// order.
    ///
    /// The length of the chunk follows from the number of its elements. If an output has too little
    /// room, the call fails and nothing changes; [`most_frames`](Self::most_frames) is always
    /// enough.
    pub fn push_into<'a>(
        &mut self,
        inputs: impl IntoIterator<Item: Into<Samples<'a>>>,
        outputs: impl IntoIterator<Item: Into<SamplesMut<'a>>>,
    ) -> Result<&[usize]> {
        self.borrow_inputs(&mut inputs.into_iter().map(Into::into))?;
        let ticks = self.ticks_of(|input| self.lent[input].step)?;
        self.expect(ticks)?;
        self.borrow_outputs(&mut outputs.into_iter().map(Into::into))?;
        self.with_lent(&|stream, lent| stream.take(ticks, lent))
    }

    /// Like [`flush`](Self::flush), with the outputs of [`push_into`](Self::push_into).
    pub fn flush_into<'a>(
        &mut self,
        outputs: impl IntoIterator<Item: Into<SamplesMut<'a>>>,
    ) -> Result<&[usize]> {
        self.expect_end().inspect_err(|_| self.reset())?;
        self.borrow_outputs(&mut outputs.into_iter().map(Into::into))?;
        self.with_lent(&|stream, lent| stream.take_end(lent))
    }

    fn with_lent(&mut self, body: &dyn Fn(&mut Self, &mut Lent) -> Result<()>) -> Result<&[usize]> {
        let (compiled, ticks) = (self.compiled.clone(), self.state.ticks);
        let (memory, firsts) = (std::mem::take(&mut self.lent), std::mem::take(&mut self.firsts));
        let outcome = body(
            self,
            &mut Lent { pipeline: &compiled.pipeline, ticks, memory: &memory, firsts: &firsts },
        );
        (self.lent, self.firsts) = (memory, firsts);
        outcome.map(|()| &self.counts[..])
    }

    fn borrow_inputs(&mut self, inputs: &mut dyn Iterator<Item = Samples>) -> Result<()> {
        let lent = &mut self.lent;
        for_each("input", &self.compiled.pipeline.inputs, inputs, |index, port, given| {
            let (size, len) = (port.layout.numel(), given.len);
            let frames = if port.axis.is_some() { len / size } else { 1 };
            let multiple = if port.axis.is_some() { "a multiple of " } else { "" };
            ensure!(
                frames * size == len,
                Value,
                "stream: input {index} needs {multiple}{size} elements, but has {len}"
            );
            lent[index] = Frames { address: given.address, step: frames };
            Ok(())
        })
    }

    fn borrow_outputs(&mut self, outputs: &mut dyn Iterator<Item = SamplesMut>) -> Result<()> {
        ensure!(
            self.state.device() == Device::Cpu,
            Device,
            "stream: only a model on the CPU writes into the caller's memory"
        );
        let (pipeline, counts) = (&self.compiled.pipeline, &self.counts);
        let lent = &mut self.lent[pipeline.inputs.len()..];
        for_each("output", &pipeline.outputs, outputs.map(|room| room.0), |index, port, room| {
            let (needed, len) = (counts[index].saturating_mul(port.layout.numel()), room.len);
            ensure!(
                needed <= len,
                Value,
                "stream: output {index} needs room for {needed} elements, but has {len}"
            );
            lent[index] = Frames { address: room.address, step: counts[index] };
            Ok(())
        })
    }
}

/// Visits each port with its memory, if there is one of its dtype for each.
fn for_each<'a>(
    kind: &str,
    ports: &[Port],
    given: impl Iterator<Item = Samples<'a>>,
    mut visit: impl FnMut(usize, &Port, Samples) -> Result<()>,
) -> Result<()> {
    let (count, mut got) = (ports.len(), 0);
    for samples in given {
        if let Some(port) = ports.get(got) {
            let (ours, theirs) = (port.dtype, samples.dtype);
            ensure!(ours == theirs, Type, "stream: {kind} {got} is {ours}, but got {theirs}");
            visit(got, port, samples)?;
        }
        got += 1;
    }
    ensure!(got == count, Type, "stream: the model has {count} {kind}s, but got {got}");
    Ok(())
}
