//! One direction of one recurrent layer, over a whole sequence.

mod gradient;
mod steps;

use std::sync::Arc;

use super::prelude::*;
use crate::backend::{Cell, PackedWeights, Recurrence, RecurrentSizes, SweepViews};

/// The places of the inputs.
const GIVEN: usize = 0;
const HIDDEN: usize = 1;
const MEMORY: usize = 2;
const WEIGHT: usize = 3;
const BIAS: usize = 4;
const PROJECTION: usize = 5;
const INPUTS: [usize; 6] = [GIVEN, HIDDEN, MEMORY, WEIGHT, BIAS, PROJECTION];

/// With at most `FEW_ROWS` rows, as when a caller takes one step at a time, packing does not pay
/// for a layer of `MANY_WEIGHTS` or more.
const FEW_ROWS: usize = 4;
const MANY_WEIGHTS: usize = 1 << 16;

/// Takes the input's share of the gates `(L, N, G * H)`, the first hidden state `(N, P)`, an LSTM's
/// first cell `(N, H)`, the recurrent weight `(G * H, P)`, and perhaps its bias and an LSTM's
/// projection `(P, H)`. Gives the hidden state after each step, and the last states.
#[derive(Clone, Serialize, Deserialize)]
pub struct Sweep {
    /// What a step computes.
    pub cell: Cell,
    /// Whether the last step comes first.
    pub reverse: bool,
    /// For packed sequences, whose steps share one axis: the first row of each, and the end.
    #[serde(skip)]
    starts: Option<Arc<[usize]>>,
    /// Present if the weights never change.
    #[serde(skip)]
    kept: Option<Arc<PackedWeights>>,
    #[serde(skip)]
    sizes: Option<RecurrentSizes>,
}

impl Sweep {
    /// The inputs from this index on are weights. Those before it are the gates and the states.
    pub const FIRST_WEIGHT: usize = WEIGHT;

    /// `counts` makes it take packed sequences, with that many rows in each step.
    pub fn new(cell: Cell, reverse: bool, counts: Option<&[usize]>) -> Result<Self> {
        let mut sweep = Self { cell, reverse, starts: None, kept: None, sizes: None };
        if let Some(counts) = counts {
            ensure!(
                counts.is_sorted_by(|earlier, later| earlier >= later) && !counts.contains(&0),
                Value,
                "{}: the batch sizes of packed sequences must be positive, and must not grow",
                sweep.name()
            );
            let ends = counts.iter().scan(0usize, |end, &count| {
                *end = end.saturating_add(count);
                Some(*end)
            });
            sweep.starts = Some([0].into_iter().chain(ends).collect());
        }
        Ok(sweep)
    }

    /// Whether it takes packed sequences. Its steps are then fixed, and a graph holds them one by one.
    pub fn is_packed(&self) -> bool {
        self.starts.is_some()
    }

    /// Promises that it and its clones always get the same weights, which are then packed once.
    pub fn keep_weights(&mut self) {
        self.kept = Some(Arc::default());
    }

    fn layer(&self) -> RecurrentSizes {
        self.sizes.expect("infer has run")
    }

    /// For a sequence of this shape, apart from its last axis.
    fn recurrence(&self, shape: &[usize]) -> Recurrence<'_> {
        let (starts, kept) = (self.starts.as_deref(), self.kept.as_deref());
        let (steps, batch) = starts.map_or_else(|| (shape[0], shape[1]), |x| (x.len() - 1, x[1]));
        Recurrence { sizes: self.layer(), steps, batch, starts, reverse: self.reverse, kept }
    }

    /// The batch size, if the sequence has a fitting shape.
    fn check_sequence(&self, given: &Spec) -> Result<usize> {
        let (op, shape) = (self.name(), Tuple(given.shape()));
        match (self.starts.as_deref(), given.shape()) {
            (None, [0, _, _]) | (Some([_]), _) => {
                bail!(Value, "{op}: a sequence needs at least one step")
            }
            (None, &[_, batch, _]) => Ok(batch),
            (None, _) => bail!(Value, "{op}: expected gates (L, N, C), but got shape {shape}"),
            (Some(starts), [rows, _]) if starts.last() == Some(rows) => Ok(starts[1]),
            (Some(starts), _) => bail!(
                Value,
                "{op}: the batch sizes add up to {} rows, but the packed gates have shape {shape}",
                starts[starts.len() - 1]
            ),
        }
    }
}

impl Operator for Sweep {
    fn name(&self) -> &str {
        match self.cell {
            Cell::RnnTanh => "rnn_tanh",
            Cell::RnnRelu => "rnn_relu",
            Cell::Gru => "gru",
            Cell::Lstm => "lstm",
        }
    }

