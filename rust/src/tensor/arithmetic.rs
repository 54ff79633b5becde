//! What can be done with sizes, by Python's rules.

use serde::de::value::{Error, StrDeserializer};
use serde::{Deserialize, Serialize};

use crate::base::Scalar;

/// A step of a size's formula. Its name is part of the format of frozen files.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Arithmetic {
    /// `a + b`
    Add,
    /// `a - b`
    Sub,
    /// `a * b`
    Mul,
    /// `a // b`, which rounds down.
    Div,
    /// `a % b`, which has the sign of `b`.
    Mod,
    /// `a / b`, which is a float.
    TrueDiv,
    /// `a ** b`
    Pow,
    /// The smaller, as a float if either is one.
    Min,
    /// The larger, as a float if either is one.
    Max,
    /// 1 if `a == b`, and else 0.
    Eq,
    /// 1 if `a < b`, and else 0.
    Lt,
    /// The integer at or below.
    Floor,
    /// The integer at or above.
    Ceil,
    /// The nearest integer, and the even one of two.
    Round,
    /// The integer towards zero.
    Trunc,
    /// The nearest float32, in which ONNX graphs compute some sizes.
    Single,
}

impl Arithmetic {
    /// The one of this name, if it takes that many operands.
    pub fn named(name: &str, operands: usize) -> Option<Self> {
        let op = Self::deserialize(StrDeserializer::<Error>::new(name)).ok()?;
        let is_unary =
            matches!(op, Self::Floor | Self::Ceil | Self::Round | Self::Trunc | Self::Single);
        (operands == if is_unary { 1 } else { 2 }).then_some(op)
    }

    /// An op of one operand ignores `b`. What Python would raise for, or 64 bits cannot hold, is
    /// NaN, and so is everything computed from that.
    pub(super) fn evaluate(self, a: Scalar, b: Scalar) -> Scalar {
        let result = match (a, b) {
            (Scalar::Float(_), _) | (_, Scalar::Float(_)) => self.on_floats(a.to_f64(), b.to_f64()),
            _ => self.on_integers(a.to_i64(), b.to_i64()),
        };
        result.unwrap_or(f64::NAN.into())
    }

    fn on_integers(self, a: i64, b: i64) -> Option<Scalar> {
        let floor = || Some(a.checked_div(b)? - i64::from(a % b != 0 && (a ^ b) < 0));
        Some(Scalar::Int(match self {
            Self::Add => a.checked_add(b)?,
            Self::Sub => a.checked_sub(b)?,
            Self::Mul => a.checked_mul(b)?,
            Self::Div => floor()?,
            Self::Mod => a.checked_sub(floor()?.checked_mul(b)?)?,
            Self::Pow => a.checked_pow(b.try_into().ok()?)?,
            Self::Min => a.min(b),
            Self::Max => a.max(b),
            Self::Eq => (a == b).into(),
            Self::Lt => (a < b).into(),
            Self::Floor | Self::Ceil | Self::Round | Self::Trunc => a,
            Self::TrueDiv | Self::Single => return self.on_floats(a as f64, b as f64),
        }))
    }

    fn on_floats(self, a: f64, b: f64) -> Option<Scalar> {
        let whole = |x: f64| (x.abs() < i64::MAX as f64).then_some(Scalar::Int(x as i64));
        let rest = || if a % b != 0.0 && (a < 0.0) != (b < 0.0) { a % b + b } else { a % b };
        Some(Scalar::Float(match self {
            _ if a.is_nan() || b.is_nan() => return None,
            Self::Div | Self::TrueDiv if b == 0.0 => return None,
            Self::Pow if a == 0.0 && b < 0.0 => return None,
            Self::Add => a + b,
            Self::Sub => a - b,
            Self::Mul => a * b,
            Self::Div => ((a - rest()) / b).round(),
            Self::Mod => rest(),
            Self::TrueDiv => a / b,
            Self::Pow => a.powf(b),
            Self::Min => a.min(b),
            Self::Max => a.max(b),
            Self::Single => (a as f32).into(),
            Self::Eq => return Some(Scalar::Int((a == b).into())),
            Self::Lt => return Some(Scalar::Int((a < b).into())),
            Self::Floor => return whole(a.floor()),
            Self::Ceil => return whole(a.ceil()),
            Self::Round => return whole(a.round_ties_even()),
            Self::Trunc => return whole(a.trunc()),
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::Arithmetic::*;

    #[test]
    fn division_rounds_down_as_in_python() {
        for (a, b, quotient, rest) in
            [(7, 2, 3, 1), (-7, 2, -4, 1), (7, -2, -4, -1), (-6, 3, -2, 0)]
        {
            for (op, wanted) in [(Div, quotient), (Mod, rest)] {
                assert_eq!(op.evaluate(a.into(), b.into()), wanted.into());
                assert_eq!(op.evaluate(f64::from(a).into(), b.into()), f64::from(wanted).into());
            }
        }
        assert_eq!(Div.evaluate(1.into(), 0.1.into()), 9.0.into());
    }

    #[test]
    fn overflow_and_division_by_zero_spoil_all_that_follows() {
        for lost in [Div.evaluate(1.into(), 0.into()), Mul.evaluate(2.into(), i64::MAX.into())] {
            assert!([Min, Lt, Floor].iter().all(|op| op.evaluate(lost, lost).to_f64().is_nan()));
        }
    }
}
