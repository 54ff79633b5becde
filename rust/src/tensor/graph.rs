//! The gradient graph: one node per recorded op, pointing at the nodes of its inputs.

use std::borrow::Cow;
use std::cell::RefCell;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::record::Rule;
use super::{State, Tensor};
use crate::base::{DType, Device, Dims, Result};
use crate::storage::Array;

/// One output of a node.
#[derive(Clone)]
pub struct Edge {
    pub node: Arc<Node>,
    pub output: usize,
}

impl Edge {
    pub fn port(&self) -> &Port {
        &self.node.outputs[self.output]
    }
}

/// What the gradient of an output must look like.
#[derive(PartialEq)]
pub struct Port {
    pub shape: Dims,
    pub dtype: DType,
    pub device: Device,
}

impl Port {
    pub fn of(array: &Array) -> Self {
        Self { shape: array.layout().shape.clone(), dtype: array.dtype(), device: array.device() }
    }
}

pub type Edges = SmallVec<[Option<Edge>; 3]>;

/// May replace a gradient on its way.
pub type Hook = dyn Fn(&Tensor) -> Result<Option<Tensor>> + Send + Sync;

/// Who is told of an output's gradient.
#[derive(Clone)]
pub enum Listener {
    Hook(Arc<Hook>),
    /// A tensor that collects it in its `grad`.
    Collector(WeakTensor),
}

/// Weak, since the tensor owns the node.
#[derive(Clone)]
pub struct WeakTensor(pub(super) Weak<Mutex<State>>);

impl WeakTensor {
    pub fn upgrade(&self) -> Option<Tensor> {
        self.0.upgrade().map(Tensor)
    }
}

pub struct Node {
    pub name: Cow<'static, str>,
    /// Later nodes have larger numbers, so sorting by them orders a graph.
    pub sequence: u64,
    /// Empty for a leaf.
    pub inputs: Edges,
    pub outputs: SmallVec<[Port; 1]>,
    /// Taken away once a backward pass has used the values that it kept.
    pub(super) rule: Mutex<Option<Arc<Rule>>>,
    pub(super) listeners: Mutex<Vec<(usize, Listener)>>,
}

impl Node {
    pub(super) fn new(
        name: Cow<'static, str>,
        inputs: Edges,
        outputs: SmallVec<[Port; 1]>,
        rule: Option<Rule>,
    ) -> Arc<Self> {
        static NODES: AtomicU64 = AtomicU64::new(0);
        let (sequence, rule) = (NODES.fetch_add(1, Relaxed), Mutex::new(rule.map(Arc::new)));
        Arc::new(Self { name, sequence, inputs, outputs, rule, listeners: Mutex::default() })
    }

    pub fn is_leaf(&self) -> bool {
        self.inputs.is_empty()
    }

    /// The listeners of one output, in the order in which they were added.
    pub fn listeners(&self, output: usize) -> SmallVec<[Listener; 2]> {
        let listeners = self.listeners.lock();
        listeners.iter().filter(|(of, _)| *of == output).map(|(_, who)| who.clone()).collect()
    }
}

/// Frees a graph in a loop. Recursion would overflow the stack on a long chain, and a rule can
/// hold more of the graph, so the nodes that die meanwhile queue their parts too.
impl Drop for Node {
    fn drop(&mut self) {
        type Parts = (Edges, Option<Arc<Rule>>);
        thread_local!(static DYING: RefCell<Option<Vec<Parts>>> = const { RefCell::new(None) });

        let parts = (std::mem::take(&mut self.inputs), self.rule.get_mut().take());
        _ = DYING.try_with(|dying| {
            if let Some(queue) = dying.borrow_mut().as_mut() {
                return queue.push(parts);
            }
            dying.replace(Some(Vec::new()));
            let pop = || dying.borrow_mut().as_mut().and_then(Vec::pop);
            std::iter::once(parts).chain(std::iter::from_fn(pop)).for_each(drop);
            dying.replace(None);
        });
    }
}
