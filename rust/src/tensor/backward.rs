//! What an op saves for its gradient, and what its rule sees when it runs.

use std::any::Any;
use std::sync::Arc;

use smallvec::SmallVec;

use super::history::{Edges, OutputMeta};
use super::{Arg, Edge, GradNode, Inputs, Operator, Tensor, is_grad_enabled};
use crate::base::{CollectFew, Error, Layout, Result, Scalar, Spec, ensure, error};
use crate::storage::{Array, SavedArray};

/// One per input of an op. The backward pass sums away broadcast axes and converts the dtype.
pub type Gradients = SmallVec<[Option<Tensor>; 3]>;

/// Values without their history, which would make a cycle of an output and its node.
#[derive(Default)]
pub struct Saved {
    /// The layout of the first input, which the gradient of a view follows.
    layout: Option<Layout>,
    inputs: SmallVec<[(usize, SavedArray); 3]>,
    numbers: SmallVec<[(usize, Scalar); 2]>,
    output: Option<SavedArray>,
    /// The op's [`Output::Saved`](super::Output::Saved).
    extras: Vec<Array>,
    note: Option<Box<dyn Any + Send + Sync>>,
}

impl Saved {
    fn kept(&self) -> impl Iterator<Item = &SavedArray> {
        self.inputs.iter().map(|(_, kept)| kept).chain(&self.output)
    }

    /// Whether it holds memory, which a backward pass should then free.
    fn holds_memory(&self) -> bool {
        self.kept().next().is_some() || !self.extras.is_empty() || self.note.is_some()
    }
}

/// Collects what an op saves, before it runs.
pub struct Saving<'a> {
    /// As the op has arranged them.
    pub inputs: &'a Inputs<Array>,
    edges: Edges,
    saved: Saved,
    keeps_output: bool,
}

impl<'a> Saving<'a> {
    pub(super) fn new(inputs: &'a Inputs<Array>, edges: Edges) -> Self {
        Self { inputs, edges, saved: Saved::default(), keeps_output: false }
    }

    /// Where the gradient of an input goes, if it is recorded.
    pub(crate) fn edge(&self, input: usize) -> Option<&Edge> {
        self.edges.get(input)?.as_ref()
    }

    /// Saves an input, if the gradient of any of the inputs `users` is recorded.
    pub fn input(&mut self, input: usize, users: &[usize]) -> &mut Self {
        if users.iter().any(|&user| self.edge(user).is_some())
            && self.saved.inputs.iter().all(|(kept, _)| *kept != input)
            && let Some(array) = self.inputs.optional(input)
        {
            self.saved.inputs.push((input, SavedArray::new(array.clone())));
        }
        self
    }

    /// Saves the first result.
    pub fn output(&mut self) {
        self.keeps_output = true;
    }

    /// Saves a value of any type.
    pub fn note(&mut self, note: impl Any + Send + Sync) {
        self.saved.note = Some(Box::new(note));
    }

    /// The node of an op whose first `results` outputs are its results.
    pub(super) fn finish(
        mut self,
        op: &dyn Operator,
        outputs: &[Array],
        results: usize,
    ) -> Arc<GradNode> {
        for (index, arg) in self.inputs.args.iter().enumerate() {
            if let Arg::Number(number) = arg {
                self.saved.numbers.push((index, number.value()));
            }
        }
        self.saved.layout = self.inputs.optional(0).map(|first| first.layout.clone());
        self.saved.output = self.keeps_output.then(|| SavedArray::new(outputs[0].clone()));
        self.saved.extras = outputs[results..].to_vec();
        let metas = outputs[..results].iter().map(|output| OutputMeta::of(output)).collect_few();
        GradNode::new(Some(op.boxed()), self.edges, metas, self.saved)
    }
}

impl Edge {
    /// For a change of history alone: the edge of a value like `output`, as if `op` had made it.
    pub(crate) fn derive(op: impl Operator, inputs: &[&Tensor], output: &Spec) -> Option<Self> {
        let edges: Edges = inputs.iter().map(|input| input.edge()).collect();
        edges.iter().any(Option::is_some).then(|| {
            let metas = [OutputMeta::of(output)].into();
            let saved = Saved { layout: Some(inputs[0].layout()), ..Saved::default() };
            Self { node: GradNode::new(Some(Box::new(op)), edges, metas, saved), output: 0 }
        })
    }
}

/// Differentiates the decomposition of the op whose rule is running.
pub type Differentiate = fn(&dyn Operator, &Backward) -> Result<Gradients>;

/// What a gradient rule works from.
pub struct Backward<'a> {
    node: &'a Arc<GradNode>,
    op: &'a dyn Operator,
    saved: &'a Saved,
    differentiate: Differentiate,
    /// One per result; at least one is present.
    pub grads: &'a [Option<Tensor>],
    /// One per input: whether anybody asked for its gradient.
    pub needed: &'a [bool],
}

