//! Turns the ops of a forward pass into nodes.
//!
//! A graph has no writes and no shared memory. So an in-place op gives its target a new value; if
//! the target is a view, its base gets one too, and the base's other views are taken afresh.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::Node;
use crate::base::{DType, Error, PadMode, Result, Scalar, error};
use crate::storage::Array;
use crate::tensor::trace::{self, Identity, Observer};
use crate::tensor::{Instruction, Op, Size, Span, Tensor, no_grad};

/// Records one forward pass, with the sizes that it happens to have.
#[derive(Clone)]
pub struct Recorder(Arc<Mutex<Recording>>);

impl Recorder {
    /// `feature` is the name in error messages.
    pub fn new(feature: &str, inputs: &[Tensor]) -> Self {
        let mut recording = Recording { feature: feature.into(), ..Default::default() };
        for input in inputs {
            let value = recording.push(Instruction::Input, vec![], &input.shape(), input.dtype());
            recording.track(input, value, None);
        }
        Self(Arc::new(Mutex::new(recording)))
    }

    /// Records the ops that `body` runs on this thread.
    pub fn run<R>(&self, body: impl FnOnce() -> R) -> R {
        trace::observe(Some(self.0.clone()), || no_grad(body))
    }

    /// The value that a tensor holds now, if the pass has met it.
    pub fn value(&self, tensor: &Tensor) -> Option<usize> {
        let mut recording = self.0.lock();
        let handle = *recording.known.get(&tensor.identity())?;
        Some(recording.current(handle))
    }

    /// The nodes as JSON, the values of `outputs`, and the constants, whose names are their places.
    pub fn finish(&self, outputs: &[Tensor]) -> Result<(String, Vec<usize>, Vec<Tensor>)> {
        let mut recording = self.0.lock();
        recording.refusal.clone().map_or(Ok(()), Err)?;
        let outputs = outputs.iter().map(|output| recording.value(output)).collect();
        let nodes = serde_json::to_string(&recording.nodes).expect("nodes have a JSON form");
        Ok((nodes, outputs, recording.constants.iter().cloned().map(Tensor::from).collect()))
    }
}

#[derive(Default)]
struct Recording {
    feature: String,
    nodes: Vec<Node>,
    /// For each value, whether it depends on what the inputs hold.
    from_input: Vec<bool>,
    constants: Vec<Array>,
    handles: Vec<Handle>,
    known: HashMap<Identity, usize>,
    /// The first op that cannot be carried. It stands even if the model catches the error.
    refusal: Option<Error>,
}

/// What is known of a tensor.
struct Handle {
    value: usize,
    /// The handle that it is a view of, and the op that takes the view, unless it shows the same.
    view: Option<(usize, Option<Instruction>)>,
    /// The handle that owns the memory.
    owner: usize,
    /// How many writes to that memory `value` reflects.
    writes: usize,
    /// Whether the memory was there before the pass.
    outlives_pass: bool,
}

impl Recording {
    fn refuse(&mut self, why: String) {
        self.refusal.get_or_insert(error!(Unsupported, "{}: {why}", self.feature));
    }

    fn push(
        &mut self,
        op: Instruction,
        inputs: Vec<Option<usize>>,
        shape: &[usize],
        dtype: DType,
    ) -> usize {
        let from_input = inputs.iter().flatten().any(|&input| self.from_input[input]);
        self.from_input.push(from_input || op == Instruction::Input);
        self.nodes.push(Node { op, inputs, shape: shape.to_vec(), dtype });
        self.nodes.len() - 1
    }

    /// Adds a node with the shape and dtype of the value `like`.
    fn push_like(&mut self, like: usize, op: Instruction, inputs: &[usize]) -> usize {
        let (shape, dtype) = (self.nodes[like].shape.clone(), self.nodes[like].dtype);
        self.push(op, inputs.iter().copied().map(Some).collect(), &shape, dtype)
    }

    fn number(&mut self, value: Scalar) -> usize {
        self.push(Instruction::Number { value: value.into() }, vec![], &[], value.default_dtype())
    }

    fn track(
        &mut self,
        tensor: &Tensor,
        value: usize,
        view: Option<(usize, Option<Instruction>)>,
    ) -> usize {
        let handle = self.handles.len();
        let owner = view.as_ref().map_or(handle, |(base, _)| self.handles[*base].owner);
        let writes = self.handles.get(owner).map_or(0, |owner| owner.writes);
        self.handles.push(Handle { value, view, owner, writes, outlives_pass: false });
        self.known.insert(tensor.identity(), handle);
        handle
    }

    /// A tensor that no recorded op has made is a constant.
    fn handle(&mut self, tensor: &Tensor) -> usize {
        if let Some(&handle) = self.known.get(&tensor.identity()) {
            return handle;
        }
        let op = Instruction::Constant { name: self.constants.len().to_string() };
        self.constants.push(tensor.array());
        let value = self.push(op, vec![], &tensor.shape(), tensor.dtype());
        let handle = self.track(tensor, value, None);
        self.handles[handle].outlives_pass = true;
        handle
    }

