//! Normalisation of channels-last activations.

mod batch;
mod group;
mod layer;
mod rows;

pub use batch::{batch_norm, batch_norm_grad, batch_statistics};
pub use group::{group_norm, group_norm_grad};
