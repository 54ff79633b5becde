//! Adding gradients up, in memory that is already there wherever nobody can tell.

use crate::base::{Device, Layout, Result, Tuple, ensure};
use crate::storage::Array;
use crate::storage::queue::{self, Queueing};
use crate::tensor::{Edge, Tensor, is_grad_enabled};

/// Gives a gradient the shape, dtype and device of the value that it is the gradient of.
///
/// Nobody else has a handle on the result, so it stays as it was checked.
pub fn conform(source: &str, gradient: Tensor, edge: &Edge) -> Result<Tensor> {
    let gradient = gradient.into_private();
    let meta = edge.meta();
    if gradient.inspect(|array| meta.fits(array)) {
        return Ok(gradient);
    }
    let shape = gradient.shape();
    ensure!(
        Layout::contiguous(&meta.shape)?.broadcast_to(&shape).is_some(),
        Autograd,
        "backward: {source} gave a gradient of shape {} for a tensor of shape {}",
        Tuple(&shape),
        Tuple(&meta.shape)
    );
    gradient.sum_to(&meta.shape)?.to(meta.dtype, meta.device)
}

/// The sum of two gradients of one value.
pub fn sum(a: Tensor, b: Tensor) -> Result<Tensor> {
    if a.inspect(Array::is_queued) || b.inspect(Array::is_queued) {
        return a.add(&b);
    }
    // On a GPU the sum waits, so that an activation's gradient can form it on the way.
    let is_plain = |x: &Array| x.device != Device::Cpu && !x.is_deferred();
    if a.inspect(is_plain) && b.inspect(is_plain) {
        return queue::in_mode(queue::current().or(Some(Queueing::Own)), || a.add(&b));
    }
    let (total, other) = match a.into_unique() {
        Ok(a) => (a, b),
        Err(a) => match b.into_unique() {
            Ok(b) => (b, a),
            Err(b) => return a.add(&b),
        },
    };
    total.add_in_place(&other).map(|()| total)
}

/// Adds a gradient to a tensor's `grad`. A first one gets memory of its own, laid out as the tensor
/// is, so that optimisers can walk both in step.
pub fn collect(tensor: &Tensor, gradient: Tensor) -> Result<()> {
    let value = tensor.array();
    ensure!(
        gradient.inspect(|own| own.shape() == value.shape()),
        Autograd,
        "backward: a tensor was given data of shape {} after its use with shape {}",
        Tuple(value.shape()),
        Tuple(&gradient.shape())
    );
    // Taken over, so that the result is the only handle and its memory can be reused.
    let gradient = { gradient }.to(value.dtype, value.device)?;
    let pair = match tensor.grad() {
        Some(total) => Some((total, gradient)),
        None => {
            let order = value.layout.order();
            let own = gradient
                .into_unique()
                .map_or_else(|shared| shared.copied(&order), |own| own.arranged(&order))?;
            if value.device != Device::Cpu {
                // A sum that still waited would hold on to its terms for as long as `grad` lives.
                own.array().materialize()?;
            }
            tensor.offer_grad(own.with_nominal_order(&tensor.nominal_order()))
        }
    };
    match pair {
        None => Ok(()),
        Some((total, gradient)) if is_grad_enabled() && !tensor.is_grad_pinned() => {
            tensor.set_grad(Some(&total.add(&gradient)?))
        }
        Some((total, gradient)) => total.accumulate(gradient),
    }
}