    fn value(&mut self, tensor: &Tensor) -> usize {
        let handle = self.handle(tensor);
        self.current(handle)
    }

    fn current(&mut self, handle: usize) -> usize {
        let Handle { value, owner, writes, .. } = self.handles[handle];
        let latest = self.handles[owner].writes;
        if writes != latest
            && let Some((base, op)) = self.handles[handle].view.clone()
        {
            let base = self.current(base);
            self.handles[handle].value = op.map_or(base, |op| self.push_like(value, op, &[base]));
            self.handles[handle].writes = latest;
        }
        self.handles[handle].value
    }

    fn alias(&mut self, tensor: &Tensor, of: &Tensor) {
        let base = self.handle(of);
        let value = self.current(base);
        self.track(tensor, value, Some((base, None)));
    }

    fn write(&mut self, target: &Tensor, mut value: usize) {
        let mut handle = self.handle(target);
        while let Some((base, view)) = self.handles[handle].view.clone() {
            let whole = self.current(base);
            value = view.map_or(value, |view| self.written_through(view, whole, value));
            handle = base;
        }
        if self.handles[handle].outlives_pass && self.from_input[value] {
            self.refuse(
                "forward writes a result into a buffer or a parameter, and a graph keeps no state; \
                 if the tensor is only a scratch value, write to a clone()"
                    .into(),
            );
        }
        self.handles[handle].value = value;
        self.handles[handle].writes += 1;
    }

    /// The value of `whole` after `part` was written to a view of it.
    fn written_through(&mut self, view: Instruction, whole: usize, part: usize) -> usize {
        let mut shape = self.nodes[whole].shape.clone();
        match view {
            Instruction::Cast => part,
            // Only one that repeats nothing can be written to.
            Instruction::Reshape { .. } | Instruction::Expand { .. } => {
                self.push_like(whole, Instruction::Reshape { sizes: Size::each(&shape) }, &[part])
            }
            Instruction::Permute { axes } => {
                let mut inverse = axes.clone();
                axes.iter().enumerate().for_each(|(place, &axis)| inverse[axis] = place);
                self.push_like(whole, Instruction::Permute { axes: inverse }, &[part])
            }
            Instruction::Slice(span) => {
                self.push_like(whole, Instruction::Overwrite(span), &[whole, part])
            }
            Instruction::Select { axis, index: Size::Fixed(index) } => {
                shape[axis] = 1;
                let op = Instruction::Reshape { sizes: Size::each(&shape) };
                let part = self.push(op, vec![Some(part)], &shape, self.nodes[whole].dtype);
                let span = span(axis, index as usize, 1, 1);
                self.push_like(whole, Instruction::Overwrite(span), &[whole, part])
            }
            _ => {
                self.refuse(format!(
                    "a write through the result of {} cannot be carried",
                    view.name()
                ));
                whole
            }
        }
    }

    fn record(&mut self, op: Instruction, inputs: &[Option<&Tensor>], output: &Tensor) {
        let values = inputs.iter().map(|input| input.map(|input| self.value(input))).collect();
        self.record_values(op, values, inputs.first().copied().flatten(), output);
    }

    fn record_values(
        &mut self,
        op: Instruction,
        values: Vec<Option<usize>>,
        first: Option<&Tensor>,
        output: &Tensor,
    ) {
        let value = self.push(op.clone(), values, &output.shape(), output.dtype());
        if first.is_some_and(|first| first.is(output)) {
            return self.write(output, value);
        }
        let base = first.filter(|first| first.storage_id() == output.storage_id());
        let view = base.map(|base| (self.handle(base), Some(op)));
        self.track(output, value, view);
    }

    /// Gives `output` the number or the values of `source`, broadcast and converted.
    fn assign(&mut self, number: Option<Scalar>, inputs: &[Option<&Tensor>], output: &Tensor) {
        let (sizes, dtype) = (Size::each(&output.shape()), output.dtype());
        let (op, values) = match inputs[1] {
            Some(source) => {
                let mut value = self.value(source);
                if source.dtype() != dtype {
                    value = self.push(Instruction::Cast, vec![Some(value)], &source.shape(), dtype);
                }
                (Instruction::Expand { sizes }, vec![Some(value)])
            }
            None => (Instruction::Full { sizes, value: number.unwrap_or(0.into()).into() }, vec![]),
        };
        self.record_values(op, values, inputs[0], output);
    }

