//! The table of elementwise formulas, compiled to loops for each compute type.
#![allow(unsafe_code)]

use super::isa::{has_wide_kernels, vectorize};
use super::number::Number;
use crate::backend::{Pointwise, pointwise_table};

/// The most inputs that a formula takes.
pub const MAX_INPUTS: usize = 4;

/// Matrices of one size with dense rows, each as its first element and the step between its rows.
///
/// To use it, the inputs that the formula takes must be readable and the output writable, and no
/// element of the output may be one of an input, unless the kernel [`overwrites`] that very input.
pub struct Grid<T, const N: usize = MAX_INPUTS> {
    pub inputs: [(*const T, usize); N],
    pub output: (*mut T, usize),
    pub rows: usize,
    pub columns: usize,
}

/// Applies a formula.
pub type Kernel<T> = unsafe fn(&Grid<T>);

pub const LANES: usize = 16;

/// Whether a formula gets a second loop, for rows of whole vectors. The general loop takes about as
/// long to start as a cheap formula takes for a row.
const fn is_cheap<T: Number>(op: Pointwise) -> bool {
    has_wide_kernels::<T>() && op.weight() <= 2
}

/// Whether a kernel may write a row of this length over an input. The general loop would not be
/// vectorised for that, and the kernels of waves read their inputs twice, so only the cheap loop may.
pub const fn overwrites<T: Number>(op: Pointwise, len: usize) -> bool {
    is_cheap::<T>(op) && len.is_multiple_of(LANES)
}

/// Applies a formula to a grid, in a loop that the compiler vectorises.
macro_rules! by_elements {
    ($grid:ident, $($input:ident),+ => $formula:expr) => {{
        let Grid { inputs: [$($input,)+ ..], output, rows, columns } = *$grid;
        for row in 0..rows {
            $(let $input = $input.0.wrapping_add(row * $input.1);)+
            let output = output.0.wrapping_add(row * output.1);
            for index in 0..columns {
                // SAFETY: an element of the caller's grid.
                unsafe {
                    $(let $input = wrap($input.add(index).read());)+
                    output.add(index).write(unwrap($formula));
                }
            }
        }
    }};
}

/// The same for rows of whole vectors.
macro_rules! by_vectors {
    ($grid:ident, $($input:ident),+ => $formula:expr) => {{
        let Grid { inputs: [$($input,)+ ..], output, rows, columns } = *$grid;
        for row in 0..rows {
            $(let $input = $input.0.wrapping_add(row * $input.1).cast::<[T; LANES]>();)+
            let output = output.0.wrapping_add(row * output.1).cast::<[T; LANES]>();
            for index in 0..columns / LANES {
                // Or the optimiser makes vectors across the turns of this loop, by gathers.
                std::hint::black_box(());
                // SAFETY: elements of the caller's grid.
                unsafe {
                    $(let $input = $input.add(index).read();)+
                    let mut results = [unwrap(ZERO); LANES];
                    for (lane, result) in results.iter_mut().enumerate() {
                        $(let $input = wrap($input[lane]);)+
                        *result = unwrap($formula);
                    }
                    output.add(index).write(results);
                }
            }
        }
    }};
}

