//! The table of elementwise kernels.
//!
//! A formula is written once, in the subset that Rust and CUDA C++ share. Each backend supplies
//! the functions that it calls, and `ZERO` and `ONE`. Float literals are for `Float` rows alone.

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// The dtypes that an elementwise kernel works in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Domain {
    /// Integers and floats. Integer arithmetic wraps.
    Number,
    /// Like `Number`, but the result is stored as a bool.
    Test,
    /// Floats; integer inputs are converted to float32.
    Float,
    /// Integers.
    Bits,
}

/// Hands the table to the macro `$consumer`.
macro_rules! pointwise_table {
    ($consumer:ident) => {
        $consumer! {
            Number Add: add(a, b) = a + b;
            Number AddScaled: add_scaled(a, b, alpha) = a + alpha * b;
            Number Sub: sub(a, b) = a - b;
            Number Mul: mul(a, b) = a * b;
            Number Addcmul: addcmul(x, a, b, value) = x + value * a * b;
            Number FloorDivide: floor_divide(a, b) = floor_divide(a, b);
            Number TruncDivide: trunc_divide(a, b) = trunc_divide(a, b);
            Number Remainder: remainder(a, b) = floor_remainder(a, b);
            Number Fmod: fmod(a, b) = fmod(a, b);
            Number Pow: pow(a, b) = pow(a, b);
            Number Neg: neg(x) = -x;
            Number Abs: abs(x) = abs(x);
            Number Sign: sign(x) = flag(x > ZERO) - flag(x < ZERO);
            Number Square: square(x) = x * x;
            Number Floor: floor(x) = floor(x);
            Number Ceil: ceil(x) = ceil(x);
            Number Round: round(x) = round_even(x);
            Number Trunc: trunc(x) = trunc(x);
            Number Maximum: maximum(a, b) = select((a > b) | is_nan(a), a, b);
            Number Minimum: minimum(a, b) = select((a < b) | is_nan(a), a, b);
            Number ClampMin: clamp_min(x, low) = select((x < low) | is_nan(low), low, x);
            Number ClampMax: clamp_max(x, high) = select((x > high) | is_nan(high), high, x);
            Number Clamp: clamp(x, low, high) = clamp(x, low, high);
            Number Where: where(condition, a, b) = select(condition != ZERO, a, b);

            Test Eq: eq(a, b) = flag(a == b);
            Test Ne: ne(a, b) = flag(a != b);
            Test Lt: lt(a, b) = flag(a < b);
            Test Le: le(a, b) = flag(a <= b);
            Test Gt: gt(a, b) = flag(a > b);
            Test Ge: ge(a, b) = flag(a >= b);
            Test IsNan: isnan(x) = flag(is_nan(x));
            Test IsInf: isinf(x) = flag(is_infinite(x));
            Test IsFinite: isfinite(x) = flag(!(is_nan(x) | is_infinite(x)));
            Test LogicalNot: logical_not(x) = flag(x == ZERO);
            Test LogicalAnd: logical_and(a, b) = flag((a != ZERO) & (b != ZERO));
            Test LogicalOr: logical_or(a, b) = flag((a != ZERO) | (b != ZERO));
            Test LogicalXor: logical_xor(a, b) = flag((a != ZERO) != (b != ZERO));

            Bits BitwiseAnd: bitwise_and(a, b) = a & b;
            Bits BitwiseOr: bitwise_or(a, b) = a | b;
            Bits BitwiseXor: bitwise_xor(a, b) = a ^ b;
            Bits BitwiseNot: bitwise_not(x) = -x - ONE;
            // The row-major position of `i`, which may count from the end, within the block of
            // `size` elements at position `outer`. It is -1 if either is out of range.
            Bits Position: position(outer, i, size) =
                select(
                    (outer < ZERO) | (i < -size) | (i >= size),
                    -ONE,
                    outer * size + select(i < ZERO, i + size, i)
                );

            Float Div: div(a, b) = a / b;
            Float Addcdiv: addcdiv(x, a, b, value) = x + value * a / b;
            Float Lerp: lerp(a, b, t) = select(t < 0.5, a + t * (b - a), b - (b - a) * (1.0 - t));
            Float Reciprocal: reciprocal(x) = 1.0 / x;
            Float Sqrt: sqrt(x) = sqrt(x);
            Float Rsqrt: rsqrt(x) = 1.0 / sqrt(x);
            Float Exp: exp(x) = exp(x);
            Float Expm1: expm1(x) = expm1(x);
            Float Log: log(x) = log(x);
            Float Log1p: log1p(x) = log1p(x);
            Float Log2: log2(x) = log2(x);
            Float Log10: log10(x) = log10(x);
            Float Sin: sin(x) = sin(x);
            Float Cos: cos(x) = cos(x);
            Float Tan: tan(x) = tan(x);
            Float Asin: asin(x) = asin(x);
            Float Acos: acos(x) = acos(x);
            Float Atan: atan(x) = atan(x);
            Float Atan2: atan2(y, x) = atan2(y, x);
            Float Hypot: hypot(a, b) = hypot(a, b);
            Float Sinh: sinh(x) = sinh(x);
            Float Cosh: cosh(x) = cosh(x);
            Float Erf: erf(x) = erf(x);

            // A norm's result, and the last step of its gradient.
            Float Normalize: normalize(x, mean, scale, shift) = (x - mean) * scale + shift;
            Float ScaledSub: scaled_sub(a, b, scale) = (a - b) * scale;
            // A running statistic. Unlike `lerp`, it keeps an infinite variance from becoming NaN.
            Float WeightedSum: weighted_sum(a, u, b, v) = u * a + v * b;

            // The keys of probabilistic pooling, from a uniform draw.
            Float GumbelKey: gumbel_key(x, u) = x - log(-log(u));
            Float ExponentialKey: exponential_key(x, u) = -x * log(u);

            // Activations, each with the kernel of its gradient. `y` is the activation's output.
            Number Relu: relu(x) = select(x <= ZERO, ZERO, x);
            Float ReluGrad: relu_grad(g, y) = select(y <= 0.0, 0.0, g);
            Number Hardtanh: hardtanh(x, low, high) = clamp(x, low, high);
            Float HardtanhGrad: hardtanh_grad(g, y, low, high) =
                select((y <= low) | (y >= high), 0.0, g);
            Float LeakyRelu: leaky_relu(x, slope) = select(x > 0.0, x, x * slope);
            Float LeakyReluGrad: leaky_relu_grad(g, x, slope) = select(x > 0.0, g, g * slope);
            Float Sigmoid: sigmoid(x) = sigmoid(x);
            Float SigmoidGrad: sigmoid_grad(g, y) = g * y * (1.0 - y);
            Float Gate: gate(x, b) = x * sigmoid(b);
            Float GateGrad: gate_grad(g, x, b) = g * x * sigmoid(b) * (1.0 - sigmoid(b));
            Float TanhGate: tanh_gate(x, b) = tanh(x) * sigmoid(b);
            Float Huber: huber(x, delta) =
                select(abs(x) < delta, 0.5 * x * x, delta * (abs(x) - 0.5 * delta));
            Float LogSigmoid: log_sigmoid(x) = select(x > 0.0, 0.0, x) - log1p(exp(-abs(x)));
            Float Tanh: tanh(x) = tanh(x);
            Float TanhGrad: tanh_grad(g, y) = g * (1.0 - y * y);
            Float Elu: elu(x, alpha) = select(x > 0.0, x, alpha * expm1(x));
            Float EluGrad: elu_grad(g, x, alpha) = select(x > 0.0, g, g * alpha * exp(x));
            Float Silu: silu(x) = x * sigmoid(x);
            Float SiluGrad: silu_grad(g, x) = g * sigmoid(x) * (1.0 + x * (1.0 - sigmoid(x)));
            Float Gelu: gelu(x) = x * normal_cdf(x);
            Float GeluGrad: gelu_grad(g, x) = g * (normal_cdf(x) + x * normal_pdf(x));
            Float Softplus: softplus(x, beta, threshold) =
                select(x * beta > threshold, x, log1p(exp(x * beta)) / beta);
            Float SoftplusGrad: softplus_grad(g, x, beta, threshold) =
                select(x * beta > threshold, g, g * sigmoid(x * beta));
            Float Hardsigmoid: hardsigmoid(x) = clamp(x + 3.0, 0.0, 6.0) * (1.0 / 6.0);
            Float HardsigmoidGrad: hardsigmoid_grad(g, x) =
                select(abs(x) < 3.0, g * (1.0 / 6.0), 0.0);
            Float Hardswish: hardswish(x) = x * (clamp(x + 3.0, 0.0, 6.0) * (1.0 / 6.0));
            Float HardswishGrad: hardswish_grad(g, x) =
                select(x <= -3.0, 0.0, select(x < 3.0, g * (x * (1.0 / 3.0) + 0.5), g));
        }
    };
}

