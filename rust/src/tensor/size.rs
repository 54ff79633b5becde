//! Integers and numbers of a recorded graph, which may follow from the sizes of its values.

use serde::{Deserialize, Serialize};

use crate::base::{Result, Scalar, error};

/// An integer that may depend on the shapes of earlier values.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Size {
    Fixed(i64),
    Formula(Box<Formula>),
}

/// Division rounds down, and a comparison is 1 or 0.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Formula {
    /// A value, and one of its axes.
    Dim(usize, usize),
    Add(Size, Size),
    Sub(Size, Size),
    Mul(Size, Size),
    Div(Size, Size),
    Mod(Size, Size),
    Eq(Size, Size),
    Lt(Size, Size),
}

impl From<usize> for Size {
    fn from(size: usize) -> Self {
        Self::Fixed(size as i64)
    }
}

impl From<Formula> for Size {
    fn from(formula: Formula) -> Self {
        Self::Formula(Box::new(formula))
    }
}

impl Size {
    pub fn each(sizes: &[usize]) -> Vec<Self> {
        sizes.iter().map(|&size| size.into()).collect()
    }

    /// Its value, given the size of each value along each axis.
    pub fn eval(&self, dim: &dyn Fn(usize, usize) -> i64) -> Result<i64> {
        self.checked(dim).ok_or_else(|| error!(Value, "a size overflows, or is divided by zero"))
    }

    fn checked(&self, dim: &dyn Fn(usize, usize) -> i64) -> Option<i64> {
        let floor = |a: i64, b: i64| Some(a.checked_div(b)? - i64::from(a % b != 0 && (a ^ b) < 0));
        let formula = match self {
            Self::Fixed(size) => return Some(*size),
            Self::Formula(formula) => formula,
        };
        match &**formula {
            Formula::Dim(value, axis) => Some(dim(*value, *axis)),
            Formula::Add(a, b) => a.checked(dim)?.checked_add(b.checked(dim)?),
            Formula::Sub(a, b) => a.checked(dim)?.checked_sub(b.checked(dim)?),
            Formula::Mul(a, b) => a.checked(dim)?.checked_mul(b.checked(dim)?),
            Formula::Div(a, b) => floor(a.checked(dim)?, b.checked(dim)?),
            Formula::Mod(a, b) => {
                let (a, b) = (a.checked(dim)?, b.checked(dim)?);
                a.checked_sub(floor(a, b)?.checked_mul(b)?)
            }
            Formula::Eq(a, b) => Some((a.checked(dim)? == b.checked(dim)?).into()),
            Formula::Lt(a, b) => Some((a.checked(dim)? < b.checked(dim)?).into()),
        }
    }

    /// Replaces each `Dim` in it.
    pub fn substitute(&mut self, dim: &mut dyn FnMut(usize, usize) -> Self) {
        use Formula::{Add, Dim, Div, Eq, Lt, Mod, Mul, Sub};
        let Self::Formula(formula) = self else { return };
        match &mut **formula {
            Dim(value, axis) => *self = dim(*value, *axis),
            Add(a, b) | Sub(a, b) | Mul(a, b) | Div(a, b) | Mod(a, b) | Eq(a, b) | Lt(a, b) => {
                a.substitute(dim);
                b.substitute(dim);
            }
        }
    }

    /// The values and axes that it depends on.
    pub fn dims(&self) -> Vec<(usize, usize)> {
        let mut dims = vec![];
        self.clone().substitute(&mut |value, axis| {
            dims.push((value, axis));
            Self::Fixed(0)
        });
        dims
    }
}

/// A [`Scalar`] as JSON can hold it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Number {
    Bool(bool),
    Int(Size),
    Float(f64),
    NotFinite(NotFinite),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum NotFinite {
    #[serde(rename = "inf")]
    Infinity,
    #[serde(rename = "-inf")]
    MinusInfinity,
    #[serde(rename = "nan")]
    Nan,
}

impl From<Scalar> for Number {
    fn from(scalar: Scalar) -> Self {
        match scalar {
            Scalar::Bool(value) => Self::Bool(value),
            Scalar::Int(value) => Self::Int(Size::Fixed(value)),
            Scalar::Float(f64::INFINITY) => Self::NotFinite(NotFinite::Infinity),
            Scalar::Float(f64::NEG_INFINITY) => Self::NotFinite(NotFinite::MinusInfinity),
            Scalar::Float(value) if value.is_nan() => Self::NotFinite(NotFinite::Nan),
            Scalar::Float(value) => Self::Float(value),
        }
    }
}

impl Number {
    pub fn eval(&self, dim: &dyn Fn(usize, usize) -> i64) -> Result<Scalar> {
        Ok(match self {
            Self::Bool(value) => Scalar::Bool(*value),
            Self::Int(size) => Scalar::Int(size.eval(dim)?),
            Self::Float(value) => Scalar::Float(*value),
            Self::NotFinite(NotFinite::Infinity) => f64::INFINITY.into(),
            Self::NotFinite(NotFinite::MinusInfinity) => f64::NEG_INFINITY.into(),
            Self::NotFinite(NotFinite::Nan) => f64::NAN.into(),
        })
    }

    pub fn size_mut(&mut self) -> Option<&mut Size> {
        if let Self::Int(size) = self { Some(size) } else { None }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn division_rounds_down_as_in_python() {
        for (a, b, quotient, rest) in
            [(7, 2, 3, 1), (-7, 2, -4, 1), (7, -2, -4, -1), (-6, 3, -2, 0)]
        {
            let eval = |op: fn(Size, Size) -> Formula| {
                Size::from(op(Size::Fixed(a), Size::Fixed(b))).eval(&|_, _| 0).unwrap()
            };
            assert_eq!((eval(Formula::Div), eval(Formula::Mod)), (quotient, rest));
        }
    }

    #[test]
    fn overflow_and_division_by_zero_are_errors() {
        for text in [r#"{"div": [1, 0]}"#, r#"{"mul": [{"dim": [0, 0]}, 9223372036854775807]}"#] {
            assert!(serde_json::from_str::<Size>(text).unwrap().eval(&|_, _| 2).is_err());
        }
    }
}
