//! Chunks as tensors, on any device.

use std::ops::Range;

use smallvec::SmallVec;

use super::pipeline::Pipeline;
use super::signal::Port;
use super::state::State;
use super::step::Exchange;
use super::{Stream, at_once};
use crate::base::{Dims, Layout, Result, Spec, Tuple, ensure};
use crate::storage::{Array, Out};
use crate::tensor::Tensor;

struct Arrays<'a> {
    pipeline: &'a Pipeline,
    /// The ticks before the chunk.
    ticks: i64,
    inputs: &'a [Array],
    /// Each with the number of its first frame.
    outputs: SmallVec<[(Array, i64); 4]>,
}

impl Arrays<'_> {
    /// So many frames of a port from a place on, with time along its axis.
    fn view(&self, state: &State, port: &Port, count: usize, place: usize) -> Array {
        let mut layout = port.layout.clone();
        if let Some((axis, signal)) = port.axis.zip(port.running()) {
            (layout.shape[axis], layout.strides[axis]) =
                (count, self.pipeline.signals[signal].size);
        }
        state.array(place, layout, port.dtype)
    }
}

/// The frames of an array whose first has the number `first`, as far as it has them.
fn part(array: &Array, axis: usize, first: i64, frames: Range<i64>) -> Array {
    let within = |frame: i64| ((frame - first) as usize).min(array.shape()[axis]);
    let [start, end] = [frames.start, frames.end].map(within);
    array.with_layout(array.layout.slice(axis, start, end - start, 1))
}

impl Exchange for Arrays<'_> {
    fn fill(
        &mut self,
        state: &State,
        input: usize,
        frames: Range<i64>,
        place: usize,
    ) -> Result<()> {
        let (port, whole) = (&self.pipeline.inputs[input], &self.inputs[input]);
        let queue = self.view(state, port, (frames.end - frames.start) as usize, place);
        match port.axis.zip(self.pipeline.frames_per_tick(input)) {
            Some((axis, each)) => {
                Out(&queue).copy_from(&part(whole, axis, self.ticks * each, frames))
            }
            None => Out(&queue).copy_from(whole),
        }
    }

    fn drain(
        &mut self,
        state: &State,
        output: usize,
        frames: Range<i64>,
        place: usize,
    ) -> Result<()> {
        let (port, (whole, first)) = (&self.pipeline.outputs[output], &self.outputs[output]);
        let axis = port.axis.unwrap_or(0);
        let part = part(whole, axis, *first, frames);
        Out(&part).copy_from(&self.view(state, port, part.shape()[axis], place))
    }
}

impl Stream {
    /// Takes the next chunk of a model's only input, and gives for each output the frames that it
    /// settles, if any.
    ///
    /// The first chunk of a signal decides the batch size.
    pub fn push(&mut self, chunk: &Tensor) -> Result<Vec<Tensor>> {
        self.push_all(std::slice::from_ref(chunk))
    }

    /// Like [`push`](Self::push), with a chunk of each signal and the present value of each
    /// control. Those values count for all frames that this call computes.
    pub fn push_all(&mut self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        inputs.iter().try_for_each(|input| input.check_readable("a stream"))?;
        let inputs: SmallVec<[_; 4]> = inputs.iter().map(Tensor::array).collect();
        at_once(|| {
            let ticks = self.accept(&inputs)?;
            self.expect(ticks)?;
            self.with_arrays(&inputs, |stream, arrays| stream.take(ticks, arrays))
        })
    }

    /// Ends the signal, gives the frames that waited for its end, and resets the stream.
    pub fn flush(&mut self) -> Result<Vec<Tensor>> {
        at_once(|| {
            self.expect_end().inspect_err(|_| self.reset())?;
            self.with_arrays(&[], |stream, arrays| stream.take_end(arrays))
        })
    }