impl Backward<'_> {
    /// The gradient of the only result that has one.
    pub fn grad(&self) -> &Tensor {
        self.grads.iter().flatten().next().expect("a rule runs only when there is a gradient")
    }

    pub(crate) fn edge(&self, input: usize) -> Option<&Edge> {
        self.node.inputs[input].as_ref()
    }

    /// The shape of an input whose gradient is recorded.
    pub fn input_shape(&self, input: usize) -> &[usize] {
        &self.edge(input).expect("the input has an edge").meta().shape
    }

    /// The layout of the first input, which must have been a tensor.
    pub fn first_layout(&self) -> &Layout {
        self.saved.layout.as_ref().expect("the first input is a tensor")
    }

    /// An input that is a number, or that the op saved.
    pub fn arg(&self, input: usize) -> Result<Arg<Tensor>> {
        if let Some(&(_, number)) = self.saved.numbers.iter().find(|(index, _)| *index == input) {
            return Ok(Arg::Number(number.into()));
        }
        match self.saved.inputs.iter().find(|(index, _)| *index == input) {
            Some((_, kept)) => self.restore(kept, self.edge(input).cloned()).map(Arg::Tensor),
            None => Ok(Arg::Absent),
        }
    }

    /// An input that the op saved, if it was given at all.
    pub fn optional_input(&self, input: usize) -> Result<Option<Tensor>> {
        Ok(self.arg(input)?.tensor().cloned())
    }

    /// An input that the op saved.
    pub fn input(&self, input: usize) -> Result<Tensor> {
        self.optional_input(input).map(|kept| kept.expect("the op saves what its rule reads"))
    }

    /// The first result, which the op saved.
    pub fn output(&self) -> Result<Tensor> {
        let kept = self.saved.output.as_ref().expect("the op saves what its rule reads");
        self.restore(kept, Some(Edge { node: self.node.clone(), output: 0 }))
    }

    /// The op's [`Output::Saved`](super::Output::Saved).
    pub fn extras(&self) -> impl Iterator<Item = Tensor> {
        self.saved.extras.iter().cloned().map(Tensor::from)
    }

    /// What the op noted, if it is of this type.
    pub fn note<T: Any>(&self) -> Option<&T> {
        self.saved.note.as_ref()?.downcast_ref()
    }

    /// Calls `gradient` for each input that needs one.
    pub fn each(&self, mut gradient: impl FnMut(usize) -> Result<Tensor>) -> Result<Gradients> {
        let inputs = self.needed.iter().enumerate();
        inputs.map(|(input, needed)| needed.then(|| gradient(input)).transpose()).try_collect_few()
    }

    /// The gradients of the op's decomposition, which can be differentiated in their turn.
    pub fn through_decomposition(&self) -> Result<Gradients> {
        (self.differentiate)(self.op, self)
    }

    /// Refuses a backward pass that is itself being recorded.
    pub fn first_order_only(&self) -> Result<()> {
        let name = self.op.name();
        ensure!(!is_grad_enabled(), Unsupported, "{name}: create_graph=True is not supported");
        Ok(())
    }

    fn restore(&self, kept: &SavedArray, edge: Option<Edge>) -> Result<Tensor> {
        let array = kept.get().ok_or_else(|| self.node.changed())?;
        Ok(Tensor::assemble(array, None, edge.filter(|_| is_grad_enabled()), None))
    }
}

impl GradNode {
    fn changed(&self) -> Error {
        error!(
            Autograd,
            "backward: a tensor that {} needs for its gradient was changed in place since; change \
             a clone(), or call backward() first",
            self.name()
        )
    }

    /// Runs the rule, and unless `retain` frees what it saved.
    pub fn run(
        self: &Arc<Self>,
        grads: &[Option<Tensor>],
        needed: &[bool],
        retain: bool,
        differentiate: Differentiate,
    ) -> Result<Gradients> {
        let (Some(op), Some(saved)) = (self.op.as_deref(), self.saved.lock().clone()) else {
            return Err(error!(
                Autograd,
                "backward: an earlier pass has freed what {} kept for its gradient; give that pass \
                 retain_graph=True, or detach() values that are carried from step to step",
                self.name()
            ));
        };
        let stamps: SmallVec<[_; 4]> = saved.kept().map(SavedArray::stamp).collect_few();
        let back = Backward { node: self, op, saved: &saved, differentiate, grads, needed };
        let gradients = op.gradient(&back)?;
        // Another thread may write between the check on a saved value and the kernel that reads it.
        if stamps.iter().any(|(storage, version)| storage.version() != *version) {
            return Err(self.changed());
        }
        if saved.holds_memory() && !retain {
            self.saved.lock().take();
        }
        Ok(gradients)
    }
}
