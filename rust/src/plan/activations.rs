//! Moves an activation into the convolution before it.

use super::draft::Draft;
use super::task::{Kernel, Task};
use crate::backend::{Chain, Link, Term};
use crate::cpu::ACTIVATIONS;

/// A copy takes the place of each activation that has moved.
pub fn absorb(draft: &mut Draft) {
    for index in 0..draft.len() {
        if let Some((writer, conv)) = activated(draft, index) {
            let copy =
                Task { kernel: Kernel::Chain(Chain::default()), ..draft.task(index).clone() };
            draft.replace(writer, Some(conv));
            draft.replace(index, Some(copy));
        }
    }
}

/// If the task is an activation, and alone reads a convolution: where that is, and the two as one.
fn activated(draft: &Draft, index: usize) -> Option<(usize, Task)> {
    let task = draft.get(index)?;
    let ([Link { op, terms }], [input]) = (&task.chain()?.links[..], &task.inputs[..]) else {
        return None;
    };
    let &[writer] = &draft.writers(input.buffer)[..] else { return None };
    let fits = ACTIVATIONS.contains(op)
        && terms[..] == [Term::Input(0)]
        && draft.is_whole_and_internal(input)
        && draft.readers(input.buffer).len() == 1;
    let mut producer = fits.then(|| draft.task(writer).clone())?;
    let Kernel::Conv(conv) = &mut producer.kernel else { return None };
    conv.activation.replace(*op).is_none().then_some((writer, producer))
}
