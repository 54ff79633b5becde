//! A tensor's side of autograd: whether it needs a gradient, and who gets to see it.

use std::sync::{Arc, Weak};

use smallvec::smallvec;

use super::history::{Edges, Hook, OutputMeta, WeakTensor};
use super::{CountedArray, Edge, GradNode, Listener, Tensor, observer};
use crate::base::{Result, Tuple, ensure, error};
use crate::storage::Array;

/// Removes a hook that [`Tensor::add_hook`] added. Dropping it leaves the hook in place.
pub struct HookHandle {
    node: Weak<GradNode>,
    hook: Weak<Hook>,
}

impl HookHandle {
    /// Stops the hook from being called.
    pub fn remove(&self) {
        if let (Some(node), Some(hook)) = (self.node.upgrade(), self.hook.upgrade()) {
            let is_mine =
                |who: &Listener| matches!(who, Listener::Hook(h) if Arc::ptr_eq(h, &hook));
            node.listeners.lock().retain(|(_, who)| !is_mine(who));
        }
    }
}

impl Tensor {
    /// Whether ops on it record their gradients.
    pub fn requires_grad(&self) -> bool {
        self.edge().is_some()
    }

    /// Whether no recorded op made it.
    pub fn is_leaf(&self) -> bool {
        self.edge().is_none_or(|edge| edge.node.is_leaf())
    }

    /// The name of the recorded op that made it.
    pub fn op_name(&self) -> Option<String> {
        self.edge().filter(|edge| !edge.node.is_leaf()).map(|edge| edge.node.name().into())
    }

    /// Asks for the gradient of a leaf, or stops asking.
    pub fn set_requires_grad(&self, required: bool) -> Result<()> {
        if self.requires_grad() == required {
            return Ok(());
        }
        ensure!(
            self.is_leaf(),
            Autograd,
            "requires_grad: only a leaf's flag can change; use detach() to drop a tensor's history"
        );
        let mut state = self.state();
        check_differentiable("requires_grad", &state.data.0)?;
        // A leaf keeps its node, which has its hooks and its place in the graphs that exist.
        let old = state.edge.take().or_else(|| state.inactive_edge.take());
        match required {
            true => state.edge = Some(self.leaf_for(&state.data.0, old.as_ref())),
            false => state.inactive_edge.clone_from(&old),
        }
        let replaced = (old, state.view.take());
        drop(state);
        drop(replaced);
        Ok(())
    }

    /// Makes it a leaf that requires a gradient, and hands it back.
    pub fn into_parameter(self) -> Result<Self> {
        self.set_requires_grad(true).map(|()| self)
    }

    /// Points it at the memory of `data`, of any shape, dtype and device. Its identity, its hooks
    /// and its gradient stay as they are.
    pub fn set_data(&self, data: &Self) -> Result<()> {
        // A view takes its history from its base for the last time.
        self.edge();
        self.adopt(data, false)?;
        observer::current().inspect(|observer| observer.alias(self, data));
        Ok(())
    }

    /// Points the handle at the memory of `other`. The version stays if the values are the same.
    ///
    /// The data and a leaf's node change under one lock, so that an op finds two that agree.
    pub(crate) fn adopt(&self, other: &Self, same_values: bool) -> Result<()> {
        let (array, nominal, _) = other.read(false);
        let mut state = self.state();
        let unfit = state.edge.as_ref().filter(|edge| !edge.meta().fits(&array)).cloned();
        if let Some(edge) = &unfit {
            check_differentiable("set_data", &array)?;
            ensure!(
                edge.node.is_leaf(),
                Autograd,
                "set_data: a tensor with history must keep its shape, dtype and device"
            );
            state.edge = Some(self.leaf_for(&array, Some(edge)));
        }
        let version = state.version() + u64::from(!same_values);
        state.version_offset = version.wrapping_sub(array.storage().version());
        state.epoch += 1;
        let data = std::mem::replace(&mut state.data, CountedArray::new(array));
        let replaced = (data, std::mem::replace(&mut state.nominal, nominal), state.view.take());
        drop(state);
        drop((replaced, unfit));
        Ok(())
    }

    /// The gradient that backward passes have added up.
    pub fn grad(&self) -> Option<Self> {
        self.0.lock().grad.clone()
    }

    /// Whether [`grad`](Self::grad) would give one.
    #[doc(hidden)]
    pub fn has_grad(&self) -> bool {
        self.0.lock().grad.is_some()
    }

    /// Replaces the gradient. A pinned one is written instead, and `None` zeroes it.
    pub fn set_grad(&self, grad: Option<&Self>) -> Result<()> {
        grad.map_or(Ok(()), |grad| self.check_grad(grad))?;
        let Some(pinned) = self.is_grad_pinned().then(|| self.grad()).flatten() else {
            self.store_grad(grad.cloned(), false);
            return Ok(());
        };
        let pinned = pinned.array();
        match grad.map(Self::array) {
            Some(grad) => {
                pinned.writable("grad")?.copy_from(&grad.broadcast_to("grad", pinned.shape())?)
            }
            None => pinned.writable("grad")?.fill(0),
        }
    }

