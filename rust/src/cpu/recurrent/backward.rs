//! The backward pass of a sweep. The gradients of the weights are ordinary products of its results.

use std::ops::Range;

use super::cells::{Backward, Cells, GateMath};
use super::matrix::Matrix;
use super::panels::Panels;
use super::sharing::{for_each_part_of_batch, for_each_part_of_step, threads_for_step};
use crate::backend::{Cell, Recurrence, SweepGradViews, View};
use crate::base::Result;
use crate::cpu::float_mode::flush_subnormals;
use crate::cpu::gemm::Start;
use crate::cpu::host::with_float;
use crate::cpu::{Cpu, Isa, Scratch};

impl Cpu {
    /// The gradients of `sweep`, from its tape.
    pub fn sweep_grad(&self, recurrence: &Recurrence, views: &SweepGradViews) -> Result<()> {
        let _flush = flush_subnormals();
        with_float!(views.tape.dtype(), T => sweep_grad::<T>(recurrence, views))
    }
}

fn sweep_grad<T: GateMath>(recurrence: &Recurrence, views: &SweepGradViews) -> Result<()> {
    let isa = Isa::current();
    let pack = |weight: View| Panels::<T>::new(isa, &weight, 0, 1);
    let (weight, projection) = (pack(views.weight)?, views.projection.map(pack).transpose()?);
    let pass = Pass { recurrence, views, cells: T::kernels(isa), weight, projection };
    for_each_part_of_batch::<T>(recurrence, &|sequences| pass.run(sequences))
}

/// Its states and results are gradients.
struct Pass<'a, T> {
    recurrence: &'a Recurrence<'a>,
    views: &'a SweepGradViews<'a>,
    cells: Cells<T>,
    weight: Panels<T>,
    projection: Option<Panels<T>>,
}

impl<T: GateMath> Pass<'_, T> {
    fn run(&self, sequences: Range<usize>) -> Result<()> {
        let (Self { recurrence, views, cells, .. }, count) = (self, sequences.len());
        let (cell, units, width) =
            (recurrence.sizes.cell, recurrence.sizes.units, recurrence.sizes.hidden());
        let widths = [width, units, units];
        let mut scratch = Scratch::new(Matrix::<T>::room(count, &widths))?;
        scratch.fill(T::ZERO);
        let [hidden, memory, unprojected] = Matrix::carve(&mut scratch, count, widths);
        let own = |state: &View| Matrix::of(state).at(sequences.start, 0);
        let (tape, given) = (Matrix::of(&views.tape), Matrix::of(&views.given));
        let fed_back = views.fed_back.as_deref().map_or(given, Matrix::of);
        let output = views.output.as_ref().map(Matrix::of);
        let projection = self.projection.as_ref().zip(views.projected.as_deref().map(Matrix::of));
        let result = if projection.is_some() { unprojected } else { hidden };
        let start = if cell == Cell::Gru { Start::Result } else { Start::Zero };
        let threads = threads_for_step(count, self.weight.size());

        // SAFETY: the views have the recurrence's sizes, this task alone has the rows of its
        // sequences, and the parts of a step write to different elements.
        unsafe {
            if let Some(last) = &views.last_hidden {
                (cells.copy)([count, width], own(last), hidden);
            }
            if let Some(last) = &views.last_memory {
                (cells.copy)([count, units], own(last), memory);
            }
            let mut steps = recurrence.rows(sequences.clone()).rev().peekable();
            while let Some(rows) = steps.next() {
                if let Some(next) = steps.peek() {
                    tape.prefetch(next);
                    output.inspect(|output| output.prefetch(next));
                }
                let [tape, given, fed_back] = [tape, given, fed_back].map(|x| x.at(rows.start, 0));
                let active = rows.len();
                if let Some(output) = output {
                    (cells.add)([active, width], output.at(rows.start, 0), hidden);
                }
                if let Some((_, projected)) = projection {
                    (cells.copy)([active, width], hidden, projected.at(rows.start, 0));
                }
                for_each_part_of_step(threads, [active, units], |rows, part| {
                    if let Some((projection, _)) = projection {
                        let operands = [hidden.at(rows.start, 0), unprojected.at(rows.start, 0)];
                        projection.multiply(rows.len(), part.clone(), operands, Start::Zero);
                    }
                    let part_of = |all: Matrix<T>| all.at(rows.start, part.start);
                    let step = Backward {
                        cell,
                        units,
                        tape: part_of(tape),
                        grad_given: part_of(given),
                        grad_fed_back: part_of(fed_back),
                        grad_result: part_of(result),
                        grad_memory: part_of(memory),
                    };
                    (cells.backward)([rows.len(), part.len()], &step);
                });
                for_each_part_of_step(threads, [active, width], |rows, part| {
                    let operands = [fed_back.at(rows.start, 0), hidden.at(rows.start, 0)];
                    self.weight.multiply(rows.len(), part, operands, start);
                });
            }
            (cells.copy)([count, width], hidden, own(&views.first_hidden));
            if let Some(first) = &views.first_memory {
                (cells.copy)([count, units], memory, own(first));
            }
        }
        Ok(())
    }
}
