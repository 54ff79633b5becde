//! CUDA graphs, and a cache of them by the kernels that they launch.
//!
//! A graph is only a quicker way to start a list of launches. Before it runs, each node is given the
//! grid and the argument of its launch, so nothing of an earlier call carries over.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::collections::VecDeque;
use std::ptr::{null, null_mut};
use std::sync::LazyLock;

use cudarc::driver::sys;

use super::driver::Context;
use super::function::{Function, Launch};
use crate::base::{ErrorKind, Result};

/// How many lists of kernels are remembered, with or without a graph.
const CAPACITY: usize = 256;

thread_local! {
    static LAUNCHED: Cell<u64> = const { Cell::new(0) };
}

/// How many CUDA graphs this thread has launched.
#[doc(hidden)]
pub fn graph_launches() -> u64 {
    LAUNCHED.get()
}

/// What an instantiated graph cannot change of a node: its kernel, and the kind of its edge.
type NodeKey = (usize, bool);

fn node_key(launch: &Launch) -> NodeKey {
    (std::ptr::from_ref::<Function>(launch.function).addr(), launch.function.starts_early())
}

/// The entry that was used last is first.
#[derive(Default)]
pub struct GraphCache(VecDeque<(Vec<NodeKey>, Option<GraphExec>)>);

impl GraphCache {
    /// The place for the graph of these kernels, if they have come in this order before. Only then
    /// is one worth building.
    pub fn slot(&mut self, launches: &[Launch]) -> Option<&mut Option<GraphExec>> {
        if launches.len() < 2 {
            return None;
        }
        let key: Vec<_> = launches.iter().map(node_key).collect();
        let position = self.0.iter().position(|(known, _)| *known == key);
        let entry = position.and_then(|position| self.0.remove(position));
        self.0.truncate(CAPACITY - 1);
        self.0.push_front(entry.unwrap_or((key, None)));
        position.map(|_| &mut self.0[0].1)
    }
}

/// Starts the launches as the graph in `slot`, which has their kernels or is built now. Returns
/// false, with nothing started, if the driver refuses the graph, as it may when memory is short.
pub fn launch(
    context: &'static Context,
    launches: &[Launch],
    slot: &mut Option<GraphExec>,
) -> Result<bool> {
    let prepared = match slot.take() {
        Some(graph) => graph.updated(launches),
        None => GraphExec::new(context, launches),
    };
    let Ok(graph) = prepared else { return Ok(false) };
    // The driver may put off allocating for a graph until its first launch.
    match graph.launch() {
        Err(error) if error.kind() == ErrorKind::Memory => return Ok(false),
        outcome => outcome?,
    }
    *slot = Some(graph);
    LAUNCHED.set(LAUNCHED.get() + 1);
    Ok(true)
}

type Nodes = *const sys::CUgraphNode;
type AddEdges =
    unsafe extern "C" fn(sys::CUgraph, Nodes, Nodes, *const [u8; 8], usize) -> sys::CUresult;

/// The `CUgraphEdgeData` that lets a kernel start early: the ports of both ends, and the type.
const PROGRAMMATIC_EDGE: [u8; 8] = [1, 0, 1, 0, 0, 0, 0, 0];

/// It came with CUDA 12.3, and cudarc is built for 12.0.
static ADD_EDGES: LazyLock<Option<AddEdges>> = LazyLock::new(|| {
    // SAFETY: the driver has started, stays loaded, and has this signature.
    unsafe { sys::culib().get("cuGraphAddDependencies_v2").ok().map(|function| *function) }
});

/// An instantiated graph, in which every kernel follows the one before.
pub struct GraphExec {
    context: &'static Context,
    /// Its nodes name those of `handle`, so it must live as long.
    template: sys::CUgraph,
    handle: sys::CUgraphExec,
    /// Each with the launch that it is set to.
    nodes: Vec<(sys::CUgraphNode, Launch)>,
}

// SAFETY: the driver's handles may be used from any thread, by one at a time.
unsafe impl Send for GraphExec {}

impl GraphExec {
    fn new(context: &'static Context, launches: &[Launch]) -> Result<Self> {
        let doing = "building a graph";
        let mut graph = Self { context, template: null_mut(), handle: null_mut(), nodes: vec![] };
        // SAFETY: writes the handle.
        context.call(doing, || unsafe { sys::cuGraphCreate(&mut graph.template, 0) })?;
        for launch in launches {
            let mut node = null_mut();
            // SAFETY: the handles are live, and the driver copies the description and the argument.
            launch.describe(context, |kernel| unsafe {
                sys::cuGraphAddKernelNode_v2(&mut node, graph.template, null(), 0, kernel)
            })?;
            if let Some(&(previous, _)) = graph.nodes.last() {
                graph.add_edge([previous, node], launch.function.starts_early())?;
            }
            graph.nodes.push((node, launch.to_owned()));
        }
        // SAFETY: the template is live, and this writes the handle.
        context.call(doing, || unsafe {
            sys::cuGraphInstantiateWithFlags(&mut graph.handle, graph.template, 0)
        })?;
        Ok(graph)
    }

    fn add_edge(&self, [from, to]: [sys::CUgraphNode; 2], starts_early: bool) -> Result<()> {
        // SAFETY: the graph and its two nodes are live, and each list has one entry.
        self.context.call("building a graph", || unsafe {
            match ADD_EDGES.filter(|_| starts_early) {
                Some(add) => add(self.template, &from, &to, &PROGRAMMATIC_EDGE, 1),
                None => sys::cuGraphAddDependencies(self.template, &from, &to, 1),
            }
        })
    }

    /// Sets the nodes that differ, one by one. `cuGraphExecUpdate` would need a whole new graph.
    fn updated(mut self, launches: &[Launch]) -> Result<Self> {
        for ((node, current), launch) in self.nodes.iter_mut().zip(launches) {
            if (current.blocks, &current.args) != (launch.blocks, &launch.args) {
                // SAFETY: the handles are live. Runs that are already queued keep their arguments.
                launch.describe(self.context, |kernel| unsafe {
                    sys::cuGraphExecKernelNodeSetParams_v2(self.handle, *node, kernel)
                })?;
                *current = launch.to_owned();
            }
        }
        Ok(self)
    }

    fn launch(&self) -> Result<()> {
        // SAFETY: the handles are live.
        self.context.call("launching a graph", || unsafe {
            sys::cuGraphLaunch(self.handle, self.context.stream)
        })
    }
}

impl Drop for GraphExec {
    fn drop(&mut self) {
        let doing = "freeing a graph";
        // SAFETY: each that exists is destroyed once. The driver lets queued launches finish.
        unsafe {
            if !self.handle.is_null() {
                _ = self.context.call(doing, || sys::cuGraphExecDestroy(self.handle));
            }
            if !self.template.is_null() {
                _ = self.context.call(doing, || sys::cuGraphDestroy(self.template));
            }
        }
    }
}
