//! Normalisation of channels-last activations.

mod batch;
mod group;
mod layer;
mod rows;
