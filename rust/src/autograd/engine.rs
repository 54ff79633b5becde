//! One backward pass.

use std::collections::BTreeMap;
use std::sync::Arc;

use smallvec::{SmallVec, smallvec};

use super::BackwardOptions;
use super::accumulate::{collect, conform, sum};
use crate::base::Result;
use crate::tensor::{Edge, GradMode, Listener, Node, Tensor};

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
    node: Arc<Node>,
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
        let entries = reachable(seeds.iter().map(|(edge, _)| edge));
        let mut pass = Self { entries, goal, retain_graph: options.retain_graph, results: vec![] };
        pass.mark_wanted();
        for (edge, gradient) in seeds {
            pass.deliver("the caller", gradient, &edge)?;
        }
        (0..pass.entries.len()).try_for_each(|index| pass.visit(index))?;
        Ok(pass.results)
    }

    fn find(&self, edge: &Edge) -> Option<usize> {
        self.entries.binary_search_by(|entry| edge.node.sequence.cmp(&entry.node.sequence)).ok()
    }

    fn index(&self, edge: &Edge) -> usize {
        self.find(edge).expect("the inputs of a reachable node are reachable")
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
                let input = self.index(edge);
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

    /// Announces a node's gradients, which are complete, and passes them on through its rule.
    fn visit(&mut self, index: usize) -> Result<()> {
        let entry = &mut self.entries[index];
        let (node, mut grads) = (entry.node.clone(), std::mem::take(&mut entry.grads));
        if !entry.wanted || grads.iter().all(Option::is_none) {
            return Ok(());
        }
        for (output, slot) in grads.iter_mut().enumerate() {
            if let Some(gradient) = slot.take() {
                *slot = self.announce(index, Edge { node: node.clone(), output }, gradient)?;
            }
        }
        let is_wanted = |edge: &Edge| self.entries[self.index(edge)].wanted;
        let needed: SmallVec<[_; 8]> =
            node.inputs.iter().map(|edge| edge.as_ref().is_some_and(is_wanted)).collect();
        if !needed.contains(&true) {
            return Ok(());
        }

        let gradients = node.run(&grads, &needed, self.retain_graph)?;
        drop(grads);
        for ((edge, gradient), needed) in node.inputs.iter().zip(gradients).zip(needed) {
            if let (Some(edge), Some(gradient), true) = (edge, gradient, needed) {
                self.deliver(&node.name, gradient, edge)?;
            }
        }
        // Leaves are old and sort last. Visiting each once it is complete frees its gradient, and
        // lets its hooks start while the rest of the pass runs.
        for edge in node.inputs.iter().flatten().filter(|edge| edge.node.is_leaf()) {
            let leaf = self.index(edge);
            self.entries[leaf].awaited -= 1;
            if self.entries[leaf].awaited == 0 {
                self.visit(leaf)?;
            }
        }
        Ok(())
    }

    /// Shows a gradient to its hooks and to whoever asked for it. Returns it if a rule needs it.
    fn announce(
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
                    gradient = gradient
                        .into_unique()
                        .map(Tensor::from)
                        .or_else(|shared| shared.duplicate())?;
                    if let Some(replacement) = hook(&gradient)? {
                        gradient = conform("a hook", replacement, &edge)?;
                    }
                }
                Listener::Collector(tensor) => collector = tensor.upgrade(),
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

/// The nodes that the roots depend on, latest first.
fn reachable<'a>(roots: impl Iterator<Item = &'a Edge>) -> Vec<Entry> {
    let keyed = |edge: &Edge| (edge.node.sequence, edge.node.clone());
    let (mut pending, mut entries): (BTreeMap<_, _>, _) = (roots.map(keyed).collect(), vec![]);
    while let Some((_, node)) = pending.pop_last() {
        pending.extend(node.inputs.iter().flatten().map(keyed));
        let grads = smallvec![None; node.outputs.len()];
        entries.push(Entry { node, grads, asked: SmallVec::new(), wanted: false, awaited: 0 });
    }
    entries
}
