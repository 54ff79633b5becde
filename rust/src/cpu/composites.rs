//! Runs of links that networks often have, each compiled as one loop.
//!
//! Their values stay in registers, and the processor waits for all their inputs and for the output at
//! once, instead of in one pass after the other. The bits are those of the links one by one.
#![allow(unsafe_code)]

use super::formulas::single::formula;
use super::formulas::{Grid, LANES, MAX_INPUTS};
use super::isa::vectorize;
use crate::backend::{Chain, Pointwise, Term};

/// The most operands of a composite, without the results that it passes on.
pub const MOST_OPERANDS: usize = 8;

pub struct Composite {
    pub first: Pointwise,
    /// Each later formula, with the place among its operands of the result before.
    pub later: &'static [(Pointwise, usize)],
    /// Takes the other operands of all links, in their order.
    pub kernel: unsafe fn(&Grid<f32, MOST_OPERANDS>),
}

/// Each row has a name for profilers, and its formulas. Longer runs must come before their prefixes.
macro_rules! composites {
    ($($name:ident: $first:ident $(=> $op:ident[$place:literal])+;)*) => {
        pub static COMPOSITES: &[Composite] = &[$(Composite {
            first: Pointwise::$first,
            later: &[$((Pointwise::$op, $place)),+],
            kernel: {
                unsafe fn $name(grid: &Grid<f32, MOST_OPERANDS>) {
                    const OPERANDS: usize =
                        Pointwise::$first.inputs().len() $(+ Pointwise::$op.inputs().len() - 1)+;
                    const { assert!(OPERANDS <= MOST_OPERANDS) };
                    #[inline(always)]
                    fn evaluate(operands: [f32; OPERANDS]) -> f32 {
                        let (own, rest) = operands.split_at(Pointwise::$first.inputs().len());
                        let passed = (formula(Pointwise::$first, own), rest);
                        $(let passed = follow(passed, Pointwise::$op, $place);)+
                        passed.0
                    }
                    // SAFETY: the caller's grid.
                    vectorize!(f32, { unsafe { apply(grid, evaluate) } })
                }
                $name
            },
        }),*];
    };
}

composites! {
    // Batch norm and an activation, and their gradients.
    normalize_relu_grad: Normalize => Relu[0] => ReluGrad[1];
    normalize_relu: Normalize => Relu[0];
    normalize_hardtanh: Normalize => Hardtanh[0];
    normalize_leaky_relu: Normalize => LeakyRelu[0];
    normalize_leaky_relu_grad: Normalize => LeakyReluGrad[1];
    normalize_hardswish: Normalize => Hardswish[0];
    normalize_hardswish_grad: Normalize => HardswishGrad[1];
    normalize_silu: Normalize => Silu[0];
    normalize_silu_grad: Normalize => SiluGrad[1];
    normalize_gelu: Normalize => Gelu[0];
    normalize_gelu_grad: Normalize => GeluGrad[1];
    normalize_scaled_sub: Normalize => ScaledSub[1];
    // The ends of residual blocks, which may scale their branch.
    normalize_add_relu: Normalize => Add[0] => Relu[0];
    normalize_add: Normalize => Add[0];
    add_normalized: Normalize => Add[1];
    add_relu_grad: Add => ReluGrad[0];
    mul_add: Mul => Add[0];
    add_product: Mul => Add[1];
}

impl Composite {
    /// The longest that can stand for the links of a chain from `start` on.
    pub fn at(chain: &Chain, start: usize) -> Option<&'static Self> {
        let passes_on = |(index, &(op, place)): (usize, &(Pointwise, usize))| {
            let result = Term::Link(start + index);
            chain
                .links
                .get(start + index + 1)
                .is_some_and(|link| link.op == op && link.terms[place] == result)
                && chain.terms().filter(|&&term| term == result).count() == 1
        };
        let first = chain.links[start].op;
        COMPOSITES
            .iter()
            .find(|own| own.first == first && own.later.iter().enumerate().all(passes_on))
    }

    pub fn links(&self) -> usize {
        1 + self.later.len()
    }
}

/// Applies a formula to a value and to the first of the remaining operands, and leaves the others.
#[inline(always)]
fn follow((value, rest): (f32, &[f32]), op: Pointwise, place: usize) -> (f32, &[f32]) {
    let count = op.inputs().len();
    let operand = |index: usize| match index {
        _ if index == place || index >= count => value,
        _ => rest[index - usize::from(index > place)],
    };
    let operands: [_; MAX_INPUTS] = [operand(0), operand(1), operand(2), operand(3)];
    (formula(op, &operands[..count]), &rest[count - 1..])
}

/// # Safety
/// As [`Grid`] says, for `N` inputs of which none is the output.
#[inline(always)]
unsafe fn apply<const N: usize>(
    grid: &Grid<f32, MOST_OPERANDS>,
    evaluate: impl Fn([f32; N]) -> f32,
) {
    let Grid { inputs, output, rows, columns } = *grid;
    for row in 0..rows {
        let mut starts = [std::ptr::null(); N];
        for (start, (first, step)) in starts.iter_mut().zip(inputs) {
            *start = first.wrapping_add(row * step);
        }
        let output = output.0.wrapping_add(row * output.1);
        // SAFETY: elements of the caller's row. The last vector steps back to end with it.
        unsafe {
            if columns < LANES {
                for column in 0..columns {
                    apply_to::<N, 1>(starts, output, column, &evaluate);
                }
                continue;
            }
            let mut done = 0;
            while done < columns {
                apply_to::<N, LANES>(starts, output, done.min(columns - LANES), &evaluate);
                done += LANES;
            }
        }
    }
}

/// # Safety
/// Each row must have `WIDTH` elements from `column` on.
#[inline(always)]
unsafe fn apply_to<const N: usize, const WIDTH: usize>(
    inputs: [*const f32; N],
    output: *mut f32,
    column: usize,
    evaluate: &impl Fn([f32; N]) -> f32,
) {
    // Or the optimiser makes vectors across the calls, by gathers.
    std::hint::black_box(());
    let (mut vectors, mut results) = ([[0.0; WIDTH]; N], [0.0; WIDTH]);
    for (vector, input) in vectors.iter_mut().zip(inputs) {
        // SAFETY: the caller's promise.
        *vector = unsafe { input.add(column).cast::<[f32; WIDTH]>().read() };
    }
    for (lane, result) in results.iter_mut().enumerate() {
        let mut operands = [0.0; N];
        for (operand, vector) in operands.iter_mut().zip(&vectors) {
            *operand = vector[lane];
        }
        *result = evaluate(operands);
    }
    // SAFETY: as above.
    unsafe { output.add(column).cast::<[f32; WIDTH]>().write(results) };
}
