//! The steps of a recurrent layer.

use super::{Call, Filter, Frames, Geometry, Kernel, MAX_INPUTS, Weights};
use crate::backend::RecurrentSizes;
use crate::base::Result;
use crate::cpu::Isa;
use crate::cpu::host::with_float;
use crate::cpu::recurrent::{Cells, Forward, GateMath, Matrix};
use crate::cpu::simd::{Float, Ptr};

/// Where the steps of a recurrence are.
#[derive(Clone, Copy)]
pub enum Steps {
    /// Each frame is one, and the states are updated in place.
    Frames,
    /// Each frame has so many, which start from the states that come with it.
    Within { count: usize, reverse: bool },
}

struct Recurrence<T> {
    sizes: RecurrentSizes,
    steps: Steps,
    batch: usize,
    cells: Cells<T>,
    feedback: Box<dyn Kernel>,
    projection: Option<Box<dyn Kernel>>,
}

/// Takes contiguous frames `(steps, batch, gates)`, the hidden state and an LSTM's cell. Gives the
/// hidden state after each step.
pub fn recurrence(
    (sizes, steps, batch): (RecurrentSizes, Steps, usize),
    feedback: Weights,
    projection: Option<Weights>,
) -> Box<dyn Kernel> {
    let (tape, hidden, dtype) = (sizes.tape().unprojected.end, sizes.hidden(), feedback.dtype());
    let product = |weights, strides| Filter::kernel(&Geometry::rows(batch, strides), weights, None);
    let feedback = product(feedback, [hidden, tape]);
    let projection = projection.map(|weights| product(weights, [tape, hidden]));
    with_float!(dtype, T => {
        let cells = T::kernels(Isa::current());
        Box::new(Recurrence::<T> { sizes, steps, batch, cells, feedback, projection })
    })
}

impl<T: GateMath> Recurrence<T> {
    /// Those of the tape, and of the two states.
    fn widths(&self) -> [usize; 3] {
        [self.sizes.tape().unprojected.end, self.sizes.hidden(), self.sizes.units]
    }

    /// Each matrix must have `batch` rows, but only an LSTM needs `memory`.
    unsafe fn step(&self, call: &Call, given: Matrix<T>, matrices: [Matrix<T>; 3]) -> Result<()> {
        let (RecurrentSizes { cell, units, .. }, [tape, hidden, memory]) = (self.sizes, matrices);
        let product = |from: Matrix<T>, to: Matrix<T>| {
            let [input, output] =
                [from, to].map(|rows| Frames { address: rows.first.raw().cast(), step: 0 });
            let mut inputs = [Frames::NONE; MAX_INPUTS];
            inputs[0] = input;
            Call { frames: 0..1, window: 0..1, inputs, output, ..*call }
        };
        let unprojected = tape.at(0, self.sizes.tape().unprojected.start);
        let result = if self.projection.is_some() { unprojected } else { hidden };
        // SAFETY: the caller's promise.
        unsafe {
            self.feedback.run(&product(hidden, tape))?;
            let step = Forward { cell, units, given, tape, result, memory };
            (self.cells.forward)([self.batch, units], &step);
            self.projection.as_ref().map_or(Ok(()), |own| own.run(&product(unprojected, hidden)))
        }
    }
}

impl<T: GateMath> Kernel for Recurrence<T> {
    fn workspace(&self) -> usize {
        Matrix::<T>::room(self.batch, &self.widths()) * size_of::<T>()
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        let (&Self { sizes, batch, .. }, widths) = (self, self.widths());
        let (count, reverse) = match self.steps {
            Steps::Frames => (1, false),
            Steps::Within { count, reverse } => (count, reverse),
        };
        let rows = |frames: Frames, frame, row_step| Matrix {
            first: Ptr::new(frames.at(frame)),
            row_step,
        };
        // SAFETY: the frames are contiguous, and the workspace has this room.
        unsafe {
            let room = Matrix::<T>::room(batch, &widths);
            let room = std::slice::from_raw_parts_mut(call.workspace.cast(), room);
            let mut matrices = Matrix::carve(room, batch, widths);
            for frame in 0..call.count() {
                for state in (1..3).filter(|&state| !call.inputs[state].address.is_null()) {
                    let given = rows(call.inputs[state], frame, widths[state]);
                    match self.steps {
                        Steps::Frames => matrices[state] = given,
                        _ => matrices[state].first.copy_from(given.first, batch * widths[state]),
                    }
                }
                let (given, output) = (
                    rows(call.inputs[0], frame, sizes.gates()),
                    rows(call.output, frame, widths[1]),
                );
                for turn in 0..count {
                    let row = batch * if reverse { count - 1 - turn } else { turn };
                    self.step(call, given.at(row, 0), matrices)?;
                    output.at(row, 0).first.copy_from(matrices[1].first, batch * widths[1]);
                }
            }
        }
        Ok(())
    }
}
