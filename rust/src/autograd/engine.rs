//! One backward pass.

use std::collections::BTreeMap;
use std::sync::Arc;

use smallvec::SmallVec;

use super::BackwardOptions;
use super::accumulate::{collect, conform, sum};
use crate::base::{CollectFew, Result};
use crate::cuda::Buffering;
use crate::ops::Alias;
use crate::storage::queue;
use crate::tensor::{
    Arg, Backward, Edge, GradMode, GradNode, Gradients, Inputs, Listener, Operator, Tensor, apply,
    is_grad_enabled, observer,
};

/// Which gradients a pass is for.
pub enum Goal {
    /// Those of all leaves and retaining tensors, added to their `grad`.
    Leaves,
    /// These, added to their tensors' `grad`.
    Collect(Vec<Edge>),
    /// These, handed back.
    Return(Vec<Edge>),
}

/// A node that the roots depend on.
struct Entry {
    node: Arc<GradNode>,
    /// The gradients of its outputs so far.
    grads: SmallVec<[Option<Tensor>; 1]>,
    /// Which of its outputs were asked for, each with its place in the goal.
    asked: SmallVec<[(usize, usize); 1]>,
    /// Whether it leads to a gradient that was asked for.
    wanted: bool,
    /// How many edges into it have yet to deliver.
    awaited: usize,
}

pub struct Pass {
    /// Latest first, so that a node comes after all that used it.
    entries: Vec<Entry>,
    goal: Goal,
    retain_graph: bool,
    results: Vec<Option<Tensor>>,
}

impl Pass {
    pub fn run(
        seeds: Vec<(Edge, Tensor)>,
        goal: Goal,
        options: BackwardOptions,
    ) -> Result<Vec<Option<Tensor>>> {
        let _mode = GradMode::set(options.create_graph);
        observer::current()
            .inspect(|observer| observer.pin_inputs(0, "forward computes gradients"));
        // What is older than every gradient that was asked for cannot lead to one.
        let oldest = match &goal {
            Goal::Leaves => None,
            Goal::Collect(edges) | Goal::Return(edges) => {
                edges.iter().map(|edge| edge.node.sequence).min()
            }
        };
        let entries = reachable(seeds.iter().map(|(edge, _)| edge), oldest.unwrap_or(0));
        let mut pass = Self { entries, goal, retain_graph: options.retain_graph, results: vec![] };
        pass.mark_wanted();
        let queueing = pass.entries.iter().filter_map(|entry| entry.node.queueing).min();
        match queueing.filter(|_| queue::current().is_none()) {
            None => pass.visit_all(seeds)?,
            mode => Buffering::Short
                .during(|| queue::in_mode(mode, || pass.visit_all(seeds)).and(queue::finish()))?,
        }
        Ok(pass.results)
    }

    fn visit_all(&mut self, seeds: Vec<(Edge, Tensor)>) -> Result<()> {
        for (edge, gradient) in seeds {
            self.deliver("the caller", gradient, &edge)?;
        }
        (0..self.entries.len()).try_for_each(|index| self.visit(index))
    }

    fn find(&self, edge: &Edge) -> Option<usize> {
        self.entries.binary_search_by(|entry| edge.node.sequence.cmp(&entry.node.sequence)).ok()
    }

    fn index(&self, edge: &Edge) -> usize {
        self.find(edge).expect("only roots and wanted inputs get gradients")
    }

    fn mark_wanted(&mut self) {
        if let Goal::Collect(edges) | Goal::Return(edges) = &self.goal {
            self.results.resize(edges.len(), None);
            for (place, edge) in edges.iter().enumerate() {
                if let Some(index) = self.find(edge) {
                    self.entries[index].asked.push((edge.output, place));
                }
            }
        }
        for index in (0..self.entries.len()).rev() {
            let mut wanted =
                matches!(self.goal, Goal::Leaves) || !self.entries[index].asked.is_empty();
            for edge in self.entries[index].node.clone().inputs.iter().flatten() {
                let Some(input) = self.find(edge) else { continue };
                self.entries[input].awaited += 1;
                wanted |= self.entries[input].wanted;
            }
            self.entries[index].wanted = wanted;
        }
    }

    fn deliver(&mut self, source: &str, gradient: Tensor, edge: &Edge) -> Result<()> {
        let (index, gradient) = (self.index(edge), conform(source, gradient, edge)?);
        let slot = &mut self.entries[index].grads[edge.output];
        *slot = Some(match slot.take() {
            Some(earlier) => sum(earlier, gradient)?,
            None => gradient,
        });
        Ok(())
    }

