//! Elementary functions of `f32` without branches or calls, so that loops over them vectorise.
//!
//! Each is within a few units in the last place, and right for NaN, infinities, zeros and
//! subnormals. Products are fused on every instruction set, so all give the same bits.

use std::f32::consts::{FRAC_1_PI, FRAC_PI_2, LOG2_E, SQRT_2};

use super::number::Real;

/// ln 2 in two parts. The first is short enough that its product with an exponent is exact.
const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
/// Adding this rounds a small number to an integer, which lands in the low bits.
const ROUNDER: f32 = 1.5 * (1 << 23) as f32;

#[inline(always)]
fn select(condition: bool, yes: f32, no: f32) -> f32 {
    if condition { yes } else { no }
}

/// Keeps NaN, unlike `f32::min`.
#[inline(always)]
fn at_most(x: f32, limit: f32) -> f32 {
    select(limit < x, limit, x)
}

#[inline(always)]
fn at_least(x: f32, limit: f32) -> f32 {
    select(limit > x, limit, x)
}

/// The coefficients start with the constant one.
#[inline(always)]
fn polynomial<T: Real, const N: usize>(x: T, coefficients: [T; N]) -> T {
    let mut sum = coefficients[N - 1];
    for power in (0..N - 1).rev() {
        sum = sum.mul_add(x, coefficients[power]);
    }
    sum
}

#[inline(always)]
fn power_of_two(exponent: i32) -> f32 {
    f32::from_bits((exponent.wrapping_add(127) << 23) as u32)
}

/// The integer to which `ROUNDER` was added, as a float and as an integer.
#[inline(always)]
fn whole(shifted: f32) -> (f32, i32) {
    (shifted - ROUNDER, shifted.to_bits().wrapping_sub(ROUNDER.to_bits()) as i32)
}

/// The integer `n` that is nearest to `x * factor`, and `2^(n + shift)`, which must be a normal number.
#[inline(always)]
fn nearest_power(x: f32, factor: f32, shift: i32) -> (f32, f32) {
    // This leaves the biased exponent in the low bits, so that one shift makes the power.
    let rounder = ROUNDER + (127 + shift) as f32;
    let shifted = x.mul_add(factor, rounder);
    (shifted - rounder, f32::from_bits(shifted.to_bits() << 23))
}

/// `exp(r)` for `|r|` up to `ln(2) / 2`: a minimax fit, good to 2 units in the last place.
const ROUGH_EXP: [f32; 6] = [1.0, 0.9999997, 0.4999915, 0.16667637, 0.041897975, 0.008290307];

/// `n` and `p` such that `exp(x) = 2^n * (1 + p)`.
#[inline(always)]
fn exp_parts(x: f32) -> (i32, f32) {
    // A minimax fit of `(exp(r) - 1 - r) / r²`.
    const FIT: [f32; 5] = [0.49999997, 0.16666545, 0.041668106, 0.008366356, 0.001381923];
    let (n, exponent) = whole(x.mul_add(LOG2_E, ROUNDER));
    let r = n.mul_add(-LN_2[1], n.mul_add(-LN_2[0], x));
    (exponent, (r * r).mul_add(polynomial(r, FIT), r))
}

/// Scales in two steps, so that the result can overflow or be subnormal.
#[inline(always)]
fn scale(x: f32, exponent: i32) -> f32 {
    x * power_of_two(exponent >> 1) * power_of_two(exponent - (exponent >> 1))
}

#[inline(always)]
pub fn exp(x: f32) -> f32 {
    let (n, p) = exp_parts(at_most(at_least(x, -104.0), 89.0));
    scale(1.0 + p, n)
}

#[inline(always)]
pub fn expm1(x: f32) -> f32 {
    let (n, p) = exp_parts(at_most(at_least(x, -20.0), 89.0));
    let half = power_of_two(n.wrapping_sub(1));
    select(x.abs() < 1e-10, x, 2.0 * half.mul_add(p, half - 0.5))
}

