//! Normalisation of channels-last activations, and of weights.

mod batch;
mod columns;
mod group;
mod layer;
mod rows;
mod weight;
