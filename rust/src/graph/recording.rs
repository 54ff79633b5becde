//! A graph while it grows: its values, and what is known of each.

use std::collections::{HashMap, HashSet};
use std::hash::{Hash, Hasher};

use xxhash_rust::xxh3::Xxh3;

use super::open_axes::{FixedSizes, fixed_sizes};
use super::{Graph, Guard, Node, Origin, Source};
use crate::base::{DType, Result};
use crate::storage::Array;
use crate::tensor::{Size, Sizes};

#[derive(Default)]
pub struct Recording {
    graph: Graph,
    info: Vec<ValueInfo>,
    /// The conditions of the guards, as JSON.
    guarded: HashSet<String>,
    /// By the number of their nodes.
    pub constants: HashMap<usize, Array>,
}

struct ValueInfo {
    /// Whether it depends on what the inputs hold.
    from_input: bool,
    fixed: FixedSizes,
    /// Equal for values that two passes over one shape compute alike.
    digest: u64,
    /// Whether the digest is that of its elements, which tells more than how they were made.
    hashes_elements: bool,
}

fn digest(parts: impl Hash) -> u64 {
    let mut hasher = Xxh3::new();
    parts.hash(&mut hasher);
    hasher.finish()
}

impl Recording {
    pub fn push(&mut self, node: Node) -> usize {
        let inputs = || node.inputs.iter().flatten().map(|&input| &self.info[input]);
        let mut bare = node.source.clone();
        bare.sizes().into_iter().for_each(|size| *size = size.value().into());
        let form = serde_json::to_string(&bare).expect("an op has a JSON form");
        let digests: Vec<_> =
            node.inputs.iter().map(|input| Some(self.info[(*input)?].digest)).collect();
        let is_input = matches!(node.source, Source::Input);
        let fixed: Vec<_> = inputs().map(|info| &info.fixed).collect();
        let info = ValueInfo {
            from_input: is_input || inputs().any(|info| info.from_input),
            fixed: if is_input {
                vec![None; node.shape.len()]
            } else {
                fixed_sizes(&node.source, &fixed, &node.shape)
            },
            digest: digest((
                form,
                digests,
                node.result,
                node.dtype,
                is_input.then_some(self.info.len()),
            )),
            hashes_elements: false,
        };
        self.info.push(info);
        self.graph.nodes.push(node);
        self.graph.origins.push(None);
        self.info.len() - 1
    }

    pub fn push_plain(
        &mut self,
        source: Source,
        inputs: &[usize],
        shape: &[usize],
        dtype: DType,
    ) -> usize {
        let inputs = inputs.iter().copied().map(Some).collect();
        self.push(Node { source, inputs, result: 0, shape: shape.to_vec(), dtype })
    }

    pub fn push_constant(&mut self, array: Array) -> usize {
        let value = self.push_plain(
            Source::Constant { name: String::new() },
            &[],
            array.shape(),
            array.dtype,
        );
        self.constants.insert(value, array);
        value
    }

    /// Notes the call that has made the nodes which have no origin yet.
    pub fn attribute(&mut self, origin: Origin) {
        let Graph { nodes, origins, .. } = &mut self.graph;
        let ops = origins.iter_mut().zip(&*nodes).rev();
        for (own, node) in ops.take_while(|(own, _)| own.is_none()) {
            if !matches!(node.source, Source::Input | Source::Constant { .. }) {
                *own = Some(origin.clone());
            }
        }
    }

    pub fn node(&self, value: usize) -> &Node {
        &self.graph.nodes[value]
    }

    pub fn is_from_input(&self, value: usize) -> bool {
        self.info[value].from_input
    }

    /// Hashes the elements of a value into its digest, unless they depend on the inputs.
    pub fn hash_elements(&mut self, value: usize, array: &Array) -> Result<()> {
        let info = &mut self.info[value];
        if !info.from_input && !std::mem::replace(&mut info.hashes_elements, true) {
            info.digest = digest((array.shape(), array.dtype, array.digest()?));
        }
        Ok(())
    }

    pub fn digest(&self, values: &[usize]) -> u64 {
        digest(values.iter().map(|&value| self.info[value].digest).collect::<Vec<_>>())
    }

    /// The shape of a value, with a formula for each axis that is open.
    pub fn sizes(&self, value: usize) -> Sizes {
        let axes = self.node(value).shape.iter().zip(&self.info[value].fixed).enumerate();
        axes.map(|(axis, (&now, fixed))| fixed.map_or(Size::dim(value, axis, now), Size::from))
            .collect()
    }

