//! Follows the tensors of a forward pass, and turns its ops into nodes.
//!
//! A graph has no writes and no shared memory. So an in-place op gives its target a new value; if
//! the target is a view, its base gets one too, and the base's other views are taken afresh.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::recording::Recording;
use super::{Node, Source};
use crate::base::{Error, Result, error};
use crate::ops::{Op, Overwrite, Reshape, Slice};
use crate::storage::Array;
use crate::tensor::observer::{Observer, observe};
use crate::tensor::{Arg, Operator, Size, Tensor, WeakTensor, no_grad};

/// What a recording is for.
pub struct RecorderOptions {
    /// The name in error messages.
    pub feature: String,
    /// The inputs and axes that keep the example's size.
    pub fixed: Vec<(usize, usize)>,
    /// The names in files of the ops that the graph may hold, if not all. Others are decomposed.
    pub ops: Option<Vec<String>>,
    /// Gives the file and line of the user's code that is running.
    pub locate: Box<dyn Fn() -> String + Send + Sync>,
    /// Gives the public function that the user's code has called, if any.
    pub identify: Box<dyn Fn() -> Option<String> + Send + Sync>,
}

/// A finished recording.
pub struct Recorded {
    /// The graph as JSON.
    pub graph: String,
    /// They share memory with the model.
    pub constants: Vec<(String, Tensor)>,
    /// Equal for passes over one shape that compute the same from their inputs.
    pub digest: u64,
}

/// Records one forward pass.
#[derive(Clone)]
pub struct Recorder(Arc<(Mutex<Tracker>, RecorderOptions)>);

impl Recorder {
    /// Starts a graph of these inputs.
    pub fn new(inputs: &[Tensor], options: RecorderOptions) -> Self {
        let mut tracker = Tracker::default();
        for (place, input) in inputs.iter().enumerate() {
            let array = input.array();
            tracker.recording.push_plain(Source::Input, &[], array.shape(), array.dtype);
            tracker.track(input, place, None);
            for (axis, size) in tracker.recording.sizes(place).into_iter().enumerate() {
                if options.fixed.contains(&(place, axis)) {
                    let (now, of) = (
                        array.shape()[axis],
                        if inputs.len() > 1 { format!(" of input {place}") } else { String::new() },
                    );
                    let reason = format!(
                        "dimension {axis}{of} must have size {now}, the only one that it was recorded for"
                    );
                    tracker.recording.guard(size.equals(now), reason);
                }
            }
        }
        Self(Arc::new((tracker.into(), options)))
    }

    /// Records the ops that `body` runs on this thread. Afterwards its sizes are plain numbers.
    pub fn run<R>(&self, body: impl FnOnce() -> R) -> R {
        observe(Some(Arc::new(self.clone())), || no_grad(body))
    }

    /// The user's file and line for a graph to keep. That may be shipped, so it names no folder.
    fn place(&self) -> String {
        let place = self.0.1.locate.as_ref()();
        place.rsplit(std::path::is_separator).next().unwrap_or_default().into()
    }

    /// Finding the caller runs the user's interpreter, so the lock must be free meanwhile.
    fn attribute(&self) {
        let origin = (self.0.1.identify.as_ref()(), self.place());
        self.0.0.lock().recording.attribute(origin);
    }

    /// `nesting` is how Python arranges the outputs, as JSON. Constants take the names of `weights`.
    pub fn finish(
        &self,
        outputs: &[Tensor],
        nesting: &str,
        weights: &[(String, Tensor)],
    ) -> Result<Recorded> {
        let mut tracker = self.0.0.lock();
        tracker.refusal.clone().map_or(Ok(()), Err)?;
        let outputs =
            outputs.iter().map(|output| tracker.value(output)).collect::<Result<Vec<_>>>()?;
        let mut named = HashMap::<_, Vec<_>>::new();
        for (name, weight) in weights {
            weight.array().materialize()?;
            named.entry(weight.array().address()).or_default().push((name, weight.array()));
        }
        let name = |value: usize, array: &Array| {
            let address = array.materialize().ok().map(|()| array.address());
            let mut alike = address.and_then(|address| named.get(&address)).into_iter().flatten();
            let found = alike.rfind(|(_, weight)| weight.coincides(array));
            found.map_or(format!("constant:{value}"), |(name, _)| (*name).clone())
        };
        let (mut graph, constants) = tracker.recording.finish(&outputs, name);
        graph.nesting = serde_json::from_str(nesting).map_err(|why| error!(Value, "{why}"))?;
        Ok(Recorded {
            graph: serde_json::to_string(&graph).expect("a graph has a JSON form"),
            constants: constants.into_iter().map(|(name, array)| (name, array.into())).collect(),
            digest: tracker.recording.digest(&outputs),
        })
    }
}