#[inline(always)]
pub fn tanh(x: f32) -> f32 {
    let (n, p) = exp_parts(2.0 * at_most(x.abs(), 10.0));
    let excess = power_of_two(n).mul_add(p, power_of_two(n) - 1.0);
    (excess / (excess + 2.0)).copysign(x)
}

#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    // Both sides of the fraction are scaled by this power of two, so that `exp` cannot overflow.
    const SHRINK: i32 = -64;
    let x = at_least(at_most(x, 20.0), -105.0);
    // The constants take the sign of `exp(-x)`. Negating `x` would cost its bounds three instructions.
    let ((n, power), [a, b, c, d, e, f]) = (nearest_power(x, -LOG2_E, SHRINK), ROUGH_EXP);
    let growth = polynomial(n.mul_add(std::f32::consts::LN_2, x), [a, -b, c, -d, e, -f]);
    let one = power_of_two(SHRINK);
    one / growth.mul_add(power, one)
}

/// `n` and a small `f` such that `x = 2^n * (1 + f)`, for a positive finite `x`.
#[inline(always)]
fn near_one(x: f32) -> (f32, f32) {
    let subnormal = x < f32::MIN_POSITIVE;
    let bits = select(subnormal, x * (1 << 23) as f32, x).to_bits() as i32;
    let exponent = bits.wrapping_sub((SQRT_2 / 2.0).to_bits() as i32) >> 23;
    let f = f32::from_bits(bits.wrapping_sub(exponent << 23) as u32) - 1.0;
    (exponent as f32 - select(subnormal, 23.0, 0.0), f)
}

/// `n` and `l` such that `ln(x) = n * ln(2) + l`, for a positive finite `x`.
#[inline(always)]
fn log_parts(x: f32) -> (f32, f32) {
    let (n, f) = near_one(x);
    // ln(1 + f) = 2 atanh(s), and 2s = f - sf.
    let s = f / (2.0 + f);
    let series = s * s * polynomial(s * s, [2.0 / 3.0, 2.0 / 5.0, 2.0 / 7.0, 2.0 / 9.0]);
    (n, f - s * (f - series))
}

/// Replaces a logarithm of `x` where `log_parts` does not apply.
#[inline(always)]
fn log_edges(x: f32, regular: f32) -> f32 {
    let edge = select(x < 0.0, f32::NAN, select(x == 0.0, f32::NEG_INFINITY, x));
    select((x > 0.0) & (x < f32::INFINITY), regular, edge)
}

#[inline(always)]
pub fn log(x: f32) -> f32 {
    let (n, l) = log_parts(x);
    log_edges(x, n * LN_2[0] + (l + n * LN_2[1]))
}

#[inline(always)]
pub fn log1p(x: f32) -> f32 {
    let sum = 1.0 + x;
    let (n, l) = log_parts(sum);
    let lost = (x - (sum - 1.0)) / sum;
    select(sum == 1.0, x, log_edges(sum, n * LN_2[0] + (l + (lost + n * LN_2[1]))))
}

#[inline(always)]
pub fn log2(x: f32) -> f32 {
    let (n, l) = log_parts(x);
    log_edges(x, n + l * LOG2_E)
}

/// Finished in double precision, so that powers of ten give whole numbers.
#[inline(always)]
pub fn log10(x: f32) -> f32 {
    use std::f64::consts::{LOG10_2, LOG10_E};
    let (n, l) = log_parts(x);
    log_edges(x, (f64::from(n) * LOG10_2 + f64::from(l) * LOG10_E) as f32)
}

