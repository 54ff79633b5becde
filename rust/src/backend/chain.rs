//! Several rows of the elementwise table, applied in one pass.

use std::hash::{Hash, Hasher};

use smallvec::{SmallVec, smallvec};

use super::Pointwise;

/// A number that is compared by its bits, so that settings which hold one can be looked up.
#[derive(Clone, Copy, Debug)]
pub struct Constant(pub f64);

impl PartialEq for Constant {
    fn eq(&self, other: &Self) -> bool {
        self.0.to_bits() == other.0.to_bits()
    }
}

impl Eq for Constant {}

impl Hash for Constant {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.0.to_bits().hash(hasher);
    }
}

/// An operand of a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Term {
    Input(usize),
    Number(Constant),
    /// The result of an earlier link.
    Link(usize),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Link {
    pub op: Pointwise,
    pub terms: SmallVec<[Term; 4]>,
}

/// Gives the result of its last link. With no links it copies its only input.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Chain {
    pub links: Vec<Link>,
}

impl Chain {
    /// The most inputs and distinct numbers, together.
    pub const MOST_SOURCES: usize = 11;
    /// The same in a GPU's kernel, where each use of a number counts.
    pub const MOST_GPU_SOURCES: usize = 8;
    pub const MOST_LINKS: usize = 16;

    pub fn terms(&self) -> impl Iterator<Item = &Term> {
        self.links.iter().flat_map(|link| &link.terms)
    }

    pub fn numbers(&self) -> SmallVec<[Constant; 4]> {
        let mut numbers: SmallVec<_> = smallvec![];
        for term in self.terms() {
            if let Term::Number(number) = term
                && !numbers.contains(number)
            {
                numbers.push(*number);
            }
        }
        numbers
    }

    pub fn weight(&self) -> usize {
        self.links.iter().map(|link| link.op.weight()).sum::<usize>().max(1)
    }
}

impl Pointwise {
    /// The time for an element, where an addition takes 1.
    pub(crate) const fn weight(self) -> usize {
        use Pointwise::*;
        match self {
            Add | AddScaled | Sub | Mul | Addcmul | Neg | Abs | Square | Maximum | Minimum
            | ClampMin | ClampMax | Clamp | Normalize | ScaledSub | Relu | ReluGrad | Hardtanh
            | HardtanhGrad | LeakyRelu | LeakyReluGrad | SigmoidGrad | TanhGrad | WeightedSum => 1,
            Hardsigmoid | HardsigmoidGrad | Hardswish | HardswishGrad => 2,
            Div | Sqrt => 3,
            Gelu | GeluGrad | Erf | TanhGate => 12,
            Pow => 24,
            _ => 6,
        }
    }
}
