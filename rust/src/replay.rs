//! One run of a step on a GPU, recorded so that it can be replayed as CUDA graphs.
//!
//! The caller may pause the recording for work that the host does anew each time, such as an
//! optimiser's. That cuts the step into parts.

use std::hash::{Hash, Hasher};

use xxhash_rust::xxh3::Xxh3;

use crate::base::{Result, bail, ensure};
use crate::cuda::{Graph, Tape};
use crate::storage::{Array, Usage};
use crate::tensor::{Listener, Tensor};

enum Stage {
    Running,
    Paused(Box<Tape>, Usage),
    Built(Graph, Usage),
}

/// A step's kernels, its memory and what it did to gradients.
pub struct Recording {
    stage: Stage,
    /// All tensors that the step can reach from outside.
    tensors: Vec<Tensor>,
    placement: u64,
    /// The gradient of each, before the step and before the running part.
    first_grads: Vec<Option<Tensor>>,
    latest_grads: Vec<Option<Tensor>>,
    /// For each part, the gradients that it replaced.
    new_grads: Vec<Vec<(usize, Option<Tensor>)>>,
}

impl Recording {
    /// A paused recording. If it is `strict`, what cannot be replayed fails where it happens.
    pub fn new(tensors: Vec<Tensor>, strict: bool) -> Result<Self> {
        let first_grads: Vec<_> = tensors.iter().map(Tensor::grad).collect();
        for tensor in tensors.iter().chain(first_grads.iter().flatten()) {
            tensor.array().storage().settle_all()?;
        }
        let (stage, placement) =
            (Stage::Paused(Tape::new(strict), Usage::default()), placement(&tensors).finish());
        Ok(Self { stage, tensors, placement, first_grads, latest_grads: vec![], new_grads: vec![] })
    }

    /// Records what this thread does from now on, as a new part.
    pub fn resume(&mut self) -> Result<()> {
        let (tape, usage) = self.take_paused()?;
        self.latest_grads = self.tensors.iter().map(Tensor::grad).collect();
        tape.start();
        usage.start();
        Ok(())
    }

    /// Ends the running part.
    pub fn pause(&mut self) -> Result<()> {
        ensure!(matches!(self.stage, Stage::Running), Value, "the recording is not running");
        let settled = Usage::settle_running();
        let (Some(tape), Some(usage)) = (Tape::stop(), Usage::stop()) else {
            bail!(Value, "the recording runs on another thread")
        };
        self.stage = Stage::Paused(tape, usage);
        let before = std::mem::take(&mut self.latest_grads);
        let pairs = self.tensors.iter().map(Tensor::grad).zip(before).enumerate();
        let replaced = pairs.filter(|(_, (now, before))| !is_same(now, before));
        self.new_grads.push(replaced.map(|(index, (now, _))| (index, now)).collect());
        settled
    }

    /// Ends it. Returns what the step did that a replay would not, to follow "the step".
    pub fn close(&mut self) -> Result<Option<String>> {
        let Stage::Paused(tape, usage) = &mut self.stage else { bail!(Value, "it is not paused") };
        for grad in &mut self.first_grads {
            grad.take_if(|grad| !usage.contains(grad.array().storage()));
        }
        usage.close();
        let obstacle = tape.obstacle().or_else(|| {
            if usage.involves_cpu() {
                Some("uses a tensor on the CPU; move it to the GPU before the call")
            } else if !usage.is_whole() || placement(&self.tensors).finish() != self.placement {
                Some("replaces a tensor that it has used; update that in place, as with copy_()")
            } else {
                None
            }
        });
        Ok(obstacle.map(String::from))
    }

    /// Equal for two closed recordings of the very same work.
    pub fn digest(&self) -> Result<u128> {
        let Stage::Paused(tape, _) = &self.stage else { bail!(Value, "it is not paused") };
        Ok(tape.digest())
    }

    /// Whether the memory that it used is still there, and the gradients that it added to are
    /// still the gradients.
    pub fn is_current(&self) -> bool {
        let (Stage::Paused(_, usage) | Stage::Built(_, usage)) = &self.stage else { return false };
        let mut grads = self.tensors.iter().zip(&self.first_grads);
        usage.is_whole() && grads.all(|(t, used)| used.is_none() || is_same(&t.grad(), used))
    }

    /// Makes the graphs of a closed recording.
    pub fn build(&mut self) -> Result<()> {
        let (tape, usage) = self.take_paused()?;
        self.stage = Stage::Built(Graph::new(*tape)?, usage);
        Ok(())
    }

    /// Does again what a part did. A replay must run all parts, in order.
    pub fn replay(&mut self, part: usize) -> Result<()> {
        let Stage::Built(graph, usage) = &mut self.stage else { bail!(Value, "it is not built") };
        ensure!(part < self.new_grads.len(), Index, "the recording has no part {part}");
        match graph.has_kernels(part) {
            true => usage.as_one_op(|| graph.launch(part))?,
            false => graph.launch(part)?,
        }
        let mut grads = self.new_grads[part].iter();
        grads.try_for_each(|(index, grad)| self.tensors[*index].set_grad(grad.as_ref()))
    }

    fn take_paused(&mut self) -> Result<(Box<Tape>, Usage)> {
        ensure!(matches!(self.stage, Stage::Paused(..)), Value, "the recording is not paused");
        match std::mem::replace(&mut self.stage, Stage::Running) {
            Stage::Paused(tape, usage) => Ok((tape, usage)),
            _ => unreachable!("it was just checked"),
        }
    }
}

/// A hash of all that decides which kernels a step launches on these tensors, and whether any of
/// them has a hook.
pub fn situation(tensors: &[Tensor]) -> (u64, bool) {
    let mut hash = placement(tensors);
    for tensor in tensors {
        tensor.grad().is_some().hash(&mut hash);
    }
    (hash.finish(), tensors.iter().any(|tensor| hook_count(tensor) > 0))
}

fn placement(tensors: &[Tensor]) -> Xxh3 {
    let address = |array: &Array| array.materialize().ok().map(|()| array.address());
    let mut hash = Xxh3::new();
    for tensor in tensors {
        let array = tensor.array();
        let pinned = tensor.grad().filter(|_| tensor.is_grad_pinned());
        (address(&array), array.shape(), &array.layout.strides, array.dtype).hash(&mut hash);
        (tensor.storage_id(), pinned.map(|grad| address(&grad.array()))).hash(&mut hash);
        (tensor.requires_grad(), hook_count(tensor)).hash(&mut hash);
    }
    hash
}

fn hook_count(tensor: &Tensor) -> usize {
    let listeners = tensor.edge().map(|edge| edge.node.listeners(edge.output)).unwrap_or_default();
    listeners.iter().filter(|who| matches!(who, Listener::Hook(_))).count()
}

fn is_same(a: &Option<Tensor>, b: &Option<Tensor>) -> bool {
    match (a, b) {
        (Some(a), Some(b)) => a.is(b),
        _ => a.is_none() && b.is_none(),
    }
}