/// `|a|` to the power of `b`, through logarithms. They need double precision, since the power
/// magnifies their error. A power that `f32` can hold is then exact.
#[inline(always)]
fn power_of_magnitude(a: f32, b: f32) -> f32 {
    use std::f64::consts::{LN_2, LOG2_E};
    const WIDE_ROUNDER: f64 = 1.5 * (1u64 << 52) as f64;
    const ATANH: [f64; 7] = [1.0, 1.0 / 3.0, 0.2, 1.0 / 7.0, 1.0 / 9.0, 1.0 / 11.0, 1.0 / 13.0];
    const EXP: [f64; 9] = [
        1.0,
        1.0,
        0.5,
        1.0 / 6.0,
        1.0 / 24.0,
        1.0 / 120.0,
        1.0 / 720.0,
        1.0 / 5040.0,
        1.0 / 40320.0,
    ];
    let (n, f) = near_one(a.abs());
    let s = f64::from(f) / (2.0 + f64::from(f));
    // Where `near_one` does not apply, the exponent alone is infinite or NaN.
    let log2 = (2.0 * LOG2_E * s).mul_add(polynomial(s * s, ATANH), log_edges(a.abs(), n).into());
    let doublings = (log2 * f64::from(b)).clamp(-200.0, 200.0);
    let shifted = doublings + WIDE_ROUNDER;
    let scale = f64::from_bits(shifted.to_bits().wrapping_add(1023) << 52);
    (polynomial((doublings - (shifted - WIDE_ROUNDER)) * LN_2, EXP) * scale) as f32
}

/// With the special cases of C's `powf`.
#[inline(always)]
pub fn pow(a: f32, b: f32) -> f32 {
    let is_one = (b == 0.0) | (a == 1.0) | ((a == -1.0) & b.is_infinite());
    let is_whole = b.trunc() == b;
    let is_odd = is_whole & ((0.5 * b).trunc() != 0.5 * b);
    let magnitude = select(is_one, 1.0, power_of_magnitude(a, b));
    let is_complex = (a < 0.0) & a.is_finite() & !is_whole;
    select(is_complex, f32::NAN, select(is_odd, magnitude.copysign(a), magnitude))
}

#[inline(always)]
pub fn atan2(y: f32, x: f32) -> f32 {
    // A minimax fit of `(atan(t) - t) / t³` in `t²`, for `t` up to 1.
    const FIT: [f32; 8] = [
        -0.333_331_53,
        0.199_937_73,
        -0.142_110_56,
        0.106_660_04,
        -0.075_522_12,
        0.043_211_83,
        -0.016_367_907,
        0.002_920_686_7,
    ];
    let (is_steep, [rise, run]) = (y.abs() > x.abs(), [y.abs(), x.abs()]);
    let ratio = select(is_steep, run, rise) / select(is_steep, rise, run);
    // Two zeros or two infinities have no ratio.
    let t = select(rise == run, select(rise == 0.0, 0.0, 1.0), ratio);
    let eighth = (t * t * t).mul_add(polynomial(t * t, FIT), t);
    let eighth = select(t == 1.0, FRAC_PI_2 / 2.0, eighth);
    let quarter = select(is_steep, FRAC_PI_2 - eighth, eighth);
    select(x.is_sign_negative(), 2.0 * FRAC_PI_2 - quarter, quarter).copysign(y)
}

#[inline(always)]
pub fn atan(x: f32) -> f32 {
    atan2(x, 1.0)
}

/// A result can be subnormal, which a power of two on its own cannot. So that is raised by this many
/// doublings, and the factor beside it is lowered.
const LIFT: i32 = 64;
/// Beyond it, the density and the tail are 0.
const FARTHEST: f32 = 15.0;

/// `2^LIFT * factor * exp(-x² / 2)`. The square is never rounded, since `exp` would magnify that.
#[inline(always)]
fn gaussian(x: f32, factor: f32) -> f32 {
    let (n, power) = nearest_power(x * x, -0.5 * LOG2_E, LIFT);
    // This is `-2r`, for which the coefficients are scaled.
    let rest = n.mul_add(2.0 * LN_2[1], x.mul_add(x, n * (2.0 * LN_2[0])));
    let [a, b, c, d, e, f] = ROUGH_EXP;
    let fit = [a, b / -2.0, c / 4.0, d / -8.0, e / 16.0, f / -32.0];
    polynomial(rest, fit) * (power * factor)
}