/// Defines `kernel` in a module that has the formulas' functions, `T`, `Value`, `wrap`, `unwrap`,
/// and a macro `defined!` that drops the domains which `T` does not belong to.
macro_rules! kernels {
    ($($domain:ident $variant:ident: $name:ident($($input:ident),+) = $formula:expr;)*) => {
        pub fn kernel(op: Pointwise) -> Kernel<T> {
            match op {$(
                Pointwise::$variant => defined!($domain, {
                    // A function with the row's name, which a profiler shows.
                    #[allow(non_snake_case)]
                    unsafe fn $variant(grid: &Grid<T>) {
                        vectorize!(T, {
                            let is_whole = grid.columns.is_multiple_of(LANES);
                            if const { is_cheap::<T>(Pointwise::$variant) } && is_whole {
                                by_vectors!(grid, $($input),+ => $formula)
                            } else {
                                by_elements!(grid, $($input),+ => $formula)
                            }
                        })
                    }
                    $variant
                }),
            )*}
        }

        #[inline(always)]
        fn select(condition: bool, yes: Value, no: Value) -> Value {
            std::hint::select_unpredictable(condition, yes, no)
        }

        #[inline(always)]
        fn flag(condition: bool) -> Value {
            select(condition, ONE, ZERO)
        }

        #[inline(always)]
        fn clamp(x: Value, low: Value, high: Value) -> Value {
            // In this form, each bound takes one instruction.
            let raised = select(x < low, low, x);
            let lowered = select(raised > high, high, raised);
            select(is_nan(low) | is_nan(high), low + high, lowered)
        }

        /// The remainder with the sign of the divisor.
        #[inline(always)]
        fn floor_remainder(a: Value, b: Value) -> Value {
            let rest = fmod(a, b);
            select((rest != ZERO) & ((rest < ZERO) != (b < ZERO)), rest + b, rest)
        }
    };
}

/// Defines functions that are one expression each.
macro_rules! functions {
    ($($name:ident($($input:ident),+) $(-> $result:ty)? = $body:expr;)*) => {$(
        #[inline(always)]
        fn $name($($input: Value),+) -> functions!(@result $($result)?) {
            $body
        }
    )*};
    (@result) => { Value };
    (@result $result:ty) => { $result };
}

/// What `f32` and `f64` have in common.
macro_rules! float_kernels {
    () => {
        use std::convert::{identity as wrap, identity as unwrap};

        type Value = T;
        const ZERO: T = 0.0;
        const ONE: T = 1.0;

        macro_rules! defined {
            (Bits, $kernel:expr) => {
                unreachable!("ops keep floats from bitwise kernels")
            };
            ($domain:ident, $kernel:expr) => {
                $kernel
            };
        }

        functions! {
            is_nan(x) -> bool = x.is_nan();
            is_infinite(x) -> bool = x.is_infinite();
            abs(x) = x.abs();
            floor(x) = x.floor();
            ceil(x) = x.ceil();
            round_even(x) = x.round_ties_even();
            trunc(x) = x.trunc();
            sqrt(x) = x.sqrt();
            fmod(a, b) = a % b;
            trunc_divide(a, b) = (a / b).trunc();
            tan(x) = x.tan();
            asin(x) = x.asin();
            acos(x) = x.acos();
            sinh(x) = x.sinh();
            cosh(x) = x.cosh();
        }

        /// Python's `//`. The floor of `a / b` would be one too high where that rounds up.
        fn floor_divide(a: T, b: T) -> T {
            let rest = a % b;
            let whole = ((a - rest) / b).round() - flag(rest != 0.0 && (rest < 0.0) != (b < 0.0));
            select(b == 0.0, a / b, select(whole == 0.0, ZERO.copysign(a / b), whole))
        }

        pointwise_table!(kernels);
    };
}

pub mod single {
    use super::*;
    use crate::cpu::math::*;

    type T = f32;

    float_kernels!();

    macro_rules! formulas {
        ($($domain:ident $variant:ident: $name:ident($($input:ident),+) = $formula:expr;)*) => {
            /// One result, for a kernel with a loop of its own. A constant `op` leaves only its row.
            #[inline(always)]
            #[allow(unused_variables, reason = "the rows for bits are left out")]
            pub fn formula(op: Pointwise, inputs: &[T]) -> T {
                match (op, inputs) {
                    $((Pointwise::$variant, &[$($input),+]) => defined!($domain, $formula),)*
                    _ => unreachable!("the wrong number of inputs"),
                }
            }
        };
    }

    pointwise_table!(formulas);
}

pub mod double {
    use std::f64::consts::{FRAC_1_SQRT_2, TAU};

    use super::*;

    type T = f64;

