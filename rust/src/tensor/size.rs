//! Numbers that know how they follow from the shapes of a recorded graph's values.
//!
//! Outside a recording a size is just its value. Inside one it also has a formula, arithmetic
//! extends the formula, and whatever depends on the bare value leaves a guard.

use std::sync::{Arc, Weak};

use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::{Value as Json, json};
use smallvec::SmallVec;

use super::Arithmetic;
use super::observer::{self, Observer};
use crate::base::{CollectFew, Dims, Result, Scalar, ensure, error};

/// One size for each axis.
pub type Sizes = SmallVec<[Size; 4]>;

/// Gives the size of a value of the graph along an axis.
pub type Measure<'a> = &'a dyn Fn(usize, usize) -> i64;

/// Files nest formulas, and JSON readers limit the depth.
const DEEPEST: u32 = 48;
const MOST_TERMS: u32 = 2048;

/// An integer or a float, by Python's rules.
#[derive(Clone, Debug)]
pub struct Size {
    value: Scalar,
    formula: Option<Arc<Formula>>,
}

#[derive(Debug)]
struct Formula {
    term: Term,
    depth: u32,
    terms: u32,
    /// The recorder that takes its guards. A formula in a finished graph has none.
    observer: Option<Weak<dyn Observer>>,
}

#[derive(Debug, PartialEq)]
enum Term {
    /// A value, and one of its axes.
    Dim(usize, usize),
    Apply(Arithmetic, Vec<Size>),
}

impl PartialEq for Size {
    fn eq(&self, other: &Self) -> bool {
        match (&self.formula, &other.formula) {
            (Some(a), Some(b)) => a.term == b.term,
            (a, b) => a.is_none() && b.is_none() && self.value == other.value,
        }
    }
}

macro_rules! plain_sizes {
    ($($type:ty => |$value:ident| $scalar:expr;)*) => {$(
        impl From<$type> for Size {
            fn from($value: $type) -> Self {
                Self { value: $scalar, formula: None }
            }
        }
    )*};
}

plain_sizes! {
    Scalar => |value| value;
    f64 => |value| value.into();
    i32 => |value| value.into();
    i64 => |value| value.into();
    isize => |value| (value as i64).into();
    usize => |value| i64::try_from(value).unwrap_or(i64::MAX).into();
}

impl From<&Size> for Size {
    fn from(size: &Self) -> Self {
        size.clone()
    }
}

impl Size {
    /// Plain numbers as sizes.
    pub fn each<T: Copy + Into<Self>>(values: &[T]) -> Sizes {
        values.iter().map(|&value| value.into()).collect_few()
    }

    /// The size of a value of the graph along an axis, which is `now` at present.
    pub(crate) fn dim(value: usize, axis: usize, now: usize) -> Self {
        Self::traced(value, axis, now, None)
    }

    pub(super) fn traced(
        value: usize,
        axis: usize,
        now: usize,
        observer: Option<Weak<dyn Observer>>,
    ) -> Self {
        let formula = Formula { term: Term::Dim(value, axis), depth: 1, terms: 1, observer };
        Self { formula: Some(formula.into()), ..now.into() }
    }

    /// Its present value. Code that is being recorded must [`pin`](Self::pin) it instead.
    pub fn value(&self) -> Scalar {
        self.value
    }

    /// Whether it may have another value for other inputs.
    pub fn has_formula(&self) -> bool {
        self.formula.is_some()
    }

    /// Its value, if it is an integer that has no formula.
    pub(crate) fn constant(&self) -> Option<i64> {
        if let (Scalar::Int(value), None) = (self.value, &self.formula) {
            Some(value)
        } else {
            None
        }
    }

    /// Its present value as an integer.
    pub(crate) fn int(&self) -> Result<i64> {
        let Scalar::Int(value) = self.value else {
            return Err(error!(Value, "a size overflows, is divided by zero or is not an integer"));
        };
        Ok(value)
    }

    /// Its present value, as the setting `name` of `op` that must not be negative.
    pub(crate) fn count(&self, op: &str, name: &str) -> Result<usize> {
        let value = self.int()?;
        usize::try_from(value)
            .map_err(|_| error!(Value, "{op}: {name} must not be negative, but is {value}"))
    }

    pub(crate) fn counts(sizes: &[Self], op: &str, name: &str) -> Result<Dims> {
        sizes.iter().map(|size| size.count(op, name)).try_collect_few()
    }