/// The chance that a standard normal exceeds `|x|`.
#[inline(always)]
fn normal_tail(x: f32) -> f32 {
    // A minimax fit of the tail over `exp(-x² / 2)`. The three polynomials do not wait for each other.
    const ABOVE: [f32; 5] = [0.5, 0.438_578_8, 0.183_418_94, 0.040_687_44, 0.004_122_03];
    const BELOW: [f32; 6] =
        [1.0, 1.675_042_5, 1.203_324_3, 0.469_948_83, 0.101_994_54, 0.010_332_283];
    let (x, [a, b, c, d, e], low) = (at_most(x.abs(), FARTHEST), ABOVE, power_of_two(-LIFT));
    gaussian(x, polynomial(x, [a * low, b * low, c * low, d * low, e * low]) / polynomial(x, BELOW))
}

#[inline(always)]
pub fn normal_pdf(x: f32) -> f32 {
    gaussian(at_most(x.abs(), FARTHEST), 0.398_942_3 * power_of_two(-LIFT))
}

#[inline(always)]
pub fn normal_cdf(x: f32) -> f32 {
    let tail = normal_tail(x);
    select(x < 0.0, tail, 1.0 - tail)
}

#[inline(always)]
pub fn erf(x: f32) -> f32 {
    // A least-squares fit of `erf(x) / x` in `x²`, for `|x|` up to 1.
    const FIT: [f32; 7] = [
        std::f32::consts::FRAC_2_SQRT_PI,
        -0.376_126_26,
        0.112_835_824,
        -0.026_853_692,
        0.005_188_099,
        -0.000_800_818_9,
        7.847_259e-5,
    ];
    let far = (1.0 - 2.0 * normal_tail(x * SQRT_2)).copysign(x);
    select(x.abs() < 1.0, x * polynomial(x * x, FIT), far)
}

/// In double precision, where the squares can neither overflow nor underflow.
#[inline(always)]
pub fn hypot(a: f32, b: f32) -> f32 {
    let squares = f64::from(a).mul_add(a.into(), f64::from(b) * f64::from(b));
    select(a.is_infinite() | b.is_infinite(), f32::INFINITY, squares.sqrt() as f32)
}

/// `sin(2πt)` for `|t|` up to a quarter.
#[inline(always)]
fn quarter_wave(t: f32) -> f32 {
    t * polynomial(t * t, [std::f32::consts::TAU, -41.341_68, 81.602_23, -76.574_875, 39.710_022])
}

/// The sine and cosine of `2πt`, for a multiple of 2⁻²⁴ from 0 to 1.
#[inline(always)]
pub fn sin_cos_of_turns(t: f32) -> (f32, f32) {
    let (back, quarter) = (0.5 - t, (0.5 - t).abs() - 0.25);
    (quarter_wave((0.25 - quarter.abs()).copysign(back)), quarter_wave(quarter))
}

/// `x / 2π` less the nearest integer, accurate however large `x` is.
#[inline(always)]
fn turns(x: f32) -> f64 {
    // 1 / 2π in pieces of 29 bits, whose products with an `f32` are exact.
    const PIECES: [f64; 7] = [
        0.159_154_942_724_853_75,
        3.670_415_811_563_021_4e-10,
        5.690_025_167_992_954e-19,
        1.470_303_684_693_260_8e-27,
        2.586_717_175_209_053_7e-36,
        9.458_140_877_728_297e-46,
        9.301_187_196_294_348e-54,
    ];
    let mut sum = 0.0;
    for piece in PIECES {
        let product = f64::from(x) * piece;
        sum += product - product.round_ties_even();
    }
    sum - sum.round_ties_even()
}

