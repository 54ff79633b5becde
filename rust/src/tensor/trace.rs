//! A record of the ops of a forward pass, with or without gradients.

use std::cell::RefCell;

use super::{Op, Tensor};

/// One op of a trace. Tensors link the ops by identity; an op that works in place has its first
/// input as its output.
#[derive(Debug)]
pub struct TracedOp {
    /// What ran.
    pub op: Op,
    /// `None` stands for a number or for an optional input that was left out.
    pub inputs: Vec<Option<Tensor>>,
    /// What it gave.
    pub outputs: Vec<Tensor>,
}

thread_local!(static TRACE: RefCell<Option<Vec<TracedOp>>> = const { RefCell::new(None) });

/// Runs `body`, and lists the ops that it ran on this thread.
pub fn trace<R>(body: impl FnOnce() -> R) -> (R, Vec<TracedOp>) {
    struct Outer(Option<Vec<TracedOp>>);
    impl Drop for Outer {
        fn drop(&mut self) {
            drop(TRACE.replace(self.0.take()));
        }
    }

    let _outer = Outer(TRACE.replace(Some(Vec::new())));
    (body(), TRACE.take().unwrap_or_default())
}

pub(super) fn note(op: &Op, inputs: &[Option<&Tensor>], outputs: &[Tensor]) {
    TRACE.with_borrow_mut(|trace| {
        if let Some(trace) = trace {
            let inputs = inputs.iter().map(|input| input.cloned()).collect();
            trace.push(TracedOp { op: op.clone(), inputs, outputs: outputs.to_vec() });
        }
    });
}
