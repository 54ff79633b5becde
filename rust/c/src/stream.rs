//! Running a model chunk by chunk.

use crate::model::{Model, cleared, free};
use crate::status::{Result, Status, guarded, invalid, present};
use crate::tensor::{self, Tensor};

/// In place of a time axis, this marks a control: an input that comes whole with each chunk.
pub const FALTUNG_CONTROL: i32 = -1;

/// A model with the state of one signal. It shares the model's weights, and one thread at a time
/// may use it.
pub struct Stream {
    inner: faltung::Stream,
    inputs: Vec<Tensor>,
    input_axes: Vec<Option<usize>>,
    outputs: Vec<Tensor>,
    output_axes: Vec<usize>,
}

/// What a stream gives. The arrays live as long as the stream.
#[repr(C)]
pub struct StreamInfo {
    /// Each has no data, and a shape and a capacity that hold whatever one push of up to the
    /// longest chunk, or a flush, can give.
    pub outputs: *const Tensor,
    /// For each output, the dimension that is time.
    pub time_axes: *const usize,
    /// How many outputs there are.
    pub output_count: usize,
    /// How many input samples past its own time an output frame waits for, at most.
    pub delay: usize,
    /// The most input samples that one output frame depends on, or `PTRDIFF_MAX` without a limit.
    pub receptive_field: usize,
}

impl Stream {
    fn new(model: &Model, axes: &[i32], longest_chunk: usize) -> Result<Self> {
        let axis = |&axis: &i32| match axis {
            FALTUNG_CONTROL => Ok(None),
            _ => usize::try_from(axis)
                .map(Some)
                .map_err(|_| invalid(format!("{axis} is no time axis"))),
        };
        let input_axes = axes.iter().map(axis).collect::<Result<Vec<_>>>()?;
        let mut inner = faltung::Stream::new(&model.frozen, &input_axes)?;
        inner.prepare(longest_chunk)?;
        let (mut outputs, mut output_axes) = (vec![], vec![]);
        for ((dtype, mut shape, axis), frames) in
            inner.outputs().into_iter().zip(inner.most_frames(longest_chunk)?)
        {
            shape[axis] = frames;
            outputs.push(Tensor::describing(dtype, &shape)?);
            output_axes.push(axis);
        }
        Ok(Self { inner, inputs: model.inputs.clone(), input_axes, outputs, output_axes })
    }

    fn check_shapes(&self, inputs: &[Tensor]) -> Result<()> {
        for (index, (input, expected)) in inputs.iter().zip(&self.inputs).enumerate() {
            let differs = |&axis: &usize| {
                Some(axis) != self.input_axes[index] && input.shape[axis] != expected.shape[axis]
            };
            if let Some(axis) = (0..input.rank).find(differs) {
                let (size, shape) = (expected.shape[axis], input.shape());
                return Err(invalid(format!(
                    "input {index} must have size {size} along dimension {axis}, but has shape {shape:?}"
                )));
            }
        }
        Ok(())
    }
}

fn set_shapes(outputs: &mut [Tensor], expected: &[Tensor], axes: &[usize], frames: &[usize]) {
    for (index, output) in outputs.iter_mut().enumerate() {
        output.set_shape(expected[index].shape());
        output.shape[axes[index]] = frames[index];
    }
}

/// Makes a stream, and gets all the memory that it needs for chunks of up to `longest_chunk`
/// samples. `time_axes` has the dimension that is time for each input of the model, or
/// `FALTUNG_CONTROL`. All other sizes are those of the example. On failure `*stream` is null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn faltung_stream_new(
    model: *const Model,
    time_axes: *const i32,
    input_count: usize,
    longest_chunk: usize,
    stream: *mut *mut Stream,
) -> Status {
    // SAFETY: the caller vouches for the pointers.
    guarded(|| unsafe {
        let (stream, model) = (cleared(stream, "stream")?, present(model.as_ref(), "model")?);
        tensor::check_count("inputs", input_count, &model.inputs)?;
        let axes = tensor::slice(time_axes, input_count, "time_axes")?;
        *stream = Box::into_raw(Box::new(Stream::new(model, axes, longest_chunk)?));
        Ok(())
    })
}

/// Tells what the stream gives.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn faltung_stream_describe(
    stream: *const Stream,
    info: *mut StreamInfo,
) -> Status {
    // SAFETY: the caller vouches for both.
    guarded(|| unsafe {
        let stream = present(stream.as_ref(), "stream")?;
        present((!info.is_null()).then_some(info), "info")?.write(StreamInfo {
            outputs: stream.outputs.as_ptr(),
            time_axes: stream.output_axes.as_ptr(),
            output_count: stream.outputs.len(),
            delay: stream.inner.delay(),
            receptive_field: stream.inner.receptive_field(),
        });
        Ok(())
    })
}

/// Takes the next chunk of each signal and the present value of each control, and gives the frames
/// that this settles, which may be none. An output's shape says how many it got.
///
/// A call that succeeds makes no allocation, takes no lock and makes no system call. One that fails
/// leaves the stream as it was.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn faltung_stream_push(
    stream: *mut Stream,
    inputs: *const Tensor,
    input_count: usize,
    outputs: *mut Tensor,
    output_count: usize,
) -> Status {
    // SAFETY: the caller vouches for the pointers, and each tensor is checked before it is used.
    guarded(|| unsafe {
        let stream = present(stream.as_mut(), "stream")?;
        let inputs = tensor::inputs(inputs, input_count, &stream.inputs)?;
        let outputs = tensor::outputs(outputs, output_count, &stream.outputs)?;
        stream.check_shapes(inputs)?;
        let (chunks, rooms) =
            (inputs.iter().map(|x| x.samples()), outputs.iter().map(|y| y.room()));
        let frames = stream.inner.push_into(chunks, rooms)?;
        set_shapes(outputs, &stream.outputs, &stream.output_axes, frames);
        Ok(())
    })
}

/// Ends the signal, gives the frames that waited for its end, and resets the stream. It is as safe
/// in real time as a push. If the model does not take a signal of this length, it fails and resets.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn faltung_stream_flush(
    stream: *mut Stream,
    outputs: *mut Tensor,
    output_count: usize,
) -> Status {
    // SAFETY: as for a push.
    guarded(|| unsafe {
        let stream = present(stream.as_mut(), "stream")?;
        let outputs = tensor::outputs(outputs, output_count, &stream.outputs)?;
        let frames = stream.inner.flush_into(outputs.iter().map(|y| y.room()))?;
        set_shapes(outputs, &stream.outputs, &stream.output_axes, frames);
        Ok(())
    })
}

/// Forgets the signal so far. It is as safe in real time as a push.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn faltung_stream_reset(stream: *mut Stream) -> Status {
    // SAFETY: the caller vouches for the stream.
    guarded(|| present(unsafe { stream.as_mut() }, "stream").map(|stream| stream.inner.reset()))
}

/// Frees a stream. A null pointer is ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn faltung_stream_free(stream: *mut Stream) {
    // SAFETY: the caller got it from `faltung_stream_new`, and gives it up.
    unsafe { free(stream) }
}