    fn infer(&mut self, inputs: &Inputs<&Spec>) -> Result<Outputs> {
        let (op, cell, given) = (self.name(), self.cell, *inputs.get(GIVEN)?);
        check::float(op, given)?;
        let batch = self.check_sequence(given)?;
        let (&gates, leading) = given.shape().split_last().expect("it has several axes");
        let (units, is_lstm) = (gates / cell.gates(), cell == Cell::Lstm);
        let projection = inputs.optional(PROJECTION).and_then(|x| x.shape().first().copied());
        let sizes = RecurrentSizes { cell, units, projection };
        let hidden = sizes.hidden();
        ensure!(
            gates == sizes.gates() && units > 0 && hidden > 0,
            Value,
            "{op}: {gates} rows of weights do not make {} gates for a state of size {hidden}",
            cell.gates()
        );
        ensure!(
            inputs.optional(MEMORY).is_some() == is_lstm
                && (is_lstm || inputs.optional(PROJECTION).is_none())
                && inputs.args.len() <= INPUTS.len()
                && !inputs.args.iter().any(|arg| matches!(arg, Arg::Number(_))),
            Value,
            "{op}: an LSTM needs a cell state and may have a projection, and other layers take neither"
        );
        let expected: [(_, _, &[usize]); 5] = [
            ("hidden state", Some(inputs.get(HIDDEN)?), &[batch, hidden]),
            ("cell state", inputs.optional(MEMORY), &[batch, units]),
            ("recurrent weight", Some(inputs.get(WEIGHT)?), &[gates, hidden]),
            ("recurrent bias", inputs.optional(BIAS), &[gates]),
            ("projection", inputs.optional(PROJECTION), &[hidden, units]),
        ];
        for (name, input, shape) in expected {
            let Some(input) = input else { continue };
            let (got, needed) = (Tuple(input.shape()), Tuple(shape));
            ensure!(
                input.shape() == shape,
                Value,
                "{op}: the {name} has shape {got}, not {needed}"
            );
            check::same_dtype(op, given, name, input)?;
        }

        let mut outputs = Outputs::new();
        outputs.push(Output::New(matrices(given, leading, hidden)?));
        outputs.push(Output::New(matrices(given, &[batch], hidden)?));
        if is_lstm {
            outputs.push(Output::New(matrices(given, &[batch], units)?));
        }
        if inputs.is_differentiated {
            let tape = matrices(given, leading, sizes.tape().unprojected.end)?;
            outputs.push(Output::Saved(tape.of(given.dtype.widened())));
        }
        self.sizes = Some(sizes);
        Ok(outputs)
    }

    fn has_kernel(&self, inputs: &Inputs<&Spec>) -> bool {
        let (given, sizes) = (inputs.optional(GIVEN).expect("infer has run"), self.layer());
        let is_worth_packing = given.layout.numel() / sizes.gates() > FEW_ROWS
            || sizes.gates() * sizes.hidden() < MANY_WEIGHTS
            || self.kept.is_some();
        given.device == Device::Cpu && is_worth_packing
    }

    fn arrange(&self, inputs: &mut Inputs<Array>) -> Result<()> {
        make_contiguous(inputs, &[GIVEN, HIDDEN, MEMORY, BIAS])
    }

    fn save(&self, saving: &mut Saving) {
        // Second derivatives come from the decomposition, which needs them all.
        for input in INPUTS {
            saving.input(input, &INPUTS);
        }
    }

    fn run(&self, inputs: &Inputs<Array>, outputs: &[Array]) -> Result<()> {
        let recurrence = self.recurrence(inputs.get(GIVEN)?.shape());
        let (results, tape) = outputs.split_at(2 + usize::from(self.cell == Cell::Lstm));
        let args = (
            (inputs.get(GIVEN)?, inputs.get(HIDDEN)?, inputs.optional(MEMORY)),
            (inputs.get(WEIGHT)?, inputs.optional(BIAS), inputs.optional(PROJECTION)),
            (Out(&results[0]), Out(&results[1]), results.get(2).map(Out), tape.first().map(Out)),
        );
        launch(self.name(), args, |backend, (states, weights, results)| {
            let ((given, first_hidden, first_memory), (weight, bias, projection)) =
                (states, weights);
            let (output, last_hidden, last_memory, tape) = results;
            let views = SweepViews {
                given,
                first_hidden,
                first_memory,
                weight,
                bias,
                projection,
                output,
                last_hidden,
                last_memory,
                tape,
            };
            backend.cpu().sweep(&recurrence, &views)
        })
    }

    fn gradient(&self, back: &Backward) -> Result<Gradients> {
        if is_grad_enabled() { back.through_decomposition() } else { gradient::of(self, back) }
    }

    fn decompose(&self, inputs: &Inputs<Tensor>) -> Result<Results> {
        steps::one_by_one(self, inputs)
    }
}

/// A contiguous array of the kind of `like`.
fn matrices(like: &Spec, leading: &[usize], columns: usize) -> Result<Spec> {
    like.sibling(&[leading, &[columns]].concat(), &Layout::row_major(leading.len() + 1))
}

fn make_contiguous(inputs: &mut Inputs<Array>, places: &[usize]) -> Result<()> {
    places.iter().try_for_each(|&place| {
        let rank = inputs.optional(place).map_or(0, |input| input.rank());
        inputs.arrange(place, &Layout::row_major(rank))
    })
}