    functions! {
        exp(x) = x.exp();
        expm1(x) = x.exp_m1();
        log(x) = x.ln();
        log1p(x) = x.ln_1p();
        log2(x) = x.log2();
        log10(x) = x.log10();
        sin(x) = x.sin();
        cos(x) = x.cos();
        atan(x) = x.atan();
        atan2(y, x) = y.atan2(x);
        pow(a, b) = a.powf(b);
        hypot(a, b) = a.hypot(b);
        tanh(x) = x.tanh();
        sigmoid(x) = select(x >= 0.0, 1.0, exp(-abs(x))) / (1.0 + exp(-abs(x)));
        erf(x) = libm::erf(x);
        normal_cdf(x) = 0.5 * libm::erfc(-x * FRAC_1_SQRT_2);
        normal_pdf(x) = exp(-0.5 * x * x) / sqrt(TAU);
    }

    float_kernels!();
}

pub mod integer {
    use std::convert::identity;
    use std::num::Wrapping;

    use {Wrapping as wrap, identity as floor, identity as ceil};
    use {identity as round_even, identity as trunc};

    use super::*;

    type T = i64;
    type Value = Wrapping<i64>;
    const ZERO: Value = Wrapping(0);
    const ONE: Value = Wrapping(1);

    macro_rules! defined {
        (Float, $kernel:expr) => {
            unreachable!("ops convert integers for float kernels")
        };
        ($domain:ident, $kernel:expr) => {
            $kernel
        };
    }

    functions! {
        unwrap(x) -> T = x.0;
        is_nan(_x) -> bool = false;
        is_infinite(_x) -> bool = false;
        abs(x) = Wrapping(x.0.wrapping_abs());
        fmod(a, b) = if b == ZERO { ZERO } else { a % b };
        trunc_divide(a, b) = if b == ZERO { ZERO } else { a / b };
        floor_divide(a, b) = trunc_divide(a, b) - flag(floor_remainder(a, b) != fmod(a, b));
    }

    /// A negative power is rounded towards zero.
    fn pow(mut base: Value, exponent: Value) -> Value {
        let (mut power, mut bits) = (flag(exponent >= ZERO || abs(base) == ONE), exponent.0 as u64);
        while bits != 0 {
            power *= select(bits & 1 == 1, base, ONE);
            (base, bits) = (base * base, bits >> 1);
        }
        power
    }

    pointwise_table!(kernels);
}

#[cfg(test)]
mod tests {
    use super::*;

    fn binary<T: Number>(kernel: Kernel<T>, a: T, b: T) -> T {
        let mut output = [T::ZERO];
        let inputs = [&a, &b, &b, &b].map(|value| (std::ptr::from_ref(value), 0));
        // SAFETY: each has its one element.
        unsafe { kernel(&Grid { inputs, output: (output.as_mut_ptr(), 0), rows: 1, columns: 1 }) };
        output[0]
    }

    #[test]
    fn integer_division_rounds_as_named_and_never_panics() {
        let ops = [Pointwise::FloorDivide, Pointwise::TruncDivide, Pointwise::Remainder];
        let divide = |a, b| ops.map(|op| binary(integer::kernel(op), a, b));
        assert_eq!(divide(-7, 2), [-4, -3, 1]);
        assert_eq!(divide(7, -2), [-4, -3, -1]);
        assert_eq!(divide(-7, 0), [0, 0, 0]);
        assert_eq!(divide(i64::MIN, -1), [i64::MIN, i64::MIN, 0]);
    }

    #[test]
    fn integer_powers_wrap_and_round_towards_zero() {
        let cases = [(3, 4, 81), (2, 64, 0), (0, 0, 1), (2, -1, 0), (-1, -3, -1), (-1, -2, 1)];
        for (base, exponent, power) in cases {
            assert_eq!(binary(integer::kernel(Pointwise::Pow), base, exponent), power);
        }
    }

    #[test]
    fn float_floor_division_agrees_with_the_remainder() {
        let divide = |a, b| binary(double::kernel(Pointwise::FloorDivide), a, b);
        assert_eq!([divide(1.0, 0.1), divide(-1.0, f64::INFINITY)], [9.0, -1.0]);
        assert_eq!(divide(-1.0, 0.0), f64::NEG_INFINITY);
    }
}