    /// Runs `body` with new outputs for the frames that the stream expects.
    fn with_arrays(
        &mut self,
        inputs: &[Array],
        body: impl FnOnce(&mut Self, &mut Arrays) -> Result<()>,
    ) -> Result<Vec<Tensor>> {
        let compiled = self.compiled.clone();
        let output = |(index, port): (usize, &Port)| {
            let mut shape = port.layout.shape.clone();
            shape[port.axis.unwrap_or(0)] = self.counts[index];
            let (layout, device) = (Layout::contiguous(&shape)?, self.state.device());
            Ok((Array::allocate(Spec { layout, dtype: port.dtype, device })?, self.firsts[index]))
        };
        let outputs =
            compiled.pipeline.outputs.iter().enumerate().map(output).collect::<Result<_>>()?;
        let mut arrays =
            Arrays { pipeline: &compiled.pipeline, ticks: self.state.ticks, inputs, outputs };
        body(self, &mut arrays)?;
        Ok(arrays.outputs.into_iter().map(|(array, _)| array.into()).collect())
    }

    /// Checks a chunk before anything changes, and gives its ticks.
    fn accept(&mut self, inputs: &[Array]) -> Result<i64> {
        let (ports, device) = (&self.pipeline().inputs, self.state.device());
        let (count, got) = (ports.len(), inputs.len());
        ensure!(count == got, Type, "stream: the model takes {count} inputs, but got {got}");
        let mut has_other_batch = false;
        for (port, input) in ports.iter().zip(inputs) {
            let (dtype, theirs) = (port.dtype, input.device);
            ensure!(input.dtype == dtype, Type, "stream: takes {dtype}, but got {}", input.dtype);
            ensure!(
                theirs == device,
                Device,
                "stream: the model is on {device}, but the chunk on {theirs}"
            );
            let differs =
                |axis: usize| Some(axis) != port.axis && input.shape()[axis] != port.shape()[axis];
            let size = |axis: usize| match Some(axis) == port.axis {
                true => "any".into(),
                false => port.shape()[axis].to_string(),
            };
            let first_fixed = usize::from(self.state.ticks == 0);
            ensure!(
                input.rank() == port.rank() && !(first_fixed..port.rank()).any(differs),
                Value,
                "stream: expected a {} of shape {}, but got {}; only the first chunk of a signal \
                 may change the batch size",
                if port.axis.is_some() { "chunk" } else { "control" },
                Tuple(&(0..port.rank()).map(size).collect::<Vec<String>>()),
                Tuple(input.shape())
            );
            has_other_batch |= (0..port.rank()).any(differs);
        }
        let ticks = self.ticks_of(|input| inputs[input].shape()[ports[input].axis.unwrap_or(0)])?;
        if has_other_batch {
            let shape = |((port, input), example): ((&Port, &Array), &Dims)| {
                let mut shape = input.layout.shape.clone();
                port.axis.iter().for_each(|&axis| shape[axis] = example[axis]);
                shape
            };
            let shapes = ports.iter().zip(inputs).zip(&self.compiled.shapes).map(shape).collect();
            let mut other = Self::for_shapes(&self.model, &self.pipeline().axes(), shapes)?;
            self.longest_chunk().map_or(Ok(()), |samples| other.prepare(samples))?;
            *self = other;
        }
        Ok(ticks)
    }

    /// Takes chunks of zeros, so that the code and the weights are in the caches.
    pub(super) fn rehearse(&mut self, ticks: i64) -> Result<()> {
        let zeros = |(input, port): (usize, &Port)| {
            let mut shape = port.layout.shape.clone();
            if let Some((axis, each)) = port.axis.zip(self.pipeline().frames_per_tick(input)) {
                shape[axis] = (ticks * each) as usize;
            }
            Tensor::zeros(&shape, port.dtype, self.state.device())
        };
        let inputs =
            self.pipeline().inputs.iter().enumerate().map(zeros).collect::<Result<Vec<_>>>()?;
        // The inputs mean nothing, and so neither does an error.
        for _ in 0..2 {
            _ = self.flush();
            _ = self.push_all(&inputs);
        }
        Ok(())
    }

    /// The one that it was prepared for.
    pub(super) fn longest_chunk(&self) -> Option<usize> {
        self.longest.map(|ticks| (ticks * self.pipeline().samples_per_tick()) as usize)
    }
}