    /// The product of the sizes, which is 1 if there are none.
    pub fn product(sizes: &[Self]) -> Self {
        let plain = sizes.iter().try_fold(1i64, |all, size| all.checked_mul(size.constant()?));
        plain.map_or_else(|| sizes.iter().fold(1.into(), |all, size| all * size), Self::from)
    }

    fn is_dim(&self) -> bool {
        self.formula.as_ref().is_some_and(|formula| matches!(formula.term, Term::Dim(..)))
    }

    fn observer(&self) -> Option<Arc<dyn Observer>> {
        self.formula.as_ref()?.observer.as_ref()?.upgrade()
    }

    /// The size for use on this thread now. One from a recording that is over is a plain number.
    pub fn current(&self) -> Self {
        match self.observer() {
            Some(own) if observer::current().is_some_and(|now| Arc::ptr_eq(&now, &own)) => {
                self.clone()
            }
            _ => self.pin("forward hands a size to code that is not recorded").into(),
        }
    }

    /// Its present value. The recording then holds only for inputs that give the same, for `reason`.
    pub fn pin(&self, reason: &str) -> Scalar {
        if let Some(observer) = self.observer() {
            observer
                .guard(Self::combined(Arithmetic::Eq, &[self.clone(), self.value.into()]), reason);
        }
        self.value
    }

    /// Whether this comparison is true. The recording then holds only for inputs that agree.
    pub fn holds(&self, reason: &str) -> bool {
        let holds = self.value == 1.into();
        if let Some(observer) = self.observer() {
            observer.guard(if holds { self.clone() } else { self.equals(0) }, reason);
        }
        holds
    }

    /// The result of `op`, which must have as many operands as it takes.
    pub fn apply(op: Arithmetic, operands: &[Self]) -> Self {
        let mut formulas = operands.iter().filter_map(|size| size.formula.as_ref());
        if !formulas.any(|formula| formula.depth >= DEEPEST || formula.terms >= MOST_TERMS) {
            return Self::combined(op, operands);
        }
        let reason = "forward computes a size in more steps than a graph can hold";
        let pinned =
            |size: &Self| size.observer().map_or(size.clone(), |_| size.pin(reason).into());
        Self::combined(op, &operands.iter().map(pinned).collect::<Sizes>())
    }

    fn combined(op: Arithmetic, operands: &[Self]) -> Self {
        use Arithmetic::{Add, Div, Eq, Lt, Mul, Sub};
        let (a, b) = (&operands[0], &operands[operands.len() - 1]);
        let value = op.evaluate(a.value, b.value);
        match (op, a.constant(), b.constant()) {
            _ if !a.has_formula() && !b.has_formula() => return value.into(),
            (Add | Sub, _, Some(0)) | (Mul, _, Some(1)) => return a.clone(),
            (Div, _, Some(1)) if a.int().is_ok() => return a.clone(),
            (Add, Some(0), _) | (Mul, Some(1), _) => return b.clone(),
            (Eq, ..) if a == b => return 1.into(),
            (Eq, _, Some(..0)) | (Lt, _, Some(..=0)) if a.is_dim() => return 0.into(),
            _ => {}
        }
        let parts = || operands.iter().filter_map(|size| size.formula.as_ref());
        let formula = Formula {
            depth: 1 + parts().map(|part| part.depth).max().unwrap_or(0),
            terms: parts().fold(1, |terms, part| part.terms.saturating_add(terms)),
            observer: parts().find_map(|part| part.observer.clone()),
            term: Term::Apply(op, operands.to_vec()),
        };
        Self { value, formula: Some(formula.into()) }
    }

    /// Its value for other shapes.
    pub(crate) fn evaluate(&self, measure: Measure) -> Result<Scalar> {
        let value = self.evaluated(measure);
        let is_lost = self.has_formula() && value.to_f64().is_nan();
        ensure!(!is_lost, Value, "a size overflows, or is divided by zero");
        Ok(value)
    }

    fn evaluated(&self, measure: Measure) -> Scalar {
        match self.formula.as_ref().map(|formula| &formula.term) {
            None => self.value,
            Some(&Term::Dim(value, axis)) => measure(value, axis).into(),
            Some(Term::Apply(op, operands)) => {
                let first = operands[0].evaluated(measure);
                op.evaluate(first, operands.get(1).map_or(first, |b| b.evaluated(measure)))
            }
        }
    }

    /// The same formula over other sizes.
    pub(crate) fn substituted(&self, dim: &mut dyn FnMut(usize, usize) -> Self) -> Self {
        match self.formula.as_ref().map(|formula| &formula.term) {
            None => self.clone(),
            Some(&Term::Dim(value, axis)) => dim(value, axis),
            Some(Term::Apply(op, operands)) => {
                let operands: Sizes = operands.iter().map(|size| size.substituted(dim)).collect();
                Self::combined(*op, &operands)
            }
        }
    }

