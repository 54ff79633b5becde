//! A tape as CUDA graphs: one for each part, in which every kernel follows the one before.
#![allow(unsafe_code)]

use std::ptr::{null, null_mut};
use std::sync::LazyLock;

use cudarc::driver::sys;

use super::arena::Arena;
use super::driver::Context;
use super::function::Launch;
use super::gpu::Gpu;
use super::tape::{KeySource, Noted, Part, Tape};
use crate::base::{RandomKey, Result, ensure};

pub struct Graph {
    parts: Vec<(Vec<KeySource>, Option<Executable>)>,
    /// The keys that this replay has drawn so far.
    keys: Vec<RandomKey>,
    _arena: Arena,
}

impl Graph {
    pub fn new(tape: Tape) -> Result<Self> {
        ensure!(tape.obstacle().is_none(), Value, "the step cannot be replayed");
        let gpu = tape.pool.map(|pool| Gpu::get(pool.queue.context.ordinal)).transpose()?;
        let build = |Part { launches, draws }| {
            let gpu = gpu.filter(|_| !launches.is_empty());
            Ok((draws, gpu.map(|gpu| Executable::new(gpu, launches)).transpose()?))
        };
        let parts = tape.parts.into_iter().map(build).collect::<Result<_>>()?;
        Ok(Self { parts, keys: vec![], _arena: tape.arena })
    }

    pub fn has_kernels(&self, part: usize) -> bool {
        self.parts[part].1.is_some()
    }

    /// Queues a part. A replay must queue all of them, in order.
    pub fn launch(&mut self, part: usize) -> Result<()> {
        if part == 0 {
            self.keys.clear();
        }
        let (draws, executable) = &mut self.parts[part];
        self.keys.extend(draws.iter().map(|source| source.lock().advance()));
        executable.as_mut().map_or(Ok(()), |executable| executable.launch(&self.keys))
    }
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

struct Executable {
    gpu: &'static Gpu,
    /// Its nodes name those of `executable`, so it must live as long.
    template: sys::CUgraph,
    executable: sys::CUgraphExec,
    random_nodes: Vec<RandomNode>,
}

// SAFETY: the driver's handles may be used from any thread, by one at a time.
unsafe impl Send for Executable {}

struct RandomNode {
    node: sys::CUgraphNode,
    launch: Launch,
    word: usize,
    draw: usize,
}

impl Executable {
    fn new(gpu: &'static Gpu, launches: Vec<Noted>) -> Result<Self> {
        let (doing, context) = ("building a graph", gpu.context);
        let mut graph =
            Self { gpu, template: null_mut(), executable: null_mut(), random_nodes: vec![] };
        // SAFETY: writes the handle.
        context.call(doing, || unsafe { sys::cuGraphCreate(&mut graph.template, 0) })?;
        let mut previous: Option<sys::CUgraphNode> = None;
        for Noted { launch, key } in launches {
            let mut node = null_mut();
            // SAFETY: the handles are live, and the driver copies the description and the argument.
            launch.describe(context, |kernel| unsafe {
                sys::cuGraphAddKernelNode_v2(&mut node, graph.template, null(), 0, kernel)
            })?;
            if let Some(previous) = previous {
                graph.order([previous, node], launch.function.starts_early())?;
            }
            graph.random_nodes.extend(key.map(|(word, draw)| RandomNode {
                node,
                launch,
                word,
                draw,
            }));
            previous = Some(node);
        }
        // SAFETY: the template is live, and this writes the handle.
        context.call(doing, || unsafe {
            sys::cuGraphInstantiateWithFlags(&mut graph.executable, graph.template, 0)
        })?;
        Ok(graph)
    }

    /// Makes the second node follow the first.
    fn order(&self, [from, to]: [sys::CUgraphNode; 2], starts_early: bool) -> Result<()> {
        // SAFETY: the graph and its two nodes are live, and each list has one entry.
        self.gpu.context.call("building a graph", || unsafe {
            match ADD_EDGES.filter(|_| starts_early) {
                Some(add) => add(self.template, &from, &to, &PROGRAMMATIC_EDGE, 1),
                None => sys::cuGraphAddDependencies(self.template, &from, &to, 1),
            }
        })
    }

    fn launch(&mut self, keys: &[RandomKey]) -> Result<()> {
        let (context, executable) = (self.gpu.context, self.executable);
        for RandomNode { node, launch, word, draw } in &mut self.random_nodes {
            let RandomKey { seed, stream } = keys[*draw];
            let key = [seed, stream].map(u64::to_ne_bytes);
            launch.args[8 * *word..][..16].copy_from_slice(key.as_flattened());
            // SAFETY: the handles are live. Launches that are already queued keep their argument.
            launch.describe(context, |kernel| unsafe {
                sys::cuGraphExecKernelNodeSetParams_v2(executable, *node, kernel)
            })?;
        }
        self.gpu.queue.flush()?;
        self.gpu.with_fault_record(|_| {
            // SAFETY: the handles are live.
            context.call("replaying a graph", || unsafe {
                sys::cuGraphLaunch(executable, context.stream)
            })
        })
    }
}

impl Drop for Executable {
    fn drop(&mut self) {
        let (doing, context): (_, &Context) = ("freeing a graph", self.gpu.context);
        // SAFETY: each that exists is destroyed once. The driver lets queued launches finish.
        unsafe {
            if !self.executable.is_null() {
                _ = context.call(doing, || sys::cuGraphExecDestroy(self.executable));
            }
            if !self.template.is_null() {
                _ = context.call(doing, || sys::cuGraphDestroy(self.template));
            }
        }
    }
}
