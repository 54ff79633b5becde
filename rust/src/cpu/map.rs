//! Copies, and single rows of the elementwise table.
#![allow(unsafe_code)]

use std::slice::{from_raw_parts, from_raw_parts_mut};

use super::Cpu;
use super::formulas::{self, Grid, Kernel, MAX_INPUTS};
use super::number::Number;
use super::threads::{self, GRAIN};
use super::tile::{Stage, TILE, transfer};
use super::tiling::{StagedInput, Tiling};
use crate::backend::{Pointwise, Source, View, ViewMut};
use crate::base::{DType, Result};

impl Cpu {
    /// Copies host bytes into a dense view of the same size.
    pub fn upload(&self, bytes: &[u8], output: ViewMut) -> Result<()> {
        assert_eq!(bytes.len(), output.span() * output.dtype().size());
        // SAFETY: the dense output is exactly that many bytes, and ours alone.
        copy_bytes(bytes, unsafe { from_raw_parts_mut(output.address(), bytes.len()) });
        Ok(())
    }

    /// Copies a dense view into host bytes of the same size.
    pub fn download(&self, input: View, bytes: &mut [u8]) -> Result<()> {
        assert_eq!(bytes.len(), input.span() * input.dtype().size());
        // SAFETY: the dense input is exactly that many bytes.
        copy_bytes(unsafe { from_raw_parts(input.address(), bytes.len()) }, bytes);
        Ok(())
    }

    /// Copies or fills, between any dtypes and strides. Floats become integers by rounding towards
    /// zero, integers narrow by wrapping, and whatever is not zero becomes true.
    pub fn copy(&self, input: Source, output: ViewMut) -> Result<()> {
        let mut constant = [0];
        let tiling = Tiling::<2>::new(&output, &[input], output.dtype(), &mut constant, TILE);
        // SAFETY: the tiles lie within the views, of which the output is ours alone.
        unsafe { tiling.copy(1) };
        Ok(())
    }

    /// Converts the inputs to `compute` (`I64`, or a float, widened), applies `op` and converts to
    /// the output's dtype. Any strides. An input may be the very same view as the output. Integer
    /// division by zero gives zero.
    pub fn map(
        &self,
        op: Pointwise,
        compute: DType,
        inputs: &[Source],
        output: ViewMut,
    ) -> Result<()> {
        let compute = compute.widened();
        let mut constants = [0; MAX_INPUTS];
        let tiling = Tiling::new(&output, inputs, compute, &mut constants, TILE);
        match compute {
            DType::F32 => apply(op, super::waves::kernel(op), inputs.len(), &tiling),
            DType::F64 => apply(op, formulas::double::kernel(op), inputs.len(), &tiling),
            _ => apply(op, formulas::integer::kernel(op), inputs.len(), &tiling),
        }
        Ok(())
    }
}

fn copy_bytes(from: &[u8], to: &mut [u8]) {
    const LEN: usize = 8 * GRAIN;
    threads::for_each_chunk(to, LEN, |i, to| to.copy_from_slice(&from[i * LEN..][..to.len()]));
}

fn apply<T: Number>(
    op: Pointwise,
    kernel: Kernel<T>,
    arity: usize,
    tiling: &Tiling<{ MAX_INPUTS + 1 }>,
) {
    tiling.share(1, &|range| {
        let mut result = Stage::new();
        let mut stages = [const { Stage::new() }; MAX_INPUTS];
        let mut operands = stages.each_mut().map(|stage| StagedInput::new(stage.address()));
        tiling.for_each(range, |[to, from @ ..], extent| {
            let mut inputs = [(std::ptr::null::<T>(), 0); MAX_INPUTS];
            // SAFETY: the tiles lie within the views, and each goes to one task. An input that is
            // the output gets staged, unless the kernel reads each element before it writes that.
            unsafe {
                for ((input, operand), from) in
                    inputs.iter_mut().zip(&mut operands).zip(&from[..arity])
                {
                    let is_staged =
                        from.address == to.address && !formulas::overwrites::<T>(op, extent.len());
                    input.0 = operand.read::<T>(*from, extent, is_staged).as_ptr();
                }
                let direct = to.dtype == T::DTYPE && to.is_dense(extent);
                let dense = if direct { to } else { result.tile(T::DTYPE, extent) };
                kernel(&Grid {
                    inputs,
                    output: (dense.address.cast(), 0),
                    rows: 1,
                    columns: extent.len(),
                });
                if !direct {
                    transfer(dense, to, extent);
                }
            }
        });
    });
}