    /// The values and axes that it depends on.
    pub(crate) fn dims(&self) -> Vec<(usize, usize)> {
        match self.formula.as_ref().map(|formula| &formula.term) {
            None => vec![],
            Some(&Term::Dim(value, axis)) => vec![(value, axis)],
            Some(Term::Apply(_, operands)) => operands.iter().flat_map(Self::dims).collect(),
        }
    }

    /// Each part that is divided by a positive whole number, with that number. Inner ones come first.
    pub(crate) fn divisions(&self) -> Vec<(Self, i64)> {
        use Arithmetic::{Div, Mod, TrueDiv};
        let Some(Term::Apply(op, operands)) = self.formula.as_ref().map(|formula| &formula.term)
        else {
            return vec![];
        };
        let own = match (op, &operands[..]) {
            (Div | Mod | TrueDiv, [part, by]) => {
                by.constant().filter(|&by| by > 0).map(|by| (part.clone(), by))
            }
            _ => None,
        };
        operands.iter().flat_map(Self::divisions).chain(own).collect()
    }

    /// The value and axis whose size this condition fixes, if that is all that it says.
    pub(crate) fn pinned_dim(&self) -> Option<(usize, usize)> {
        let Term::Apply(Arithmetic::Eq, sides) = &self.formula.as_ref()?.term else { return None };
        match (&sides[0].formula.as_ref()?.term, sides[1].constant()) {
            (&Term::Dim(value, axis), Some(_)) => Some((value, axis)),
            _ => None,
        }
    }

    pub(crate) fn to_json(&self) -> Json {
        match (self.formula.as_ref().map(|formula| &formula.term), self.value) {
            (Some(Term::Dim(value, axis)), _) => json!({ "dim": [value, axis] }),
            (Some(Term::Apply(op, operands)), _) => {
                json!({ json!(op).as_str().unwrap_or_default(): operands })
            }
            (None, Scalar::Bool(value)) => value.into(),
            (None, Scalar::Int(value)) => value.into(),
            (None, Scalar::Float(value)) if value.is_finite() => value.into(),
            (None, Scalar::Float(value)) => value.to_string().to_lowercase().into(),
        }
    }

    fn from_json(form: &Json) -> Option<Self> {
        let (name, operands) = match form {
            Json::Bool(value) => return Some(Scalar::from(*value).into()),
            Json::Number(value) if value.is_f64() => return value.as_f64().map(Self::from),
            Json::String(value) => return value.parse::<f64>().ok().map(Self::from),
            Json::Object(entries) if entries.len() == 1 => entries.iter().next()?,
            _ => return form.as_i64().map(Self::from),
        };
        if name == "dim" {
            let [value, axis] = <[usize; 2]>::deserialize(operands).ok()?;
            return Some(Self::dim(value, axis, 0));
        }
        let operands: Sizes =
            operands.as_array()?.iter().map(Self::from_json).collect::<Option<_>>()?;
        Arithmetic::named(name, operands.len()).map(|op| Self::combined(op, &operands))
    }
}

impl Serialize for Size {
    fn serialize<S: Serializer>(&self, to: S) -> std::result::Result<S::Ok, S::Error> {
        self.to_json().serialize(to)
    }
}

impl<'de> Deserialize<'de> for Size {
    fn deserialize<D: Deserializer<'de>>(from: D) -> std::result::Result<Self, D::Error> {
        let form = Json::deserialize(from)?;
        Self::from_json(&form)
            .ok_or_else(|| D::Error::custom(format!("{form} is not a valid size")))
    }
}

macro_rules! operations {
    (operators: $($operator:ident $method:ident),*; methods: $($name:ident $op:ident),*) => {
        $(impl<T: Into<Size>> std::ops::$operator<T> for Size {
            type Output = Self;

            fn $method(self, other: T) -> Self {
                Self::apply(Arithmetic::$operator, &[self, other.into()])
            }
        })*

        impl Size {$(
            pub(crate) fn $name(&self, other: impl Into<Self>) -> Self {
                Self::apply(Arithmetic::$op, &[self.clone(), other.into()])
            }
        )*}
    };
}

operations! {
    operators: Add add, Sub sub, Mul mul, Div div;
    methods: equals Eq, is_below Lt, modulo Mod, over TrueDiv, at_least Max
}
