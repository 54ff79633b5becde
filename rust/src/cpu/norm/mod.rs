//! Normalisation of channels-last activations.

mod batch;
mod columns;
mod group;
mod layer;
mod rows;