    /// Gives a node's complete gradients to its listeners, and passes them on through its rule.
    fn visit(&mut self, index: usize) -> Result<()> {
        let entry = &mut self.entries[index];
        let (node, mut grads) = (entry.node.clone(), std::mem::take(&mut entry.grads));
        if !entry.wanted || grads.iter().all(Option::is_none) {
            return Ok(());
        }
        for (output, slot) in grads.iter_mut().enumerate() {
            if let Some(gradient) = slot.take() {
                *slot =
                    self.notify_listeners(index, Edge { node: node.clone(), output }, gradient)?;
            }
        }
        let is_wanted =
            |edge: &Edge| self.find(edge).is_some_and(|index| self.entries[index].wanted);
        let needed: SmallVec<[_; 8]> =
            node.inputs.iter().map(|edge| edge.as_ref().is_some_and(is_wanted)).collect_few();
        if !needed.contains(&true) {
            return Ok(());
        }

        let gradients = node.run(&grads, &needed, self.retain_graph, through_decomposition)?;
        drop(grads);
        for ((edge, gradient), needed) in node.inputs.iter().zip(gradients).zip(needed) {
            if let (Some(edge), Some(gradient), true) = (edge, gradient, needed) {
                self.deliver(node.name(), gradient, edge)?;
            }
        }
        // Leaves are old and sort last. Visiting each once it is complete frees its gradient, and
        // lets its hooks start while the rest of the pass runs.
        for edge in node.inputs.iter().flatten().filter(|edge| edge.node.is_leaf()) {
            let Some(leaf) = self.find(edge) else { continue };
            self.entries[leaf].awaited -= 1;
            if self.entries[leaf].awaited == 0 {
                self.visit(leaf)?;
            }
        }
        Ok(())
    }

    /// Shows a gradient to its hooks and to whoever asked for it. Returns it if a rule needs it.
    fn notify_listeners(
        &mut self,
        index: usize,
        edge: Edge,
        mut gradient: Tensor,
    ) -> Result<Option<Tensor>> {
        let mut collector = None;
        for listener in edge.node.listeners(edge.output) {
            match listener {
                Listener::Hook(hook) => {
                    // One gradient can be on its way to several tensors, or be a broadcast, and a
                    // hook may write to it.
                    let own = gradient.into_unique().or_else(|shared| shared.duplicate())?;
                    gradient = conform("a hook", hook(&own)?.unwrap_or(own), &edge)?;
                }
                // A leaf may have been frozen since it was used.
                Listener::Collector(tensor) => {
                    collector = tensor.upgrade().filter(Tensor::requires_grad)
                }
            }
        }
        let mut asked =
            self.entries[index].asked.iter().filter(|(output, _)| *output == edge.output);
        match self.goal {
            Goal::Return(_) => {
                asked.for_each(|&(_, place)| self.results[place] = Some(gradient.clone()));
                collector = None;
            }
            Goal::Collect(_) if asked.next().is_none() => collector = None,
            _ => {}
        }
        let onward = (!edge.node.is_leaf()).then(|| gradient.clone());
        collector.map_or(Ok(()), |tensor| collect(&tensor, gradient))?;
        Ok(onward)
    }
}

/// The gradients of an op, from a pass of their own through its decomposition.
fn through_decomposition(op: &dyn Operator, back: &Backward) -> Result<Gradients> {
    let options = BackwardOptions { retain_graph: true, create_graph: is_grad_enabled() };
    let _mode = GradMode::set(true);
    // One input may depend on another, so each gets a node of its own at which the pass ends.
    let own = |input| match back.arg(input)? {
        Arg::Tensor(tensor) => apply(Alias("input"), &[(&tensor).into()]).map(Arg::Tensor),
        other => Ok(other),
    };
    let inputs: Inputs<Tensor> = (0..back.needed.len()).map(own).collect::<Result<_>>()?;
    let needed = back.needed.iter().enumerate().filter(|(_, needed)| **needed);
    let ends = needed
        .map(|(input, _)| inputs.get(input)?.required_edge(op.name()))
        .collect::<Result<_>>()?;
    let results = op.decompose(&inputs)?.into_iter().zip(back.grads);
    let seeds = results.filter_map(|(result, grad)| result.edge().zip(grad.clone())).collect();
    let mut gradients = Pass::run(seeds, Goal::Return(ends), options)?.into_iter();
    Ok(back
        .needed
        .iter()
        .map(|needed| needed.then(|| gradients.next()).flatten().flatten())
        .collect())
}

/// The roots, and the nodes from `oldest` on that they depend on, latest first.
fn reachable<'a>(roots: impl Iterator<Item = &'a Edge>, oldest: u64) -> Vec<Entry> {
    let mut entries = Vec::with_capacity(8);
    let keyed = |edge: &'a Edge| (edge.node.sequence, &edge.node);
    let mut pending: BTreeMap<_, _> = roots.map(keyed).collect();
    while let Some((_, node)) = pending.pop_last() {
        pending.extend(node.inputs.iter().flatten().map(keyed).filter(|(age, _)| *age >= oldest));
        let node = node.clone();
        let grads = node.outputs.iter().map(|_| None).collect_few();
        entries.push(Entry { node, grads, asked: SmallVec::new(), wanted: false, awaited: 0 });
    }
    entries
}