    fn primitive(&mut self, op: &Op, inputs: &[Option<&Tensor>], outputs: &[Tensor]) {
        let Some(output) = outputs.first() else { return };
        let (first, shape) = (inputs.first().copied().flatten(), output.shape());
        let instruction = match (op.clone(), first) {
            (Op::Pointwise(name, numbers), _) => {
                let operand = |(input, number): (&Option<&Tensor>, Option<Scalar>)| {
                    input.map(|input| self.value(input)).or_else(|| Some(self.number(number?)))
                };
                let values = inputs.iter().zip(numbers).map(operand).collect();
                return self.record_values(Instruction::Pointwise { name }, values, first, output);
            }
            (Op::Assign(number), _) => return self.assign(number, inputs, output),
            (Op::Detach | Op::NetworkInput, Some(input)) => return self.alias(output, input),
            // A graph leaves the layout and the device to whoever runs it.
            (Op::Copy, Some(input)) if input.dtype() == output.dtype() => {
                let value = self.value(input);
                self.track(output, value, None);
                return;
            }
            (Op::Split { axis }, _) => {
                let mut start = 0;
                for piece in outputs {
                    let len = piece.shape()[axis];
                    self.record(Instruction::Slice(span(axis, start, len, 1)), inputs, piece);
                    start += len;
                }
                return;
            }
            // Its forward ran in ordinary ops, and `custom_op` reports which results are which.
            (Op::Custom(_), _) => return,
            (Op::Copy, _) => Instruction::Cast,
            (Op::Cumsum { axis }, _) => Instruction::Cumsum { axis },
            (Op::ArgSort { descending, axis }, _) => Instruction::Argsort { axis, descending },
            (Op::Softmax { log, axis }, _) => Instruction::Softmax { axis, log },
            (Op::Reshape, _) => Instruction::Reshape { sizes: Size::each(&shape) },
            (Op::Expand, _) => Instruction::Expand { sizes: Size::each(&shape) },
            (Op::Permute(axes), _) => Instruction::Permute { axes: axes.to_vec() },
            (Op::Narrow { axis, start, step }, _) => {
                Instruction::Slice(span(axis, start, shape[axis], step))
            }
            (Op::Select { axis, index }, _) => Instruction::Select { axis, index: index.into() },
            (Op::Unfold { axis, step }, _) => {
                Instruction::Unfold { axis, size: shape[shape.len() - 1], step }
            }
            (Op::Cat { axis }, _) => Instruction::Cat { axis },
            (Op::Pad { sides, value }, _) => {
                let sides = sides.iter().map(|side| side.map(|n| Size::Fixed(n as i64))).collect();
                Instruction::Pad { sides, mode: PadMode::Constant, value: value.into() }
            }
            (Op::Gather { axis }, _) => Instruction::Gather { axis },
            (Op::Scatter { axis, accumulate }, _) => Instruction::Scatter { axis, accumulate },
            (Op::BatchNorm { training, eps }, _) if !training || inputs[3].is_none() => {
                Instruction::BatchNorm { eps }
            }
            (Op::BatchNorm { .. } | Op::Dropout, _) => {
                let hint = "call eval() on its module, or pass training=self.training";
                return self.refuse(format!("{} runs in training mode; {hint}", op.name()));
            }
            (Op::Random, _) => {
                return self.refuse("forward draws random numbers; make them an input".into());
            }
            _ => return self.refuse(format!("{} cannot be carried", op.name())),
        };
        self.record(instruction, inputs, output);
    }
}

fn span(axis: usize, start: usize, len: usize, step: usize) -> Span {
    let stop = start + if len == 0 { 0 } else { (len - 1) * step + 1 };
    Span { axis, start: start.into(), stop: stop.into(), step }
}

impl Observer for Mutex<Recording> {
    fn primitive(&self, op: &Op, inputs: &[Option<&Tensor>], outputs: &[Tensor]) {
        self.lock().primitive(op, inputs, outputs);
    }

    fn whole(&self, op: Instruction, inputs: &[Option<&Tensor>], output: &Tensor) {
        self.lock().record(op, inputs, output);
    }

    fn before_read(&self, op: &str, tensor: &Tensor) -> Result<()> {
        let mut recording = self.lock();
        let Some(&handle) = recording.known.get(&tensor.identity()) else { return Ok(()) };
        let value = recording.current(handle);
        if !recording.from_input[value] {
            return Ok(());
        }
        recording.refuse(format!(
            "forward reads values that depend on its input, with {op}, and a graph would keep \
             whatever it did for the example; use tensor ops, such as where() in place of `if`"
        ));
        recording.refusal.clone().map_or(Ok(()), Err)
    }

    /// A constant must keep the values that the pass found.
    fn before_write(&self, tensor: &Tensor) -> Result<()> {
        let (mut recording, target) = (self.lock(), tensor.array());
        recording.handle(tensor);
        for constant in &mut recording.constants {
            if constant.overlaps(&target) {
                *constant = constant.copied(&constant.layout().order())?;
            }
        }
        Ok(())
    }

    fn rebound(&self, tensor: &Tensor, data: &Tensor) {
        self.lock().alias(tensor, data);
    }
}
