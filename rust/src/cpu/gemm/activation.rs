//! Activations that a convolution applies to results that it has just stored.

use std::hint::black_box;

use super::Stored;
use crate::backend::Pointwise;
use crate::base::DType;
use crate::cpu::formulas::single::formula;
use crate::cpu::number::Number;
use crate::cpu::simd::{Float, Kernels, Ptr, Vector, compiled_for};

/// Each costs a kernel for every instruction set, so these are only the common ones.
pub const ACTIVATIONS: [Pointwise; 3] = [Pointwise::Silu, Pointwise::Gelu, Pointwise::Hardswish];

/// The elements of one turn of the loop.
const BLOCK: usize = 64;

/// Overwrites the runs, which must be the caller's alone and must not overlap.
pub type Activate<T> = unsafe fn(&Stored<T>);

pub struct Activations<T>([Activate<T>; ACTIVATIONS.len()]);

impl<T: Float> Kernels<T> for Activations<T> {
    fn compiled_for<V: Vector<Elem = T>>() -> Self {
        if const { matches!(T::DTYPE, DType::F32) } {
            Self([activate::<V, 0>, activate::<V, 1>, activate::<V, 2>])
        } else {
            unreachable!("only plans fuse activations, and they work in float32")
        }
    }
}

impl<T> Activations<T> {
    pub fn get(&self, op: Pointwise) -> Activate<T> {
        self.0[ACTIVATIONS.iter().position(|&listed| listed == op).expect("a listed activation")]
    }
}

unsafe fn activate<V: Vector, const INDEX: usize>(stored: &Stored<V::Elem>) {
    // SAFETY: only `len` elements of each run are touched.
    unsafe {
        compiled_for!(V, {
            let Stored { runs, offset, len } = *stored;
            for &run in runs {
                let values = std::slice::from_raw_parts_mut((run + offset).raw(), len);
                let (blocks, rest) = values.as_chunks_mut::<BLOCK>();
                for block in blocks {
                    // Or the optimiser makes vectors across the turns of these loops, by gathers.
                    black_box(());
                    apply::<_, INDEX>(block);
                }
                for rest in rest.chunks_mut(V::LANES) {
                    black_box(());
                    let (place, count) = (Ptr::to_mut(rest), rest.len());
                    let mut lanes = V::load_up_to(place, count).lanes();
                    apply::<_, INDEX>(&mut lanes[..V::LANES]);
                    V::load(Ptr::to(&lanes)).store_up_to(place, count);
                }
            }
        })
    }
}

#[inline(always)]
fn apply<T: Float, const INDEX: usize>(values: &mut [T]) {
    for value in values {
        *value = formula(const { ACTIVATIONS[INDEX] }, &[value.cast()]).cast();
    }
}
