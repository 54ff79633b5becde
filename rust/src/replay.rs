//! One run of a step on a GPU, recorded so that it can be replayed as CUDA graphs.
//!
//! The caller may pause the recording for work that the host does anew each time, such as an
//! optimiser's. That cuts the step into parts.

use std::hash::{Hash, Hasher};

use xxhash_rust::xxh3::Xxh3;

use crate::base::{Error, Result, bail, ensure, error};
use crate::cuda::Outline;
use crate::cuda::capture::Capture;
use crate::storage::{Array, Usage};
use crate::tensor::{Listener, Tensor};

/// A step's kernels, its memory and what it did to gradients.
pub struct Recording {
    /// `None` while it runs, when the thread has both.
    paused: Option<(Box<Capture>, Usage)>,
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
    /// A paused recording.
    pub fn new(tensors: Vec<Tensor>) -> Result<Self> {
        let first_grads: Vec<_> = tensors.iter().map(Tensor::grad).collect();
        for tensor in tensors.iter().chain(first_grads.iter().flatten()) {
            tensor.array().storage().settle_all()?;
        }
        let (paused, placement) = (Some(Default::default()), placement(&tensors).finish());
        Ok(Self {
            paused,
            tensors,
            placement,
            first_grads,
            latest_grads: vec![],
            new_grads: vec![],
        })
    }

    /// Records what this thread does from now on, as a new part.
    pub fn resume(&mut self) -> Result<()> {
        let (capture, usage) = self.paused.take().ok_or_else(not_paused)?;
        self.latest_grads = self.tensors.iter().map(Tensor::grad).collect();
        capture.start();
        usage.start();
        Ok(())
    }

    /// Ends the running part.
    pub fn pause(&mut self) -> Result<()> {
        ensure!(self.paused.is_none(), Value, "the recording is not running");
        let settled = Usage::settle_running();
        let (Some((capture, submitted)), Some(usage)) = (Capture::stop(), Usage::stop()) else {
            bail!(Value, "the recording runs on another thread")
        };
        self.paused = Some((capture, usage));
        let before = std::mem::take(&mut self.latest_grads);
        let pairs = self.tensors.iter().map(Tensor::grad).zip(before).enumerate();
        let replaced = pairs.filter(|(_, (now, before))| !is_same(now, before));
        self.new_grads.push(replaced.map(|(index, (now, _))| (index, now)).collect());
        settled.and(submitted)
    }

    /// Ends it. Returns what the step did that a replay would not, to follow "the step".
    pub fn close(&mut self) -> Result<Option<&'static str>> {
        let (capture, usage) = self.paused.as_mut().ok_or_else(not_paused)?;
        for grad in &mut self.first_grads {
            grad.take_if(|grad| !usage.contains(grad.array().storage()));
        }
        usage.close();
        Ok(capture.obstacle.or_else(|| {
            if usage.involves_cpu() {
                Some("uses a tensor on the CPU; move it to the GPU before the call")
            } else if !usage.is_whole() || placement(&self.tensors).finish() != self.placement {
                Some("replaces a tensor that it has used; update that in place, as with copy_()")
            } else {
                None
            }
        }))
    }

    /// Hands over what it launched, to be compared with another recording.
    pub fn take_outline(&mut self) -> Result<Outline> {
        Ok(std::mem::take(&mut self.paused.as_mut().ok_or_else(not_paused)?.0.outline))
    }

    /// Whether the memory that it used is still there, and the gradients that it added to are
    /// still the gradients.
    pub fn is_current(&self) -> bool {
        let Some((_, usage)) = &self.paused else { return false };
        let mut grads = self.tensors.iter().zip(&self.first_grads);
        usage.is_whole() && grads.all(|(t, used)| used.is_none() || is_same(&t.grad(), used))
    }

    /// Does again what a part did. A replay must run all parts, in order.
    pub fn replay(&mut self, part: usize) -> Result<()> {
        let (capture, usage) = self.paused.as_mut().ok_or_else(not_paused)?;
        ensure!(part < self.new_grads.len(), Index, "the recording has no part {part}");
        match capture.has_kernels(part) {
            true => usage.as_one_op(|| capture.replay(part))?,
            false => capture.replay(part)?,
        }
        let mut grads = self.new_grads[part].iter();
        grads.try_for_each(|(index, grad)| self.tensors[*index].set_grad(grad.as_ref()))
    }
}

fn not_paused() -> Error {
    error!(Value, "the recording is not paused")
}

/// A hash of all that decides which kernels a step launches on these tensors.
pub fn situation(tensors: &[Tensor]) -> u64 {
    let mut hash = placement(tensors);
    for tensor in tensors {
        tensor.grad().is_some().hash(&mut hash);
    }
    hash.finish()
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
