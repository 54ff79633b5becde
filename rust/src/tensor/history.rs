//! The gradient graph: one node per recorded op, pointing at the nodes of its inputs.

use std::any::Any;
use std::cell::RefCell;
use std::hash::{Hash, Hasher};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::backward::Saved;
use super::{Operator, State, Tensor};
use crate::base::{CollectFew, DType, Device, Dims, Result, Spec, dims_of, prefetch_value};
use crate::storage::queue::{self, Queueing};

/// One output of a node.
#[derive(Clone)]
pub struct Edge {
    pub node: Arc<GradNode>,
    pub output: usize,
}

impl Edge {
    pub fn meta(&self) -> &OutputMeta {
        &self.node.outputs[self.output]
    }
}

/// What the gradient of an output must look like.
pub struct OutputMeta {
    pub shape: Dims,
    pub dtype: DType,
    pub device: Device,
}

impl OutputMeta {
    pub fn of(spec: &Spec) -> Self {
        Self { shape: dims_of(spec.shape()), dtype: spec.dtype, device: spec.device }
    }

    pub fn fits(&self, spec: &Spec) -> bool {
        (spec.shape(), spec.dtype, spec.device) == (&self.shape, self.dtype, self.device)
    }
}

pub type Edges = SmallVec<[Option<Edge>; 3]>;

/// Sees a gradient during the backward pass, and may replace it.
pub type Hook = dyn Fn(&Tensor) -> Result<Option<Tensor>> + Send + Sync;

/// Who is told of an output's gradient.
#[derive(Clone)]
pub enum Listener {
    Hook(Arc<Hook>),
    /// A tensor that collects it in its `grad`. Weak, since the tensor owns the node.
    Collector(WeakTensor),
}

/// A tensor's identity, which is never reused and does not keep its memory alive.
#[derive(Clone)]
pub struct WeakTensor(Weak<Mutex<State>>);

impl PartialEq for WeakTensor {
    fn eq(&self, other: &Self) -> bool {
        self.0.ptr_eq(&other.0)
    }
}

impl Eq for WeakTensor {}

impl Hash for WeakTensor {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.0.as_ptr().hash(hasher);
    }
}

impl WeakTensor {
    pub fn of(tensor: &Tensor) -> Self {
        Self(Arc::downgrade(&tensor.0))
    }

    pub fn upgrade(&self) -> Option<Tensor> {
        self.0.upgrade().map(Tensor)
    }
}

pub struct GradNode {
    /// `None` for a leaf.
    pub(super) op: Option<Box<dyn Operator>>,
    /// Later nodes have larger numbers, so sorting by them orders a graph.
    pub sequence: u64,
    /// How its thread queued when it was made, which its backward pass then does too.
    pub queueing: Option<Queueing>,
    /// Empty for a leaf.
    pub inputs: Edges,
    pub outputs: SmallVec<[OutputMeta; 1]>,
    /// Taken away once a backward pass has used the memory that it holds.
    pub(super) saved: Mutex<Option<Arc<Saved>>>,
    pub(super) listeners: Mutex<Vec<(usize, Listener)>>,
}

impl GradNode {
    pub(super) fn new(
        op: Option<Box<dyn Operator>>,
        inputs: Edges,
        outputs: SmallVec<[OutputMeta; 1]>,
        saved: Saved,
    ) -> Arc<Self> {
        static NODES: AtomicU64 = AtomicU64::new(0);
        let (sequence, saved) = (NODES.fetch_add(1, Relaxed), Mutex::new(Some(saved.into())));
        let (queueing, listeners) = (op.as_ref().and_then(|_| queue::current()), Mutex::default());
        Arc::new(Self { op, sequence, queueing, inputs, outputs, saved, listeners })
    }

    pub fn name(&self) -> &str {
        self.op.as_ref().map_or("leaf", |op| op.name())
    }

    /// Its op, if that is of this kind.
    pub fn op<T: Operator>(&self) -> Option<&T> {
        (self.op.as_deref()? as &dyn Any).downcast_ref()
    }

    pub fn is_leaf(&self) -> bool {
        self.inputs.is_empty()
    }

    /// The listeners of one output, in the order in which they were added.
    pub fn listeners(&self, output: usize) -> SmallVec<[Listener; 2]> {
        let listeners = self.listeners.lock();
        listeners.iter().filter(|(of, _)| *of == output).map(|(_, who)| who.clone()).collect_few()
    }
}

/// Frees a graph in a loop. Recursion would overflow the stack on a long chain, and a saved note
/// can hold more of the graph, so the nodes that die meanwhile queue their parts too.
impl Drop for GradNode {
    fn drop(&mut self) {
        type Parts = (Edges, Option<Arc<Saved>>);
        thread_local!(static DYING: RefCell<Option<Vec<Parts>>> = const { RefCell::new(None) });

        self.inputs.iter().flatten().for_each(|input| prefetch_value(&*input.node));
        self.saved.get_mut().iter().for_each(|saved| prefetch_value(&**saved));
        let parts = (std::mem::take(&mut self.inputs), self.saved.get_mut().take());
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
