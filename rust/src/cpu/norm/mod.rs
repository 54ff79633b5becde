//! Normalisation of channels-last activations, and of weights.

mod batch;
mod columns;
mod group;
mod layer;
mod layer_grad;
mod rows;
mod weight;