impl Observer for Recorder {
    fn takes(&self, op: &dyn Operator) -> bool {
        Op::of(op).is_some_and(|op| {
            let is_listed = |names: &Vec<String>| {
                let form = Source::Op(op).form();
                names.iter().any(|name| form["op"] == *name)
            };
            self.0.1.ops.as_ref().is_none_or(is_listed)
        })
    }

    fn record(&self, op: &dyn Operator, inputs: &[Arg<&Tensor>], results: &[Tensor]) -> Result<()> {
        self.0.0.lock().record(Op::of(op).expect("it takes the op"), inputs, results)?;
        self.attribute();
        Ok(())
    }

    fn refuse(&self, why: &str) -> Error {
        let refusal =
            error!(Unsupported, "{}: {why} (at {})", self.0.1.feature, self.0.1.locate.as_ref()());
        self.0.0.lock().refusal.get_or_insert(refusal).clone()
    }

    fn alias(&self, tensor: &Tensor, other: &Tensor) {
        let mut tracker = self.0.0.lock();
        let base = tracker.handle(other);
        let value = tracker.current(base);
        tracker.track(tensor, value, Some((base, None)));
    }

    fn share(&self, tensor: &Tensor, axes: &[usize]) {
        self.0.0.lock().share(tensor, axes);
    }

    fn before_read(&self, op: &str, tensor: &Tensor) -> Result<()> {
        let mut tracker = self.0.0.lock();
        let Some(value) = tracker.known_value(tensor) else { return Ok(()) };
        let pins =
            (!tracker.recording.is_from_input(value)).then(|| tracker.recording.pins_of(value));
        drop(tracker);
        let Some(pins) = pins else {
            return Err(self.refuse(&format!(
                "forward reads values that depend on its input, with {op}, and a graph would keep \
                 whatever it did for the example; use tensor ops, such as where() in place of `if`"
            )));
        };
        let reason = format!("forward reads values that depend on a size, with {op}");
        pins.into_iter().for_each(|pin| self.guard(pin, &reason));
        Ok(())
    }

    fn before_write(&self, target: &Tensor, source: &Tensor) -> Result<()> {
        let obstacle = self.0.0.lock().write(target, source)?;
        self.attribute();
        if !target.is_alone() {
            let conditions = self.0.0.lock().sharing(target).clone();
            let reason = "forward writes to memory that reshape() or contiguous() shares for some \
                          sizes and copies for others; write to a clone()";
            conditions.into_iter().for_each(|condition| self.guard(condition, reason));
        }
        obstacle.map_or(Ok(()), |why| Err(self.refuse(&why)))
    }

    fn locate(&self, tensor: &Tensor) -> Option<(usize, Vec<bool>)> {
        let mut tracker = self.0.0.lock();
        let value = tracker.known_value(tensor)?;
        Some((value, tracker.recording.sizes(value).iter().map(Size::has_formula).collect()))
    }

    fn guard(&self, condition: Size, reason: &str) {
        // Finding the place runs the user's interpreter, so the lock must be free meanwhile.
        let is_new = !self.0.0.lock().recording.is_guarded(&condition);
        if is_new {
            let reason = format!("{reason} (at {})", self.place());
            self.0.0.lock().recording.guard(condition, reason);
        }
    }

