//! A graph made ready to run: what is constant is computed, and each value has a planned lifetime.

use smallvec::SmallVec;

use super::conv::Convolution;
use super::eval::Call;
use super::{Constants, Graph, Guard, fuse};
use crate::backend::Pointwise;
use crate::base::{DType, Device, Dims, Result, Tuple, ensure};
use crate::storage::{Array, Input as Value};
use crate::tensor::{Instruction, Tensor};

pub enum Kernel {
    /// Nothing needs this value, or a later step has absorbed it.
    Unused,
    Input,
    Known(Value),
    Plain(Instruction),
    /// Takes the activations, and perhaps a residual.
    Conv(Box<Convolution>),
}

/// Step `i` gives value `i` of the graph.
pub struct Step {
    pub kernel: Kernel,
    pub inputs: Vec<Option<usize>>,
    pub dtype: DType,
    /// The shape that it had for the example.
    pub shape: Vec<usize>,
    /// The values that no later step reads.
    last_reads: Vec<usize>,
    /// Those that can be checked once it has run.
    pub guards: Vec<Guard>,
}

pub struct Program {
    pub steps: Vec<Step>,
    pub outputs: Vec<usize>,
    pub device: Device,
}

impl Step {
    /// The values whose sizes it needs, or needs checked.
    pub fn measured(&self) -> Vec<usize> {
        let own = if let Kernel::Plain(op) = &self.kernel { op.dims() } else { vec![] };
        let guarded = self.guards.iter().flat_map(|guard| guard.holds.dims());
        own.into_iter().chain(guarded).map(|(value, _)| value).collect()
    }

    pub fn known(&self) -> Option<&Value> {
        if let Kernel::Known(value) = &self.kernel { Some(value) } else { None }
    }

    fn check(&self, value: &Value) -> Result<()> {
        let form = value.array().map_or((0, self.dtype), |array| (array.rank(), array.dtype()));
        ensure!(
            form == (self.shape.len(), self.dtype),
            Value,
            "the graph is damaged: an op's result is not of the recorded rank and dtype"
        );
        Ok(())
    }
}

impl Program {
    /// The graph must have passed its check, and the constants be on `device`.
    pub fn new(graph: &Graph, constants: &Constants, device: Device) -> Result<Self> {
        let mut steps: Vec<Step> = vec![];
        for node in &graph.nodes {
            let known = |input: &Option<usize>| match input {
                Some(input) => steps[*input].known().cloned().map(Some),
                None => Some(None),
            };
            let operands: Option<Vec<_>> = node.inputs.iter().map(known).collect();
            let kernel = match (&node.op, operands) {
                (Instruction::Input, _) => Kernel::Input,
                (Instruction::Constant { name }, _) => {
                    Kernel::Known(Value::Array(constants[name].clone()))
                }
                (op, Some(inputs)) if op.dims().is_empty() => {
                    let call = Call { inputs: &inputs, dim: &|_, _| 0, dtype: node.dtype, device };
                    Kernel::Known(call.eval(op)?)
                }
                (op, _) => Kernel::Plain(op.clone()),
            };
            let inputs = if let Kernel::Plain(_) = kernel { node.inputs.clone() } else { vec![] };
            let (dtype, shape) = (node.dtype, node.shape.clone());
            let step = Step { kernel, inputs, dtype, shape, last_reads: vec![], guards: vec![] };
            step.known().map_or(Ok(()), |value| step.check(value))?;
            steps.push(step);
        }
        for guard in &graph.guards {
            let last = guard.holds.dims().iter().map(|dim| dim.0).max().unwrap_or(0);
            steps[last].guards.push(guard.clone());
        }
        let mut program = Self { steps, outputs: graph.outputs.clone(), device };
        fuse::convolutions(&mut program)?;
        fuse::gates(&mut program);
        program.plan_lifetimes();
        Ok(program)
    }

    fn plan_lifetimes(&mut self) {
        let mut read_later = vec![false; self.steps.len()];
        self.outputs.iter().for_each(|&output| read_later[output] = true);
        let mut needed = read_later.clone();
        for (index, step) in self.steps.iter_mut().enumerate().rev() {
            if !needed[index] && step.guards.is_empty() && !matches!(step.kernel, Kernel::Input) {
                (step.kernel, step.inputs) = (Kernel::Unused, vec![]);
            }
            step.measured().into_iter().for_each(|value| needed[value] = true);
            for &input in step.inputs.iter().flatten() {
                needed[input] = true;
                if !std::mem::replace(&mut read_later[input], true) {
                    step.last_reads.push(input);
                }
            }
        }
    }

