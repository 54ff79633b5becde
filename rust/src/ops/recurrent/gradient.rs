//! The first derivatives of a sweep, from its tape.

use std::ops::Range;

use super::{BIAS, GIVEN, HIDDEN, MEMORY, PROJECTION, Sweep, WEIGHT, make_contiguous, matrices};
use crate::backend::{Cell, SweepGradViews};
use crate::ops::prelude::*;

pub fn of(sweep: &Sweep, back: &Backward) -> Result<Gradients> {
    let tape = back.extras().next().expect("a sweep that is differentiated keeps a tape");
    let (weight, projection) = (back.input(WEIGHT)?, back.optional_input(PROJECTION)?);
    let mut args = vec![(&tape).into(), (&weight).into(), projection.as_ref().into()];
    args.extend(back.grads.iter().map(|grad| Arg::from(grad.as_ref())));
    let grads = apply_all(&mut SweepGrad(sweep.clone()), &args)?;

    let rows = |steps: &Tensor| steps.flatten(0, -2);
    let fed_back = rows(&grads[if sweep.cell == Cell::Gru { 2 } else { 0 }])?;
    let outer_sum = |grad: &Tensor, columns: Range<usize>| {
        let operand = rows(&tape)?.narrow(1, columns.start as isize, columns.len())?;
        grad.transpose(0, 1)?.matmul(&operand)
    };
    let columns = sweep.layer().tape();
    back.each(|input| match input {
        GIVEN | HIDDEN | MEMORY => Ok(grads[input].clone()),
        WEIGHT => outer_sum(&fed_back, columns.previous.clone()),
        BIAS => fed_back.sum(&[0], false),
        _ => outer_sum(&rows(&grads[3])?, columns.unprojected.clone()),
    })
}

/// Takes the tape, the weight, the projection and the gradients of the sweep's results. Gives those
/// of the gates and of the first states, and then those of a GRU's or a projection's products.
#[derive(Clone)]
struct SweepGrad(Sweep);

impl Operator for SweepGrad {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn infer(&mut self, inputs: &Inputs<&Spec>) -> Result<Outputs> {
        let (op, tape, weight) = (self.name(), inputs.get(0)?, inputs.get(1)?);
        let (sizes, leading) = (self.0.layer(), &tape.shape()[..tape.rank() - 1]);
        let batch = [self.0.recurrence(leading).batch];
        let output = matrices(tape, leading, sizes.hidden())?;
        let given = matrices(tape, leading, sizes.gates())?;
        let (hidden, memory) =
            (matrices(tape, &batch, sizes.hidden())?, matrices(tape, &batch, sizes.units)?);
        for (place, result) in (3..).zip([&output, &hidden, &memory]) {
            let grad = inputs.optional(place);
            grad.map_or(Ok(()), |grad| check::same_spec(op, grad, result.shape(), weight))?;
        }
        let third = match sizes.cell {
            Cell::Lstm => Some(memory),
            Cell::Gru => Some(given.clone()),
            Cell::RnnTanh | Cell::RnnRelu => None,
        };
        let outputs = [Some(given), Some(hidden), third, sizes.projection.map(|_| output)];
        Ok(outputs.into_iter().flatten().map(Output::New).collect())
    }

    fn arrange(&self, inputs: &mut Inputs<Array>) -> Result<()> {
        make_contiguous(inputs, &[3, 4, 5])
    }

    fn run(&self, inputs: &Inputs<Array>, outputs: &[Array]) -> Result<()> {
        let recurrence = self.0.recurrence(inputs.get(0)?.shape());
        let third = |cell: Cell| outputs.get(2).filter(|_| self.0.cell == cell).map(Out);
        let args = (
            (inputs.get(0)?, inputs.get(1)?, inputs.optional(2)),
            (inputs.optional(3), inputs.optional(4), inputs.optional(5)),
            (Out(&outputs[0]), Out(&outputs[1]), third(Cell::Lstm)),
            (third(Cell::Gru), outputs.get(3).map(Out)),
        );
        launch(self.name(), args, |backend, (saved, results, firsts, (fed_back, projected))| {
            let ((tape, weight, projection), (output, last_hidden, last_memory)) = (saved, results);
            let (given, first_hidden, first_memory) = firsts;
            let views = SweepGradViews {
                tape,
                weight,
                projection,
                output,
                last_hidden,
                last_memory,
                given,
                first_hidden,
                first_memory,
                fed_back,
                projected,
            };
            backend.cpu().sweep_grad(&recurrence, &views)
        })
    }
}