    fn pin_inputs(&self, first_axis: usize, reason: &str) {
        let pins = self.0.0.lock().recording.pins_of_inputs(first_axis);
        pins.into_iter().for_each(|pin| self.guard(pin, reason));
    }
}

/// Knows which value each tensor holds.
#[derive(Default)]
struct Tracker {
    recording: Recording,
    handles: Vec<Handle>,
    known: HashMap<WeakTensor, usize>,
    /// The error of the first op that a graph cannot hold.
    refusal: Option<Error>,
}

/// What is known of a tensor.
struct Handle {
    value: usize,
    /// The handle that it is a view of, and the op that takes the view. An alias has no op.
    view: Option<(usize, Option<Op>)>,
    /// The handle that owns the memory.
    owner: usize,
    /// How many writes to that memory `value` reflects.
    writes: usize,
    /// Whether the memory was there before the pass.
    outlives_pass: bool,
    /// For an owner, the conditions without which some of its views would be copies.
    sharing: Vec<Size>,
}

impl Tracker {
    fn track(&mut self, tensor: &Tensor, value: usize, view: Option<(usize, Option<Op>)>) -> usize {
        let handle = self.handles.len();
        let owner = view.as_ref().map_or(handle, |(base, _)| self.handles[*base].owner);
        let writes = self.handles.get(owner).map_or(0, |owner| owner.writes);
        self.handles.push(Handle {
            value,
            view,
            owner,
            writes,
            outlives_pass: false,
            sharing: vec![],
        });
        self.known.insert(WeakTensor::of(tensor), handle);
        handle
    }

    /// A tensor that no recorded op has made is a constant.
    fn handle(&mut self, tensor: &Tensor) -> usize {
        if let Some(&handle) = self.known.get(&WeakTensor::of(tensor)) {
            return handle;
        }
        let value = self.recording.push_constant(tensor.array());
        let handle = self.track(tensor, value, None);
        self.handles[handle].outlives_pass = true;
        handle
    }

    fn known_value(&mut self, tensor: &Tensor) -> Option<usize> {
        let handle = *self.known.get(&WeakTensor::of(tensor))?;
        Some(self.current(handle))
    }

