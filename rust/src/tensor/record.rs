//! How an op records its gradient rule, and what that rule sees when it runs.

use std::sync::Arc;

use smallvec::SmallVec;

use super::graph::{Edges, Port};
use super::{Edge, Node, Op, Tensor, is_grad_enabled, trace};
use crate::base::{Result, ensure, error};
use crate::storage::Array;

/// One per input of an op. The backward pass sums away broadcast axes and converts the dtype.
pub type Gradients = SmallVec<[Option<Tensor>; 3]>;

/// A gradient rule written in ordinary ops, so that it can be differentiated in its turn.
pub trait RuleFn: Fn(&Backward) -> Result<Gradients> + Send + Sync + 'static {}

impl<F: Fn(&Backward) -> Result<Gradients> + Send + Sync + 'static> RuleFn for F {}

/// A value without its history, which would make a cycle of an output and its node.
struct Kept {
    array: Array,
    version: u64,
}

impl Kept {
    fn new(array: Array) -> Self {
        Self { version: array.storage().version(), array }
    }
}

pub struct Rule {
    inputs: SmallVec<[(usize, Kept); 2]>,
    output: Option<Kept>,
    /// Whether it holds memory, and so is dropped after use.
    heavy: bool,
    run: Box<dyn RuleFn>,
}

/// An op on its way into the graph and the trace. Every op ends in one.
pub struct Step<'a> {
    op: Op,
    inputs: SmallVec<[Option<&'a Tensor>; 4]>,
    /// Empty if no gradient is recorded.
    edges: Edges,
    kept: SmallVec<[(usize, Kept); 2]>,
    keeps_output: bool,
    heavy: bool,
}

impl<'a> Step<'a> {
    pub fn new<T>(op: Op, inputs: impl IntoIterator<Item = T>) -> Self
    where
        T: Into<Option<&'a Tensor>>,
    {
        Self::begin(op, inputs.into_iter().map(Into::into).collect())
    }

    fn begin(op: Op, inputs: SmallVec<[Option<&'a Tensor>; 4]>) -> Self {
        let mut edges = Edges::new();
        if is_grad_enabled() {
            edges.extend(inputs.iter().map(|input| input.and_then(Tensor::edge)));
            if edges.iter().all(Option::is_none) {
                edges.clear();
            }
        }
        Self { op, inputs, edges, kept: SmallVec::new(), keeps_output: false, heavy: false }
    }

    /// Whether the gradient of this input is recorded.
    pub fn needs(&self, input: usize) -> bool {
        self.edges.get(input).is_some_and(Option::is_some)
    }

    /// Keeps an input for the rule, if the gradient of any of `users` is recorded. Call it before
    /// the kernel, or another thread's write in between would go unnoticed.
    pub fn keep(mut self, input: usize, users: &[usize]) -> Self {
        if users.iter().any(|&user| self.needs(user))
            && self.kept.iter().all(|(kept, _)| *kept != input)
            && let Some(tensor) = self.inputs[input]
        {
            self.kept.push((input, Kept::new(tensor.array())));
            self.heavy = true;
        }
        self
    }

    /// Keeps the output for the rule.
    pub fn keep_output(self) -> Self {
        Self { keeps_output: true, heavy: true, ..self }
    }

    /// Says that the rule itself holds memory, which a backward pass should free.
    pub fn holding_memory(self) -> Self {
        Self { heavy: true, ..self }
    }

    /// For an op that has no gradient.
    pub fn finish_constant(self, output: Array) -> Tensor {
        self.noted(output.into())
    }

    /// For an op that wrote into its first input without recording a gradient.
    pub fn finish_in_place(self) {
        self.inputs[0].into_iter().for_each(|target| _ = self.noted(target.clone()));
    }

    pub fn finish(
        self,
        output: Array,
        rule: impl Fn(&Backward) -> Result<Gradients> + Send + Sync + 'static,
    ) -> Tensor {
        let rule = self.boxed(rule);
        self.single(output, false, rule)
    }

    /// For an op whose output is a view of its first input.
    pub fn finish_view(
        self,
        output: Array,
        rule: impl Fn(&Backward) -> Result<Gradients> + Send + Sync + 'static,
    ) -> Tensor {
        let rule = self.boxed(rule);
        self.single(output, true, rule)
    }

    /// For an op with any number of outputs, which may all be views of its first input.
    pub fn finish_many(
        mut self,
        outputs: Vec<Array>,
        are_views: bool,
        rule: impl Fn(&Backward) -> Result<Gradients> + Send + Sync + 'static,
    ) -> Vec<Tensor> {
        let node = self.boxed(rule).map(|rule| self.node(&outputs, rule));
        let wrap = |(index, array)| self.output(node.clone(), index, array, are_views);
        let outputs: Vec<_> = outputs.into_iter().enumerate().map(wrap).collect();
        trace::note(&self.op, &self.inputs, &outputs);
        outputs
    }

    /// For a change of history alone: the edge of a value like `output`.
    pub fn into_edge(
        mut self,
        output: &Array,
        rule: impl Fn(&Backward) -> Result<Gradients> + Send + Sync + 'static,
    ) -> Option<Edge> {
        let node = self.boxed(rule).map(|rule| self.node(std::slice::from_ref(output), rule));
        node.map(|node| Edge { node, output: 0 })
    }

    fn boxed(&self, rule: impl RuleFn) -> Option<Box<dyn RuleFn>> {
        (!self.edges.is_empty()).then(|| Box::new(rule) as _)
    }

    fn single(mut self, output: Array, is_view: bool, rule: Option<Box<dyn RuleFn>>) -> Tensor {
        let node = rule.map(|rule| self.node(std::slice::from_ref(&output), rule));
        self.noted(self.output(node, 0, output, is_view))
    }

    fn node(&mut self, outputs: &[Array], run: Box<dyn RuleFn>) -> Arc<Node> {
        let output = self.keeps_output.then(|| Kept::new(outputs[0].clone()));
        let rule = Rule { inputs: std::mem::take(&mut self.kept), output, heavy: self.heavy, run };
        let ports = outputs.iter().map(Port::of).collect();
        Node::new(self.op.name(), std::mem::take(&mut self.edges), ports, Some(rule))
    }

    fn output(
        &self,
        node: Option<Arc<Node>>,
        output: usize,
        array: Array,
        is_view: bool,
    ) -> Tensor {
        let edge = node.filter(|_| array.dtype().is_float()).map(|node| Edge { node, output });
        let view = if is_view { self.inputs[0].map(Tensor::new_view) } else { None };
        Tensor::with_history(array, edge, view)
    }

    fn noted(&self, output: Tensor) -> Tensor {
        trace::note(&self.op, &self.inputs, std::slice::from_ref(&output));
        output
    }
}

/// What a gradient rule works from.
pub struct Backward<'a> {
    node: &'a Arc<Node>,
    rule: &'a Rule,
    /// One per output; at least one is present.
    pub grads: &'a [Option<Tensor>],
    /// One per input: whether anybody asked for its gradient.
    pub needed: &'a [bool],
}