    /// Gives the outputs and, if `keep_all`, every other value, each in its place.
    pub fn run(&self, inputs: &[Array], keep_all: bool) -> Result<Vec<Option<Value>>> {
        self.check_inputs(inputs)?;
        let mut values: Vec<Option<Value>> = Vec::with_capacity(self.steps.len());
        let mut shapes: Vec<Dims> = Vec::with_capacity(self.steps.len());
        for (index, step) in self.steps.iter().enumerate() {
            let operands: SmallVec<[_; 4]> =
                step.inputs.iter().map(|input| values[(*input)?].clone()).collect();
            if !keep_all {
                step.last_reads.iter().for_each(|&value| values[value] = None);
            }
            let dim = |value: usize, axis: usize| shapes[value][axis] as i64;
            let call =
                Call { inputs: &operands, dim: &dim, dtype: step.dtype, device: self.device };
            let value = match &step.kernel {
                Kernel::Unused => None,
                Kernel::Input => Some(Value::Array(inputs[index].clone())),
                Kernel::Known(value) => Some(value.clone()),
                Kernel::Plain(Instruction::Pointwise { name }) if can_overwrite(&call) => {
                    Some(overwrite(&call, *name)?)
                }
                Kernel::Plain(op) => Some(call.eval(op)?),
                Kernel::Conv(conv) => {
                    Some(Value::Array(conv.run(call.array(0)?, call.optional(1))?))
                }
            };
            value.iter().try_for_each(|value| step.check(value))?;
            let array = value.as_ref().and_then(Value::array);
            shapes.push(array.map_or_else(Dims::new, |array| array.layout().shape.clone()));
            values.push(value);
            for Guard { holds, reason } in &step.guards {
                ensure!(
                    holds.eval(&|value, axis| shapes[value][axis] as i64)? != 0,
                    Unsupported,
                    "the frozen model does not take the shape {}: {reason}",
                    inputs
                        .iter()
                        .map(|x| Tuple(x.shape()).to_string())
                        .collect::<Vec<_>>()
                        .join(", ")
                );
            }
        }
        Ok(values)
    }

    pub fn inputs(&self) -> impl Iterator<Item = &Step> {
        self.steps.iter().take_while(|step| matches!(step.kernel, Kernel::Input))
    }

    fn check_inputs(&self, inputs: &[Array]) -> Result<()> {
        let (count, got) = (self.inputs().count(), inputs.len());
        ensure!(count == got, Type, "the frozen model takes {count} inputs, but got {got}");
        for (step, input) in self.inputs().zip(inputs) {
            let (dtype, device) = (input.dtype(), input.device());
            ensure!(
                dtype == step.dtype,
                Type,
                "the frozen model takes {}, but got {dtype}; convert the input with to()",
                step.dtype
            );
            ensure!(
                device == self.device,
                Device,
                "the frozen model is on {}, but its input on {device}; move one with to()",
                self.device
            );
            ensure!(
                input.rank() == step.shape.len(),
                Unsupported,
                "the frozen model takes {} dimensions, as in {}, but got the shape {}",
                step.shape.len(),
                Tuple(&step.shape),
                Tuple(input.shape())
            );
        }
        Ok(())
    }
}

/// Whether an elementwise result can take the memory of its first operand.
fn can_overwrite(call: &Call) -> bool {
    let fits = |other: &Array, first: &Array| other.shape() == first.shape();
    call.optional(0).is_some_and(|first| {
        first.is_unique()
            && first.dtype() == call.dtype
            && call.dtype.is_float()
            && call.inputs.iter().flatten().filter_map(Value::array).all(|other| fits(other, first))
    })
}

fn overwrite(call: &Call, op: Pointwise) -> Result<Value> {
    let target = call.array(0)?;
    call.with_operands(|operands| Tensor::from(target.clone()).update(op, &operands[1..]))?;
    Ok(Value::Array(target.clone()))
}