/// Whether single precision can take the multiples of π from it.
#[inline(always)]
pub fn is_near(x: f32) -> bool {
    x.abs() <= 65536.0
}

/// `sin(x - half_turns * π)`, negated if `flips` is odd. That difference is within a quarter turn.
#[inline(always)]
fn shifted_sin(x: f32, half_turns: f32, flips: i32) -> f32 {
    const PI: [f32; 3] = [std::f32::consts::PI, -8.742_278e-8, -3.430_249e-15];
    // A minimax fit of `(sin(r) - r) / r³` in `r²`.
    const FIT: [f32; 5] =
        [-0.166_666_67, 0.008_333_331, -0.000_198_408_54, 2.752_462_5e-6, -2.387_527e-8];
    let r = half_turns.mul_add(-PI[1], half_turns.mul_add(-PI[0], x));
    let r = half_turns.mul_add(-PI[2], r);
    let y = at_least(at_most((r * r * r).mul_add(polynomial(r * r, FIT), r), 1.0), -1.0);
    f32::from_bits(y.to_bits() ^ (flips << 31) as u32)
}

#[inline(always)]
pub fn near_sin(x: f32) -> f32 {
    let (half_turns, count) = whole(x.mul_add(FRAC_1_PI, ROUNDER));
    select(x.abs() < 1e-4, x, shifted_sin(x, half_turns, count))
}

#[inline(always)]
pub fn near_cos(x: f32) -> f32 {
    let (half_turns, count) = whole(x.abs().mul_add(FRAC_1_PI, -0.5) + ROUNDER);
    select(x.abs() < 2e-4, 1.0, shifted_sin(x.abs(), half_turns + 0.5, !count))
}

#[inline(always)]
pub fn sin(x: f32) -> f32 {
    let t = turns(x);
    let folded = if t.abs() > 0.25 { 0.5f64.copysign(t) - t } else { t };
    select(is_near(x), near_sin(x), quarter_wave(folded as f32).clamp(-1.0, 1.0))
}

#[inline(always)]
pub fn cos(x: f32) -> f32 {
    let far = quarter_wave((0.25 - turns(x).abs()) as f32).clamp(-1.0, 1.0);
    select(is_near(x), near_cos(x), far)
}

#[cfg(test)]
mod tests {
    use std::f64::consts::{FRAC_1_SQRT_2, TAU};

    use super::*;

    /// Checks every exponent and both signs against double precision.
    fn check(name: &str, ours: impl Fn(f32) -> f32, exact: impl Fn(f64) -> f64, allowed_ulps: f64) {
        let edges = [0.0, 1.0, 1e-45, f32::MIN_POSITIVE, 88.72, 88.73, f32::MAX, f32::INFINITY];
        let spread = (0..=u32::MAX).step_by(8191).map(f32::from_bits);
        let mut worst = (0.0, 0.0);
        for x in spread.chain(edges).chain(edges.map(|x| -x)) {
            let (got, want) = (ours(x), exact(x.into()));
            let rounded = want as f32;
            if want.is_nan() {
                assert!(got.is_nan(), "{name}({x:e}) = {got:e}");
            } else if want == 0.0 || rounded.is_infinite() {
                assert_eq!(got.to_bits(), rounded.to_bits(), "{name}({x:e}) = {got:e}");
            } else {
                let ulp = (rounded.abs() - rounded.abs().next_down()).max(1e-45);
                let error = (f64::from(got) - want).abs() / f64::from(ulp);
                assert!(!error.is_nan(), "{name}({x:e}) = {got:e}");
                worst = if error > worst.0 { (error, x) } else { worst };
            }
        }
        assert!(worst.0 <= allowed_ulps, "{name}({:e}) is off by {} ulp", worst.1, worst.0);
    }