    /// The value of a tensor that is about to be used.
    fn value(&mut self, tensor: &Tensor) -> Result<usize> {
        let handle = self.handle(tensor);
        let value = self.current(handle);
        self.recording.hash_elements(value, &tensor.array()).map(|()| value)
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

    /// Adds a node with the shape and dtype of the value `like`.
    fn push_like(&mut self, like: usize, op: Op, inputs: &[usize]) -> usize {
        let Node { shape, dtype, .. } = self.recording.node(like).clone();
        self.recording.push_plain(Source::Op(op), inputs, &shape, dtype)
    }

    fn record(&mut self, op: Op, args: &[Arg<&Tensor>], results: &[Tensor]) -> Result<()> {
        let value = |arg: &Arg<&Tensor>| match arg {
            Arg::Absent => Ok(None),
            Arg::Tensor(tensor) => self.value(tensor).map(Some),
            Arg::Number(number) => {
                let (source, dtype) =
                    (Source::Number { value: number.clone() }, number.value().default_dtype());
                Ok(Some(self.recording.push_plain(source, &[], &[], dtype)))
            }
        };
        let inputs = args.iter().map(value).collect::<Result<Vec<_>>>()?;
        for (result, tensor) in results.iter().enumerate() {
            let (array, source) = (tensor.array(), Source::Op(op.clone()));
            let value = match (&op, inputs.first()) {
                // A graph leaves the layout and the device to whoever runs it.
                (Op::Cast(_), Some(&Some(input)))
                    if self.recording.node(input).dtype == array.dtype =>
                {
                    input
                }
                _ => {
                    let (inputs, shape) = (inputs.clone(), array.shape().to_vec());
                    self.recording.push(Node { source, inputs, result, shape, dtype: array.dtype })
                }
            };
            let base = args
                .first()
                .and_then(Arg::tensor)
                .filter(|first| first.storage_id() == tensor.storage_id());
            let view = base.map(|base| (self.handle(base), Some(op.clone())));
            self.track(tensor, value, view);
        }
        Ok(())
    }

    fn sharing(&mut self, tensor: &Tensor) -> &mut Vec<Size> {
        let handle = self.handle(tensor);
        let owner = self.handles[handle].owner;
        &mut self.handles[owner].sharing
    }

    /// Notes that `axes` must keep size 1, and that slices which take a whole axis must go on to.
    fn share(&mut self, tensor: &Tensor, axes: &[usize]) {
        let Some(mut handle) = self.known.get(&WeakTensor::of(tensor)).copied() else { return };
        let size =
            |handle: usize, axis| self.recording.sizes(self.handles[handle].value).remove(axis);
        let mut conditions: Vec<_> =
            axes.iter().map(|&axis| size(handle, axis).equals(1)).collect();
        while let Some((base, view)) = &self.handles[handle].view {
            if let Some(Op::Slice(Slice { axis, .. })) = view {
                conditions.push(size(handle, *axis as usize).equals(size(*base, *axis as usize)));
            }
            handle = *base;
        }
        conditions.retain(|condition| condition.value() == 1.into());
        self.sharing(tensor).extend(conditions);
    }

    /// Gives `target` the value of `source`. Returns the reason if a graph cannot hold the write.
    fn write(&mut self, target: &Tensor, source: &Tensor) -> Result<Option<String>> {
        let (mut value, mut handle, memory) =
            (self.value(source)?, self.handle(target), target.array());
        while let Some((base, view)) = self.handles[handle].view.clone() {
            if let Some(view) = view {
                let (whole, name) = (self.current(base), view.name().to_owned());
                let Some(written) = self.written_through(view, whole, value) else {
                    return Ok(Some(format!(
                        "a recorded graph cannot hold a write through the result of {name}"
                    )));
                };
                value = written;
            }
            handle = base;
        }
        if self.handles[handle].outlives_pass && self.recording.is_from_input(value) {
            let why = "forward writes a result into a buffer or a parameter, and a graph keeps no \
                       state; if the tensor is only a scratch value, write to a clone()";
            return Ok(Some(why.into()));
        }
        self.handles[handle].value = value;
        self.handles[handle].writes += 1;
        // A constant must keep the values that the pass found.
        for constant in
            self.recording.constants.values_mut().filter(|constant| constant.overlaps(&memory))
        {
            *constant = constant.copied(&constant.layout.order())?;
        }
        Ok(None)
    }

    /// The value of `whole` after `part` was written to a view of it.
    fn written_through(&mut self, view: Op, whole: usize, mut part: usize) -> Option<usize> {
        let mut sizes = self.recording.sizes(whole);
        let numel = |value| self.recording.node(value).shape.iter().product::<usize>();
        let slice = match view {
            Op::Reshape(_) | Op::Expand(_) if numel(part) == numel(whole) => {
                return Some(self.push_like(whole, Op::Reshape(Reshape { sizes }), &[part]));
            }
            Op::Permute(permute) => {
                return Some(self.push_like(whole, Op::Permute(permute.inverse()), &[part]));
            }
            Op::Slice(slice) => slice,
            Op::Select(select) => {
                let length = std::mem::replace(&mut sizes[select.axis as usize], 1.into());
                let (shape, dtype) = (
                    Size::counts(&sizes, "select", "a size").ok()?,
                    self.recording.node(whole).dtype,
                );
                part = self.recording.push_plain(
                    Source::Op(Op::Reshape(Reshape { sizes })),
                    &[part],
                    &shape,
                    dtype,
                );
                let is_from_start = select.index.constant().is_some_and(|index| index >= 0);
                let start = if is_from_start { select.index } else { select.index.modulo(length) };
                Slice { axis: select.axis, stop: start.clone() + 1, start, step: 1 }
            }
            _ => return None,
        };
        Some(self.push_like(whole, Op::Overwrite(Overwrite(slice)), &[whole, part]))
    }
}