impl Backward<'_> {
    /// The gradient of the only output.
    pub fn grad(&self) -> &Tensor {
        self.grads[0].as_ref().expect("a rule runs only when there is a gradient")
    }

    /// The shape of an input whose gradient is recorded.
    pub fn input_shape(&self, input: usize) -> &[usize] {
        &self.node.inputs[input].as_ref().expect("the input has an edge").port().shape
    }

    /// Whether an input's gradient only goes, perhaps rearranged, to an [`Op::NetworkInput`].
    pub fn is_seldom_read(&self, input: usize) -> bool {
        let rearranging =
            [Op::Copy, Op::Reshape, Op::Permute(Default::default())].map(|op| op.name());
        let mut edge = self.node.inputs[input].as_ref();
        while let Some(Edge { node, .. }) =
            edge.filter(|edge| rearranging.contains(&edge.node.name))
        {
            edge = node.inputs.first().and_then(Option::as_ref);
        }
        !is_grad_enabled() && edge.is_some_and(|edge| edge.node.name == Op::NetworkInput.name())
    }

    /// An input that the op kept.
    pub fn input(&self, input: usize) -> Result<Tensor> {
        self.optional_input(input).map(|kept| kept.expect("the op keeps what its rule reads"))
    }

    /// An input that the op kept, if it was given at all.
    pub fn optional_input(&self, input: usize) -> Result<Option<Tensor>> {
        let kept = self.rule.inputs.iter().find(|(index, _)| *index == input);
        kept.map(|(_, kept)| self.restore(kept, self.node.inputs[input].clone())).transpose()
    }

    /// The output, if the op kept it.
    pub fn output(&self) -> Result<Tensor> {
        let kept = self.rule.output.as_ref().expect("the op keeps what its rule reads");
        self.restore(kept, Some(Edge { node: self.node.clone(), output: 0 }))
    }

    /// Calls `gradient` for each input that needs one.
    pub fn each(&self, mut gradient: impl FnMut(usize) -> Result<Tensor>) -> Result<Gradients> {
        let inputs = self.needed.iter().enumerate();
        inputs.map(|(input, needed)| needed.then(|| gradient(input)).transpose()).collect()
    }

    /// Refuses a backward pass that is itself being recorded.
    pub fn first_order_only(&self) -> Result<()> {
        let name = &self.node.name;
        ensure!(!is_grad_enabled(), Unsupported, "{name}: create_graph=True is not supported");
        Ok(())
    }

    fn restore(&self, kept: &Kept, edge: Option<Edge>) -> Result<Tensor> {
        self.node.check_unchanged(kept.array.storage().version() == kept.version)?;
        Ok(Tensor::with_history(kept.array.clone(), edge.filter(|_| is_grad_enabled()), None))
    }
}

impl Rule {
    /// A number that rises with every write to what it keeps.
    fn writes(&self) -> u64 {
        let kept = self.inputs.iter().map(|(_, kept)| kept).chain(&self.output);
        kept.map(|kept| kept.array.storage().version()).sum()
    }
}

impl Node {
    fn check_unchanged(&self, is_unchanged: bool) -> Result<()> {
        ensure!(
            is_unchanged,
            Autograd,
            "backward: a tensor that {} needs for its gradient was changed in place since; change \
             a clone(), or call backward() first",
            self.name
        );
        Ok(())
    }

    /// Runs the rule, and unless `retain` frees what it kept.
    pub fn run(
        self: &Arc<Self>,
        grads: &[Option<Tensor>],
        needed: &[bool],
        retain: bool,
    ) -> Result<Gradients> {
        let rule = self.rule.lock().clone().ok_or_else(|| {
            error!(
                Autograd,
                "backward: an earlier pass has freed what {} kept for its gradient; give that pass \
                 retain_graph=True, or detach() values that are carried from step to step",
                self.name
            )
        })?;
        let before = rule.writes();
        let gradients = (rule.run)(&Backward { node: self, rule: &rule, grads, needed })?;
        // Another thread may write between the check on a kept value and the kernel that reads it.
        self.check_unchanged(rule.writes() == before)?;
        if rule.heavy && !retain {
            self.rule.lock().take();
        }
        Ok(gradients)
    }
}
