//! What the kernels of a recurrent layer are told.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::{PackedWeights, View, ViewMut};

/// What a step of a recurrent layer computes. Gates come in PyTorch's order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cell {
    /// The tanh of one gate.
    RnnTanh,
    /// The ReLU of one gate.
    RnnRelu,
    /// Reset, update and new.
    Gru,
    /// Input, forget, new and output.
    Lstm,
}

impl Cell {
    /// How many blocks of rows its weights have.
    pub fn gates(self) -> usize {
        match self {
            Self::RnnTanh | Self::RnnRelu => 1,
            Self::Gru => 3,
            Self::Lstm => 4,
        }
    }
}

/// The sizes of one layer.
#[derive(Clone, Copy, Debug)]
pub struct RecurrentSizes {
    pub cell: Cell,
    pub units: usize,
    /// The width of the hidden state, if a matrix makes that from the units' results.
    pub projection: Option<usize>,
}

/// The columns of the *tape*, where each step leaves a row for each sequence, for the gradient.
/// The cell's own values come first.
#[derive(Clone, Debug)]
pub struct TapeColumns {
    /// The hidden state that the step began with.
    pub previous: Range<usize>,
    /// The units' results. It is empty without a projection, and ends the row.
    pub unprojected: Range<usize>,
}

impl RecurrentSizes {
    pub fn hidden(&self) -> usize {
        self.projection.unwrap_or(self.units)
    }

    /// The columns of all gates together.
    pub fn gates(&self) -> usize {
        self.cell.gates() * self.units
    }

    pub fn tape(&self) -> TapeColumns {
        let is_gated = matches!(self.cell, Cell::Gru | Cell::Lstm);
        let own = self.gates() + usize::from(is_gated) * self.units;
        let previous = own..own + self.hidden();
        let unprojected = previous.end..previous.end + self.projection.map_or(0, |_| self.units);
        TapeColumns { previous, unprojected }
    }
}

/// One direction of one layer. Its sequences are matrices, with the rows of one step after another.
#[derive(Clone, Copy)]
pub struct Recurrence<'a> {
    pub sizes: RecurrentSizes,
    pub steps: usize,
    pub batch: usize,
    /// The first row of each step and the end of the last, if later steps have fewer rows.
    pub starts: Option<&'a [usize]>,
    /// Whether the last step comes first.
    pub reverse: bool,
    /// Present if the weights never change.
    pub kept: Option<&'a PackedWeights>,
}

impl Recurrence<'_> {
    /// The rows of these sequences in each step that has any, in the order of the forward pass.
    pub fn rows(&self, sequences: Range<usize>) -> impl DoubleEndedIterator<Item = Range<usize>> {
        let start = |step: usize| self.starts.map_or(step * self.batch, |starts| starts[step]);
        let of_turn = move |turn: usize| {
            let step = if self.reverse { self.steps - 1 - turn } else { turn };
            start(step) + sequences.start..start(step + 1).min(start(step) + sequences.end)
        };
        (0..self.steps).map(of_turn).filter(|rows| !rows.is_empty())
    }
}

/// The operands of a sweep. All but the two weights are contiguous. Only an LSTM has a memory.
pub struct SweepViews<'a> {
    /// The input's share of the gates, by row.
    pub given: View<'a>,
    pub first_hidden: View<'a>,
    pub first_memory: Option<View<'a>>,
    /// `(gates, hidden)`
    pub weight: View<'a>,
    pub bias: Option<View<'a>>,
    /// `(hidden, units)`
    pub projection: Option<View<'a>>,
    /// The hidden state after each step, by row.
    pub output: ViewMut<'a>,
    pub last_hidden: ViewMut<'a>,
    pub last_memory: Option<ViewMut<'a>>,
    pub tape: Option<ViewMut<'a>>,
}

/// The tape and the weights of a sweep, and the gradients of its other views. An input gradient
/// that is absent counts as zeros. All but the two weights are contiguous.
pub struct SweepGradViews<'a> {
    pub tape: View<'a>,
    pub weight: View<'a>,
    pub projection: Option<View<'a>>,
    pub output: Option<View<'a>>,
    pub last_hidden: Option<View<'a>>,
    pub last_memory: Option<View<'a>>,
    pub given: ViewMut<'a>,
    pub first_hidden: ViewMut<'a>,
    /// For an LSTM.
    pub first_memory: Option<ViewMut<'a>>,
    /// For a GRU, that of the hidden state's share of the gates. For other cells it is `given`.
    pub fed_back: Option<ViewMut<'a>>,
    /// With a projection, the whole gradient of each of its results.
    pub projected: Option<ViewMut<'a>>,
}