    pub fn is_guarded(&self, condition: &Size) -> bool {
        !condition.has_formula() || self.guarded.contains(&condition.to_json().to_string())
    }

    pub fn guard(&mut self, holds: Size, reason: String) {
        if let Some((value, axis)) = holds.pinned_dim() {
            self.info[value].fixed[axis] = Some(self.graph.nodes[value].shape[axis]);
        }
        if holds.has_formula() && self.guarded.insert(holds.to_json().to_string()) {
            self.graph.guards.push(Guard { holds, reason });
        }
    }

    /// The conditions under which the inputs keep their sizes, from this axis on.
    pub fn pins_of_inputs(&self, first_axis: usize) -> Vec<Size> {
        let sizes = |input| self.sizes(input).into_iter().skip(first_axis);
        (0..self.graph.inputs().len())
            .flat_map(sizes)
            .map(|size| size.equals(size.value()))
            .collect()
    }

    /// The conditions under which a value that is not computed from the inputs keeps its elements.
    pub fn pins_of(&self, value: usize) -> Vec<Size> {
        let (mut pending, mut seen, mut pins) = (vec![value], HashSet::new(), vec![]);
        while let Some(next) = pending.pop() {
            let mut node = self.node(next).clone();
            pins.extend(node.source.sizes().into_iter().map(|size| size.equals(size.value())));
            pending.extend(node.inputs.into_iter().flatten().filter(|&input| seen.insert(input)));
        }
        pins
    }

    /// The graph of these outputs, without what they do not need, and its constants in order.
    pub fn finish(
        &self,
        outputs: &[usize],
        name: impl Fn(usize, &Array) -> String,
    ) -> (Graph, Vec<(String, Array)>) {
        let mut graph = self.graph.clone();
        // A size that has been pinned is a number from the start, which lets more be folded.
        let mut settled = |value: usize, axis: usize| self.sizes(value)[axis].clone();
        for size in graph.nodes.iter_mut().flat_map(|node| node.source.sizes()) {
            *size = size.substituted(&mut settled);
        }
        for guard in graph.guards.iter_mut().filter(|guard| guard.holds.pinned_dim().is_none()) {
            guard.holds = guard.holds.substituted(&mut settled);
        }
        graph.guards.retain(|guard| guard.holds.has_formula());

        let mut is_needed: Vec<_> =
            graph.nodes.iter().map(|node| matches!(node.source, Source::Input)).collect();
        let guarded =
            graph.guards.iter().flat_map(|guard| guard.holds.dims()).map(|(value, _)| value);
        guarded.chain(outputs.iter().copied()).for_each(|value| is_needed[value] = true);
        for (index, node) in graph
            .nodes
            .iter()
            .enumerate()
            .rev()
            .filter(|(_, node)| !matches!(node.source, Source::Input))
        {
            let measured = node.source.dims().into_iter().map(|(value, _)| value);
            let used = node.inputs.iter().flatten().copied().chain(measured);
            if is_needed[index] {
                used.for_each(|value| is_needed[value] = true);
            }
        }

        let count = |count: &mut usize, &is: &bool| {
            Some(std::mem::replace(count, *count + usize::from(is)))
        };
        let places: Vec<usize> = is_needed.iter().scan(0, count).collect();
        let renumber = |size: &mut Size| {
            *size = size.substituted(&mut |value, axis| Size::dim(places[value], axis, 0))
        };
        let (mut nodes, mut constants) = (vec![], vec![]);
        for (old, mut node) in
            graph.nodes.into_iter().enumerate().filter(|(old, _)| is_needed[*old])
        {
            node.inputs.iter_mut().flatten().for_each(|input| *input = places[*input]);
            node.source.sizes().into_iter().for_each(renumber);
            if let Source::Constant { name: own } = &mut node.source {
                *own = name(places[old], &self.constants[&old]);
                constants.push((own.clone(), self.constants[&old].clone()));
            }
            nodes.push(node);
        }
        graph.guards.iter_mut().for_each(|guard| renumber(&mut guard.holds));
        let mut is_kept = is_needed.iter();
        graph.origins.retain(|_| is_kept.next() == Some(&true));
        (
            Graph { nodes, outputs: outputs.iter().map(|&value| places[value]).collect(), ..graph },
            constants,
        )
    }
}
