//! Kernels that go along one axis of dense frames, or along time. They take `I64`, `F32` or `F64`.

use std::marker::PhantomData;

use super::{Call, Kernel};
use crate::backend::Reduction;
use crate::base::{DType, Result};
use crate::cpu::fold::{self, Fold, LONGEST_ROW};
use crate::cpu::isa::vectorize;
use crate::cpu::number::{Number, with_number};
use crate::cpu::order::sort_key;

/// Turns each block of a frame into a block of the result.
struct Blocks<S, D, F> {
    count: usize,
    /// The elements of a block, in the input and in the output.
    sizes: [usize; 2],
    work: F,
    types: PhantomData<(S, D)>,
}

fn blocks<S: Number, D: Number>(
    count: usize,
    sizes: [usize; 2],
    work: impl Fn(&[S], &mut [D]) + Send + Sync + 'static,
) -> Box<dyn Kernel> {
    Box::new(Blocks { count, sizes, work, types: PhantomData })
}

impl<S: Number, D: Number, F: Fn(&[S], &mut [D]) + Send + Sync> Kernel for Blocks<S, D, F> {
    unsafe fn run(&self, call: &Call) -> Result<()> {
        let [from, to] = self.sizes;
        for frame in 0..call.count() {
            // SAFETY: both frames are dense.
            let (input, output) = unsafe {
                let input = call.inputs[0].read(frame, self.count * from);
                (input, call.output.write(frame, self.count * to))
            };
            for (input, output) in input.chunks_exact(from).zip(output.chunks_exact_mut(to)) {
                (self.work)(input, output);
            }
        }
        Ok(())
    }
}

macro_rules! with_computed {
    ($dtype:expr, $T:ident => $body:expr) => {
        with_number!(
            $dtype, $T => $body;
            F32: f32, F64: f64, I64: i64, Bool: i64, U8: i64, I8: i64, I16: i64, I32: i64,
            F16: f32, BF16: f32
        )
    };
}

/// Reduces the middle axis of frames `(outer, len, inner)`.
pub fn reduce(op: Reduction, dtype: DType, sizes: [usize; 3]) -> Box<dyn Kernel> {
    fn with<F: Fold + 'static, T: Number>([outer, len, inner]: [usize; 3]) -> Box<dyn Kernel> {
        blocks(outer, [len * inner, inner], fold_block::<F, T>)
    }
    with_computed!(dtype, T => match op {
        Reduction::Sum => with::<fold::Sum, T>(sizes),
        Reduction::SumSquares => with::<fold::SumSquares, T>(sizes),
        Reduction::Prod => with::<fold::Prod, T>(sizes),
        Reduction::Max => with::<fold::Max, T>(sizes),
        Reduction::Min => with::<fold::Min, T>(sizes),
    })
}

fn fold_block<F: Fold, T: Number>(block: &[T], totals: &mut [T]) {
    vectorize!(T, {
        totals.fill(F::identity());
        if let [total] = totals {
            for piece in block.chunks(LONGEST_ROW) {
                *total = F::combine(*total, fold::row::<F, T>(piece));
            }
        } else {
            for row in block.chunks_exact(totals.len()) {
                fold::add_terms::<F, T>(totals, row);
            }
        }
    });
}

/// The position of the first NaN in each row, or else of the first largest or smallest element.
pub fn arg_extreme(largest: bool, dtype: DType, [rows, len]: [usize; 2]) -> Box<dyn Kernel> {
    with_computed!(dtype, T => blocks(rows, [len, 1], move |row: &[T], position: &mut [i64]| {
        let (mut best, mut found) = (row[0], 0);
        for (at, &value) in (0..).zip(row) {
            let loses = if largest { value <= best } else { value >= best };
            if !(loses | Number::is_nan(best)) {
                (best, found) = (value, at);
            }
        }
        position[0] = found;
    }))
}

/// The positions that stably sort each row.
pub fn arg_sort(descending: bool, dtype: DType, [rows, len]: [usize; 2]) -> Box<dyn Kernel> {
    with_computed!(dtype, T => blocks(rows, [len; 2], move |row: &[T], positions: &mut [i64]| {
        positions.iter_mut().zip(0..).for_each(|(position, index)| *position = index);
        positions.sort_unstable_by_key(|&position| {
            let key = sort_key(row[position as usize]);
            (if descending { !key } else { key }, position)
        });
    }))
}

/// The running sums of each row, in `F64` or `I64`.
pub fn cumsum(dtype: DType, [rows, len]: [usize; 2]) -> Box<dyn Kernel> {
    with_computed!(dtype, T => blocks(rows, [len; 2], |row: &[T], sums: &mut [T]| {
        let mut total = <T as Number>::ZERO;
        for (sum, &value) in sums.iter_mut().zip(row) {
            total = total.plus(value);
            *sum = total;
        }
    }))
}

/// The running sums along time, of frames of `size` elements. The second input is a state, which
/// holds the sums so far.
pub fn running_sum(dtype: DType, size: usize) -> Box<dyn Kernel> {
    with_computed!(dtype, T => Box::new(RunningSum::<T>(size, PhantomData)))
}

struct RunningSum<T>(usize, PhantomData<T>);

impl<T: Number> Kernel for RunningSum<T> {
    unsafe fn run(&self, call: &Call) -> Result<()> {
        // SAFETY: all three are dense, and the state is ours to write.
        unsafe {
            let totals = call.inputs[1].write::<T>(0, self.0);
            for frame in 0..call.count() {
                fold::add_terms::<fold::Sum, T>(totals, call.inputs[0].read(frame, self.0));
                call.output.write(frame, self.0).copy_from_slice(totals);
            }
        }
        Ok(())
    }
}
