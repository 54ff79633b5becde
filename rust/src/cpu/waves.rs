//! The kernels of float32 formulas. The sine and cosine skip their reduction in double precision,
//! which takes most of their time, unless an argument needs it.
#![allow(unsafe_code)]

use super::formulas::{Grid, Kernel, single};
use super::isa::vectorize;
use super::math::{is_near, near_cos, near_sin};
use crate::backend::Pointwise;

pub fn kernel(op: Pointwise) -> Kernel<f32> {
    match op {
        Pointwise::Sin => wave::<false>,
        Pointwise::Cos => wave::<true>,
        _ => single::kernel(op),
    }
}

/// The row of the table gives the same bits wherever the short way applies.
unsafe fn wave<const IS_COSINE: bool>(grid: &Grid<f32>) {
    let are_near = vectorize!(f32, {
        let Grid { inputs: [input, ..], output, rows, columns } = *grid;
        let mut far = 0;
        for row in 0..rows {
            for index in 0..columns {
                // SAFETY: an element of the caller's grid.
                unsafe {
                    let x = input.0.add(row * input.1 + index).read();
                    let y = if IS_COSINE { near_cos(x) } else { near_sin(x) };
                    output.0.add(row * output.1 + index).write(y);
                    far |= u32::from(!is_near(x));
                }
            }
        }
        far == 0
    });
    if !are_near {
        // SAFETY: the caller's grid, whose input is as it was.
        unsafe { single::kernel(if IS_COSINE { Pointwise::Cos } else { Pointwise::Sin })(grid) }
    }
}
