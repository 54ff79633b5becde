//! The forward pass of a sweep.

use std::ops::Range;

use super::cells::{Cells, Forward, GateMath};
use super::matrix::Matrix;
use super::panels::Panels;
use super::sharing::{for_each_part_of_batch, for_each_part_of_step, threads_for_step};
use crate::backend::{Held, Recurrence, SweepViews, View};
use crate::base::Result;
use crate::cpu::float_mode::flush_subnormals;
use crate::cpu::gemm::Start;
use crate::cpu::host::with_float;
use crate::cpu::simd::Ptr;
use crate::cpu::{Cpu, Isa, Scratch};

impl Cpu {
    /// Runs all steps of one direction of a recurrent layer.
    pub fn sweep(&self, recurrence: &Recurrence, views: &SweepViews) -> Result<()> {
        let _flush = flush_subnormals();
        with_float!(views.given.dtype(), T => sweep::<T>(recurrence, views))
    }
}

fn sweep<T: GateMath>(recurrence: &Recurrence, views: &SweepViews) -> Result<()> {
    let isa = Isa::current();
    let packed = |number: usize, weight: &View, groups: usize| {
        let pack = || Panels::<T>::new(isa, weight, 1, groups);
        match recurrence.kept {
            Some(kept) => kept.get(&[number, isa as usize], pack),
            None => pack().map(Held::Own),
        }
    };
    let weight = packed(0, &views.weight, recurrence.sizes.cell.gates())?;
    let projection = views.projection.map(|projection| packed(1, &projection, 1)).transpose()?;
    let (cells, projection) = (T::kernels(isa), projection.as_deref());
    let pass = Pass { recurrence, views, cells, weight: &weight, projection };
    for_each_part_of_batch::<T>(recurrence, &|sequences| pass.run(sequences))
}

struct Pass<'a, T> {
    recurrence: &'a Recurrence<'a>,
    views: &'a SweepViews<'a>,
    cells: Cells<T>,
    weight: &'a Panels<T>,
    projection: Option<&'a Panels<T>>,
}

impl<T: GateMath> Pass<'_, T> {
    fn run(&self, sequences: Range<usize>) -> Result<()> {
        let (Self { recurrence, views, cells, .. }, count) = (self, sequences.len());
        let (sizes, columns) = (recurrence.sizes, recurrence.sizes.tape());
        let (units, width) = (sizes.units, sizes.hidden());
        // The states are this task's own, so that no cache line of them goes from core to core.
        let widths = [width, units, if views.tape.is_some() { 0 } else { columns.unprojected.end }];
        let mut scratch = Scratch::new(Matrix::<T>::room(count, &widths))?;
        let [hidden, memory, passing_tape] = Matrix::carve(&mut scratch, count, widths);
        let own = |state: &View| Matrix::of(state).at(sequences.start, 0);
        let (given, output) = (Matrix::of(&views.given), Matrix::of(&views.output));
        let tape = views.tape.as_deref().map(Matrix::of);
        let start = views.bias.map_or(Start::Zero, |bias| Start::Bias(Ptr::of(&bias)));
        let threads = threads_for_step(count, self.weight.size());

        // SAFETY: the views have the recurrence's sizes, this task alone has the rows of its
        // sequences, and the parts of a step write to different elements.
        unsafe {
            (cells.copy)([count, width], own(&views.first_hidden), hidden);
            if let Some(first) = &views.first_memory {
                (cells.copy)([count, units], own(first), memory);
            }
            for rows in recurrence.rows(sequences.clone()) {
                let (given, active) = (given.at(rows.start, 0), rows.len());
                let tape = tape.map_or(passing_tape, |tape| tape.at(rows.start, 0));
                let previous = tape.at(0, columns.previous.start);
                let unprojected = tape.at(0, columns.unprojected.start);
                let result = if self.projection.is_some() { unprojected } else { hidden };
                (cells.copy)([active, width], hidden, previous);
                for_each_part_of_step(threads, [active, units], |rows, part| {
                    let operands = [previous.at(rows.start, 0), tape.at(rows.start, 0)];
                    self.weight.multiply(rows.len(), part.clone(), operands, start);
                    let [given, tape, result, memory] =
                        [given, tape, result, memory].map(|all| all.at(rows.start, part.start));
                    let step = Forward { cell: sizes.cell, units, given, tape, result, memory };
                    (cells.forward)([rows.len(), part.len()], &step);
                });
                if let Some(projection) = self.projection {
                    for_each_part_of_step(threads, [active, width], |rows, part| {
                        let operands = [unprojected.at(rows.start, 0), hidden.at(rows.start, 0)];
                        projection.multiply(rows.len(), part, operands, Start::Zero);
                    });
                }
                (cells.copy)([active, width], hidden, output.at(rows.start, 0));
            }
            (cells.copy)([count, width], hidden, own(&views.last_hidden));
            if let Some(last) = &views.last_memory {
                (cells.copy)([count, units], memory, own(last));
            }
        }
        Ok(())
    }
}