    #[test]
    fn exponentials_are_accurate() {
        check("exp", exp, f64::exp, 1.5);
        check("expm1", expm1, f64::exp_m1, 2.5);
        check("tanh", tanh, f64::tanh, 3.0);
        check("sigmoid", sigmoid, |x| 1.0 / (1.0 + (-x).exp()), 6.0);
    }

    #[test]
    fn logarithms_are_accurate() {
        check("log", log, f64::ln, 1.5);
        check("log1p", log1p, f64::ln_1p, 2.0);
        check("log2", log2, f64::log2, 2.5);
        check("log10", log10, f64::log10, 2.5);
    }

    /// For the other argument of a function of two.
    fn others() -> impl Iterator<Item = f32> {
        let some = [0.0, 1e-40, 0.3, 0.999_999, 1.0, 2.5, 3.0, 4.0, 77.0, 16_777_215.0, 1e30];
        some.into_iter().chain([f32::INFINITY, f32::NAN]).flat_map(|x| [x, -x])
    }

    #[test]
    fn powers_are_rounded_almost_exactly() {
        for other in others() {
            let name = format!("pow with {other:e}");
            check(&name, |x| pow(x, other), |x| x.powf(other.into()), 1.01);
            check(&name, |x| pow(other, x), |x| f64::from(other).powf(x), 1.01);
        }
        for (base, power) in (-15..=15).flat_map(|base| (0..=6).map(move |power| (base, power))) {
            assert_eq!(pow(base as f32, power as f32), i32::pow(base, power) as f32);
        }
    }

    #[test]
    fn angles_are_accurate_in_every_quadrant() {
        for other in others() {
            let name = format!("atan2 with {other:e}");
            check(&name, |y| atan2(y, other), |y| y.atan2(other.into()), 3.0);
            check(&name, |x| atan2(other, x), |x| f64::from(other).atan2(x), 3.0);
        }
        assert_eq!(
            [atan(1.0), atan2(1.0, 0.0), atan2(0.0, -1.0)],
            [0.5, 1.0, 2.0].map(|n| n * FRAC_PI_2)
        );
    }

    #[test]
    fn gaussians_are_accurate_far_into_the_tail() {
        check("erf", erf, libm::erf, 3.5);
        check("normal_pdf", normal_pdf, |x| (-x * x / 2.0).exp() / TAU.sqrt(), 3.0);
        check("normal_cdf", normal_cdf, |x| libm::erfc(-x * FRAC_1_SQRT_2) / 2.0, 8.0);
    }

    #[test]
    fn waves_are_accurate_for_any_argument() {
        check("sin", sin, f64::sin, 3.5);
        check("cos", cos, f64::cos, 3.5);
        for t in (0..64u8).map(|step| f32::from(step) / 64.0) {
            let (got, want) = (sin_cos_of_turns(t), (TAU * f64::from(t)).sin_cos());
            assert!((f64::from(got.0) - want.0).abs() + (f64::from(got.1) - want.1).abs() < 4e-7);
        }
    }

    #[test]
    fn waves_keep_their_digits_beside_every_zero() {
        for quarter in 1..50_000 {
            let x = (f64::from(quarter) * TAU / 4.0) as f32;
            for x in [x.next_down(), x, x.next_up()] {
                let (sine, cosine) = f64::from(x).sin_cos();
                for (got, want) in [(sin(x), sine), (cos(x), cosine)] {
                    assert!((f64::from(got) / want - 1.0).abs() < 3e-7, "{got:e} at {x}");
                }
            }
        }
    }

    #[test]
    fn round_arguments_give_round_results() {
        for power in 0..=10 {
            assert_eq!(log10(10f64.powi(power) as f32), power as f32);
            assert_eq!(log2(2f32.powi(-10 * power)), -10.0 * power as f32);
        }
        assert_eq!([exp(0.0), cos(0.0), tanh(20.0), erf(5.0), normal_cdf(9.0)], [1.0; 5]);
    }
}