    /// Makes `buffer` the gradient for good, so that it can be shared or be part of a flat buffer.
    /// `None` drops the gradient and the pin.
    pub fn pin_grad(&self, buffer: Option<&Self>) -> Result<()> {
        buffer.map_or(Ok(()), |buffer| self.check_grad(buffer))?;
        self.store_grad(buffer.cloned(), buffer.is_some());
        Ok(())
    }

    /// Whether [`pin_grad`](Self::pin_grad) has fixed its gradient's memory.
    pub fn is_grad_pinned(&self) -> bool {
        self.0.lock().grad_pinned
    }

    /// Makes a tensor with history collect its gradient, as a leaf does.
    pub fn retain_grad(&self) -> Result<()> {
        let edge = self.required_edge("retain_grad")?;
        if !edge.node.is_leaf() && !std::mem::replace(&mut self.0.lock().retains_grad, true) {
            self.set_edge(Some(edge));
        }
        Ok(())
    }

    /// Calls `hook` with its gradient in each backward pass. What it returns replaces the gradient.
    pub fn add_hook(
        &self,
        hook: impl Fn(&Self) -> Result<Option<Self>> + Send + Sync + 'static,
    ) -> Result<HookHandle> {
        let (edge, hook): (_, Arc<Hook>) = (self.required_edge("register_hook")?, Arc::new(hook));
        let handle = HookHandle { node: Arc::downgrade(&edge.node), hook: Arc::downgrade(&hook) };
        edge.node.listeners.lock().push((edge.output, Listener::Hook(hook)));
        Ok(handle)
    }

    pub(crate) fn required_edge(&self, op: &str) -> Result<Edge> {
        self.edge().ok_or_else(|| {
            error!(
                Autograd,
                "{op}: the tensor does not require a gradient; it was detached, or made under \
                 no_grad or from tensors that require none"
            )
        })
    }

    /// Sets the gradient if there is none. Otherwise returns it, and what was offered.
    pub(crate) fn offer_grad(&self, offered: Self) -> Option<(Self, Self)> {
        let mut state = self.0.lock();
        let Some(present) = state.grad.clone() else {
            state.grad = Some(offered);
            return None;
        };
        Some((present, offered))
    }

    pub(crate) fn set_edge(&self, edge: Option<Edge>) {
        let mut state = self.0.lock();
        let (previous, retains) =
            (std::mem::replace(&mut state.edge, edge.clone()), state.retains_grad);
        drop(state);
        if retains {
            let me = WeakTensor::of(self);
            let is_me = |who: &Listener| matches!(who, Listener::Collector(t) if *t == me);
            previous
                .iter()
                .for_each(|old| old.node.listeners.lock().retain(|(_, who)| !is_me(who)));
            edge.iter()
                .for_each(|new| new.node.listeners.lock().push((new.output, self.collector())));
        }
    }

    fn collector(&self) -> Listener {
        Listener::Collector(WeakTensor::of(self))
    }

    /// Its node as a leaf with these values: the old one if that fits, else one with the same hooks.
    fn leaf_for(&self, array: &Array, old: Option<&Edge>) -> Edge {
        let listeners = match old {
            Some(old) if old.meta().fits(array) => return old.clone(),
            Some(old) => old.node.listeners.lock().clone(),
            None => vec![(0, self.collector())],
        };
        let node =
            GradNode::new(None, Edges::new(), smallvec![OutputMeta::of(array)], Default::default());
        *node.listeners.lock() = listeners;
        Edge { node, output: 0 }
    }

    fn store_grad(&self, grad: Option<Self>, pinned: bool) {
        let mut state = self.0.lock();
        state.grad_pinned = pinned;
        let replaced = std::mem::replace(&mut state.grad, grad);
        drop(state);
        drop(replaced);
    }

    fn check_grad(&self, grad: &Self) -> Result<()> {
        let (value, offered) = (self.array(), grad.array());
        ensure!(!self.is(grad), Value, "grad: a tensor cannot be its own gradient");
        ensure!(
            offered.shape() == value.shape(),
            Value,
            "grad: got shape {} for a tensor of shape {}",
            Tuple(offered.shape()),
            Tuple(value.shape())
        );
        let (dtype, device) = (value.dtype, value.device);
        ensure!(offered.dtype == dtype, Type, "grad: got {} for a {dtype} tensor", offered.dtype);
        ensure!(
            offered.device == device,
            Device,
            "grad: got a gradient on {} for a tensor on {device}",
            offered.device
        );
        Ok(())
    }
}

fn check_differentiable(op: &str, array: &Array) -> Result<()> {
    let dtype = array.dtype;
    ensure!(
        dtype.is_float(),
        Type,
        "{op}: only floating-point tensors have gradients, not {dtype}"
    );
    Ok(())
}