pub(crate) use pointwise_table;

macro_rules! declare {
    ($($domain:ident $variant:ident: $name:ident($($input:ident),+) = $formula:expr;)*) => {
        /// An elementwise kernel.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Pointwise {
            $(#[doc = concat!("`", stringify!($formula), "`")] $variant,)*
        }

        impl Pointwise {
            /// Every row of the table.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The name in error messages.
            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => stringify!($name),)* }
            }

            /// The names of the formula's inputs.
            pub const fn inputs(self) -> &'static [&'static str] {
                match self { $(Self::$variant => &[$(stringify!($input)),+],)* }
            }

            pub(crate) fn formula(self) -> &'static str {
                match self { $(Self::$variant => stringify!($formula),)* }
            }

            pub(crate) fn domain(self) -> Domain {
                match self { $(Self::$variant => Domain::$domain,)* }
            }
        }
    };
}

pointwise_table!(declare);

/// A file names a row as error messages do.
impl Serialize for Pointwise {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_str(self.name())
    }
}

impl<'de> Deserialize<'de> for Pointwise {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let name = String::deserialize(from)?;
        let found = Self::ALL.iter().find(|op| op.name() == name);
        found.copied().ok_or_else(|| D::Error::custom(format!("unknown op `{name}`")))
    }
}
