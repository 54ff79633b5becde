//! Adding gradients up, in memory that is already there wherever nobody can tell.

use crate::base::{DType, Device, Layout, Result, Tuple, ensure};
use crate::tensor::{Edge, Tensor, is_grad_enabled};

/// Gives what a rule returned the shape, dtype and device of the value that it is the gradient of.
pub fn conform(source: &str, gradient: Tensor, edge: &Edge) -> Result<Tensor> {
    let (port, shape) = (edge.port(), gradient.shape());
    if shape == port.shape {
        return convert(gradient, port.dtype, port.device);
    }
    ensure!(
        Layout::contiguous(&port.shape)?.broadcast_to(&shape).is_some(),
        Autograd,
        "backward: {source} gave a gradient of shape {} for a tensor of shape {}",
        Tuple(&shape),
        Tuple(&port.shape)
    );
    gradient.sum_to(&port.shape)?.to(port.dtype, port.device)
}

/// Takes the handle, so that the result is the only one and its memory can be reused.
fn convert(gradient: Tensor, dtype: DType, device: Device) -> Result<Tensor> {
    gradient.to(dtype, device)
}

/// The sum of two gradients of one value.
pub fn sum(a: Tensor, b: Tensor) -> Result<Tensor> {
    let (total, other): (Tensor, _) = match a.into_unique() {
        Ok(a) => (a.into(), b),
        Err(a) => match b.into_unique() {
            Ok(b) => (b.into(), a),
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
        value.shape() == &gradient.shape()[..],
        Autograd,
        "backward: a tensor was given data of shape {} after its use with shape {}",
        Tuple(value.shape()),
        Tuple(&gradient.shape())
    );
    let (gradient, order) =
        (convert(gradient, value.dtype(), value.device())?, value.layout().order());
    let pair = match tensor.grad() {
        Some(total) => Some((total, gradient)),
        None => tensor.offer_grad(match gradient.into_unique() {
            Ok(array) => array.arranged(&order)?.into(),
            Err(shared) => shared.copied_as(shared.array().copied(&order)?),
        }),
    };
    match pair {
        None => Ok(()),
        Some((total, gradient)) if is_grad_enabled() && !tensor.is_grad_pinned() => {
            tensor.set_grad(Some(&total.add(&gradient)?))
        }
        Some((total, gradient)) => total.add_in_place(&gradient),
    }
}
