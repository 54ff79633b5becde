//! The shape of every value for given inputs, found without running a kernel.

use super::{Graph, Node, Source};
use crate::base::{
    DType, Device, Dims, ErrorKind, Layout, Result, Spec, Tuple, bail, ensure, error,
};
use crate::ops::Op;
use crate::tensor::{Arg, Inputs, Measure, Operator, Output};

/// The op with the values that its formulas have for these shapes.
pub fn bound(op: &Op, measure: Measure) -> Result<Op> {
    let mut op = op.clone();
    bind(&mut *op, measure).map(|()| op)
}

pub fn bind(op: &mut dyn Operator, measure: Measure) -> Result<()> {
    for size in op.sizes() {
        *size = size.evaluate(measure)?.into();
    }
    Ok(())
}

/// The shape and dtype of a node's result.
fn result(node: &Node, mut op: Op, values: &[Arg<Spec>]) -> Result<(Dims, DType)> {
    let arg =
        |input: &Option<usize>| input.map_or(Arg::Absent, |input| values[input].map(|spec| spec));
    let inputs: Inputs<&Spec> = node.inputs.iter().map(arg).collect();
    match op.infer(&inputs)?.into_iter().nth(node.result) {
        Some(Output::New(spec)) => Ok((spec.layout.shape, spec.dtype)),
        Some(Output::View(layout)) => Ok((layout.shape, inputs.get(0)?.dtype)),
        _ => bail!(Value, "the graph is damaged: {} has no result {}", op.name(), node.result),
    }
}

impl Graph {
    /// Tells each op its dtype and device, and puts the guards in the order of their places.
    pub fn place(&mut self, device: Device) {
        for node in &mut self.nodes {
            if let Source::Op(op) = &mut node.source {
                op.place(node.dtype, device);
            }
        }
        self.guards.sort_by_cached_key(super::Guard::place);
    }

    /// For inputs of the recorded ranks. A guard that fails is an `Unsupported` error with its
    /// bare reason.
    fn infer(&self, inputs: &[Dims], device: Device) -> Result<Vec<Dims>> {
        let (mut values, mut shapes) = (vec![], Vec::<Dims>::new());
        let mut guards = self.guards.iter().peekable();
        for (index, node) in self.nodes.iter().enumerate() {
            let measure = |value: usize, axis: usize| shapes[value][axis] as i64;
            let (shape, dtype) = match &node.source {
                Source::Input => (inputs[index].clone(), node.dtype),
                Source::Constant { .. } => (node.shape[..].into(), node.dtype),
                Source::Number { .. } => (Dims::new(), node.dtype),
                Source::Op(op) => result(node, bound(op, &measure)?, &values)?,
            };
            ensure!(
                (shape.len(), dtype) == (node.shape.len(), node.dtype),
                Value,
                "the graph is damaged: an op's result is not of the recorded rank and dtype"
            );
            values.push(match &node.source {
                Source::Number { value } => Arg::Number(value.evaluate(&measure)?.into()),
                _ => Arg::Tensor(Spec { layout: Layout::contiguous(&shape)?, dtype, device }),
            });
            shapes.push(shape);
            while let Some(guard) = guards.next_if(|guard| guard.place() <= index) {
                let holds = guard.holds.evaluate(&|value, axis| shapes[value][axis] as i64);
                ensure!(holds?.to_i64() != 0, Unsupported, "{}", guard.reason);
            }
        }
        Ok(shapes)
    }

    /// The shape of every value, or why the graph does not take these inputs.
    pub fn shapes(&self, inputs: &[Dims], device: Device) -> Result<Vec<Dims>> {
        self.infer(inputs, device).map_err(|cause| {
            let shapes: Vec<_> = inputs.iter().map(|shape| Tuple(shape).to_string()).collect();
            let refusal = format!("the frozen model does not take the shape {}", shapes.join(", "));
            if cause.kind() == ErrorKind::Unsupported {
                return error!(Unsupported, "{refusal}: {cause}");
            }
            match (inputs, &self.nodes[0].shape) {
                ([given], example) => (0..given.len())
                    .find(|&axis| {
                        given[axis] != example[axis]
                            && self.obstacle(&[(0, axis)], device).is_some()
                    })
                    .map(|axis| format!("dimension {axis} must have size {}", example[axis]))
                    .map_or(cause.clone(), |rule| {
                        error!(Unsupported, "{refusal}: {rule} ({cause})")
                    }),
                _ => cause,
            }
        })
    }

    /// Why these axes of the inputs, changed together, can have no other size than the example's.
    ///
    /// It tries the multiples and offsets that strides allow. The answer only chooses defaults and
    /// messages, since every call is checked for its own shapes.
    pub fn obstacle(&self, axes: &[(usize, usize)], device: Device) -> Option<String> {
        let attempt = |(factor, offset): (usize, isize)| {
            let mut inputs: Vec<Dims> =
                self.inputs().iter().map(|node| node.shape[..].into()).collect();
            for &(input, axis) in axes {
                let size = inputs.get_mut(input)?.get_mut(axis)?;
                *size = size
                    .checked_mul(factor)?
                    .checked_add_signed(offset)
                    .filter(|&size| size > 0)?;
            }
            Some(self.infer(&inputs, device))
        };
        let changes =
            [(2, 0), (3, 0)].into_iter().chain((1..=64).flat_map(|step| [(1, step), (1, -step)]));
        let mut first = None;
        for outcome in changes.filter_map(attempt) {
            first.get_or_insert(outcome.err()?);
        }
        first.map(|cause| cause.to_string())
    }
}
