//! Chooses an algorithm, from the shape and the instruction set alone.

use super::geometry::Geometry;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pass {
    Forward,
    InputGrad,
    WeightGrad,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Algorithm {
    Direct,
}

/// Every algorithm that takes the geometry.
pub fn candidates(_: &Geometry, _: Pass) -> Vec<Algorithm> {
    vec![Algorithm::Direct]
}
