//! Weight normalisation. Each row stays in the cache from its sum to its result.

use std::iter::zip;

use crate::backend::{View, ViewMut};
use crate::base::Result;
use crate::cpu::Cpu;
use crate::cpu::fold::{self, Sum, SumSquares};
use crate::cpu::host::{dense_mut, span, with_float};
use crate::cpu::isa::vectorize;
use crate::cpu::number::{Number, Real};
use crate::cpu::threads::{self, GRAIN};

impl Cpu {
    /// Scales each row of `directions` to its value of `lengths`, and gives the norm that it had.
    /// All views are dense, with the rows as their outermost axis.
    pub fn weight_norm(
        &self,
        [directions, lengths]: [View; 2],
        results: [ViewMut; 2],
    ) -> Result<()> {
        with_float!(directions.dtype(), T => {
            let (directions, lengths) = (span::<T>(&directions), span::<T>(&lengths));
            for_each_row(results, |row, weights: &mut [T], norm| {
                let values = &directions[row * weights.len()..][..weights.len()];
                vectorize!(T, {
                    *norm = T::from_f64(fold::long_row::<SumSquares, T>(values).sqrt());
                    let factor = lengths[row] / *norm;
                    zip(weights, values).for_each(|(weight, &value)| *weight = value * factor);
                });
            });
        });
        Ok(())
    }

    /// The gradients of the directions and the lengths, given the norms and the weight's gradient.
    pub fn weight_norm_grad(&self, inputs: [View; 4], results: [ViewMut; 2]) -> Result<()> {
        with_float!(inputs[0].dtype(), T => {
            let [directions, lengths, norms, grad] = inputs.each_ref().map(span::<T>);
            for_each_row(results, |row, of_values: &mut [T], of_length| {
                let len = of_values.len();
                let [values, grad] = [directions, grad].map(|all| &all[row * len..][..len]);
                vectorize!(T, {
                    zip(&mut *of_values, zip(grad, values)).for_each(|(to, (&g, &v))| *to = g * v);
                    *of_length = T::from_f64(fold::long_row::<Sum, T>(of_values)) / norms[row];
                    let [factor, along] = [lengths[row], *of_length].map(|x| x / norms[row]);
                    zip(of_values, zip(grad, values))
                        .for_each(|(to, (&g, &v))| *to = (g - v * along) * factor);
                });
            });
        });
        Ok(())
    }
}

/// Runs `task(index, row, value)` on a matrix, and on a vector with a value for each of its rows.
fn for_each_row<T: Real>(results: [ViewMut; 2], task: impl Fn(usize, &mut [T], &mut T) + Sync) {
    let [matrix, vector] = results.map(dense_mut::<T>);
    let len = matrix.len() / vector.len();
    let rows = GRAIN.div_ceil(len);
    let mut parts: Vec<_> = zip(matrix.chunks_mut(rows * len), vector.chunks_mut(rows)).collect();
    threads::for_each_chunk(&mut parts, 1, |part, parts| {
        let (matrix, vector) = &mut parts[0];
        for (index, (row, value)) in zip(matrix.chunks_mut(len), vector.iter_mut()).enumerate() {
            task(part * rows + index, row, value);
        }
    });
}
