//! A sweep in ordinary ops.

use super::{BIAS, GIVEN, HIDDEN, INPUTS, MEMORY, PROJECTION, Sweep, WEIGHT};
use crate::backend::Cell;
use crate::ops::prelude::*;

pub fn one_by_one(sweep: &Sweep, inputs: &Inputs<Tensor>) -> Result<Results> {
    // As in the kernel, bfloat16 is rounded only at the end.
    let (shape, dtype) = (inputs.get(GIVEN)?.shape(), inputs.get(GIVEN)?.dtype());
    let widened = |place| match inputs.optional(place) {
        Some(input) => input.to_dtype(dtype.widened()).map(Arg::Tensor),
        None => Ok(Arg::Absent),
    };
    let inputs: Inputs<Tensor> = INPUTS.into_iter().map(widened).collect::<Result<_>>()?;
    let counts: Vec<_> = match &sweep.starts {
        Some(starts) => starts.windows(2).map(|pair| pair[1] - pair[0]).collect(),
        None => vec![shape[1]; shape[0]],
    };
    let steps = inputs.get(GIVEN)?.flatten(0, -2)?.split(&counts, 0)?;
    let mut states: Results =
        [HIDDEN, MEMORY].into_iter().filter_map(|place| inputs.optional(place).cloned()).collect();

    let mut outputs = vec![];
    for turn in 0..steps.len() {
        let index = if sweep.reverse { steps.len() - 1 - turn } else { turn };
        let (given, active, idle) = (&steps[index], counts[index], counts[0] - counts[index]);
        if idle == 0 {
            states = step(sweep, given, &states, &inputs)?;
            outputs.push(states[0].clone());
            continue;
        }
        let old = states.iter().map(|state| state.narrow(0, 0, active));
        let new = step(sweep, given, &old.collect::<Result<Results>>()?, &inputs)?;
        outputs.push(new[0].clone());
        for (state, new) in states.iter_mut().zip(new) {
            *state = Tensor::cat(&[new, state.narrow(0, active as isize, idle)?], 0)?;
        }
    }
    if sweep.reverse {
        outputs.reverse();
    }
    let output = match sweep.is_packed() {
        true => Tensor::cat(&outputs, 0)?,
        false => Tensor::stack(&outputs, 0)?,
    };
    [output].iter().chain(&states).map(|result| result.to_dtype(dtype)).collect()
}

/// The next states.
fn step(
    sweep: &Sweep,
    given: &Tensor,
    states: &[Tensor],
    inputs: &Inputs<Tensor>,
) -> Result<Results> {
    let fed_back = states[0].linear(inputs.get(WEIGHT)?, inputs.optional(BIAS))?;
    let gates = |all: &Tensor| all.split(&[sweep.layer().units; 4][..sweep.cell.gates()], 1);
    match sweep.cell {
        Cell::RnnTanh => one(given.add(&fed_back)?.tanh()),
        Cell::RnnRelu => one(given.add(&fed_back)?.relu()),
        Cell::Gru => {
            let (given, fed_back) = (gates(given)?, gates(&fed_back)?);
            let open = |gate: usize| given[gate].add(&fed_back[gate])?.sigmoid();
            let new = given[2].add(&open(0)?.mul(&fed_back[2])?)?.tanh()?;
            one(new.add(&open(1)?.mul(&states[0].sub(&new)?)?))
        }
        Cell::Lstm => {
            let sums = gates(&given.add(&fed_back)?)?;
            let entering = sums[0].sigmoid()?.mul(&sums[2].tanh()?)?;
            let memory = sums[1].sigmoid()?.mul(&states[1])?.add(&entering)?;
            let result = sums[3].sigmoid()?.mul(&memory.tanh()?)?;
            let hidden = match inputs.optional(PROJECTION) {
                Some(projection) => result.linear(projection, None)?,
                None => result,
            };
            Ok(smallvec![hidden, memory])
        }
    }
}
