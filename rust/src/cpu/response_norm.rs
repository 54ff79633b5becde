//! Response normalisation, a band of lines at a time, with all sums in the task's scratch.
//!
//! With `d = offset + scale * Σ x²` and `y = x * d^-power`, the gradient is
//! `g * d^-power - 2 * scale * power * x * Σ' g * y / d`, where `Σ'` has the mirrored window.

use std::ops::Range;

use parking_lot::Mutex;

use super::Cpu;
use super::host::{dense_mut, span, with_float};
use super::isa::vectorize;
use super::number::Real;
use super::threads::{GRAIN, for_each_with_scratch};
use crate::backend::{ResponseNorm, View, ViewMut};
use crate::base::Result;

impl Cpu {
    /// Normalises the input or, given `grad_output`, finds its gradient. Views are channels last.
    pub fn response_norm(
        &self,
        norm: &ResponseNorm,
        input: View,
        grad_output: Option<View>,
        result: ViewMut,
    ) -> Result<()> {
        with_float!(input.dtype(), T => {
            let lines = Lines::<T>::new(norm, span(&input));
            lines.run(grad_output.as_ref().map(span), dense_mut(result))
        })
    }
}

/// The rows of all images, one after the other.
struct Lines<'a, T> {
    norm: &'a ResponseNorm,
    input: &'a [T],
    len: usize,
    /// How far a window reaches back and ahead, in lines and in places along a line.
    down: [usize; 2],
    along: [usize; 2],
}

impl<'a, T: Real> Lines<'a, T> {
    fn new(norm: &'a ResponseNorm, input: &'a [T]) -> Self {
        let [down, along] = [norm.height, norm.width].map(|side| norm.reach(side));
        Self { norm, input, len: norm.width * norm.inner, down, along }
    }

    fn run(&self, grad_output: Option<&[T]>, result: &mut [T]) -> Result<()> {
        let halo = 2 * (self.down[0] + self.down[1]);
        let band = (GRAIN / 4 / self.len).max(2 * halo).clamp(1, result.len() / self.len);
        let bands: Vec<_> = result.chunks_mut(band * self.len).map(Mutex::new).collect();
        let room = (band + halo) * self.len;
        for_each_with_scratch(bands.len(), 3 * room + 3 * self.len, |index, scratch: &mut [T]| {
            let result = &mut **bands[index].lock();
            let lines = index * band..index * band + result.len() / self.len;
            let (squares, scratch) = scratch.split_at_mut(room);
            let (scratch, line) = scratch.split_at_mut(2 * room);
            vectorize!(T, {
                match grad_output {
                    None => self.forward(lines, squares, line, result),
                    Some(grads) => self.backward(lines, grads, [squares, scratch, line], result),
                }
            });
        })
    }

    #[inline(always)]
    fn forward(&self, lines: Range<usize>, squares: &mut [T], line: &mut [T], output: &mut [T]) {
        self.sum_squares(&lines, squares, line, output);
        self.damp(output, self.of(self.input, &lines));
    }

    #[inline(always)]
    fn backward(
        &self,
        lines: Range<usize>,
        grads: &[T],
        [squares, scratch, line]: [&mut [T]; 3],
        grad_input: &mut [T],
    ) {
        let users = self.widened(&lines, [self.down[1], self.down[0]]);
        let (terms, direct) = scratch.split_at_mut(users.len() * self.len);
        self.sum_squares(&users, squares, line, terms);
        let [offset, scale, power] = self.constants();
        let direct = &mut direct[..terms.len()];
        direct.copy_from_slice(terms);
        self.damp(direct, self.of(grads, &users));
        for ((term, &direct), &x) in terms.iter_mut().zip(&*direct).zip(self.of(self.input, &users))
        {
            *term = direct * x / (offset + scale * *term);
        }
        self.sum_windows(true, terms, users.start, &lines, line, grad_input);
        let (direct, factor) = (&direct[(lines.start - users.start) * self.len..], scale * power);
        for ((dx, &direct), &x) in
            grad_input.iter_mut().zip(direct).zip(self.of(self.input, &lines))
        {
            *dx = direct - (factor + factor) * x * *dx;
        }
    }

    /// Turns sums of squares into `value * d^-power`.
    #[inline(always)]
    fn damp(&self, sums: &mut [T], values: &[T]) {
        let [offset, scale, power] = self.constants();
        // Nearly every network has this power, and two roots cost far less than `log` and `exp`.
        if self.norm.power == 0.75 {
            for (sum, &value) in sums.iter_mut().zip(values) {
                let root = (offset + scale * *sum).sqrt();
                *sum = value / (root * root.sqrt());
            }
        } else {
            for (sum, &value) in sums.iter_mut().zip(values) {
                *sum = value * (-power * (offset + scale * *sum).log()).exp();
            }
        }
    }

    #[inline(always)]
    fn sum_squares(&self, lines: &Range<usize>, squares: &mut [T], line: &mut [T], sums: &mut [T]) {
        let sources = self.widened(lines, self.down);
        for (square, &x) in squares.iter_mut().zip(self.of(self.input, &sources)) {
            *square = x * x;
        }
        self.sum_windows(false, squares, sources.start, lines, line, sums);
    }

    /// The window sums of `lines`, from `terms` that start at line `first`. They are taken down the
    /// columns into `line`, between zeros, and then along that.
    #[inline(always)]
    fn sum_windows(
        &self,
        mirrored: bool,
        terms: &[T],
        first: usize,
        lines: &Range<usize>,
        line: &mut [T],
        sums: &mut [T],
    ) {
        let ResponseNorm { height, inner, size, blocked, .. } = *self.norm;
        let turned =
            |[back, ahead]: [usize; 2]| if mirrored { [ahead, back] } else { [back, ahead] };
        let ([up, down], [left, right], len) = (turned(self.down), turned(self.along), self.len);
        line.fill(T::ZERO);
        for (index, sums) in lines.clone().zip(sums.chunks_exact_mut(len)) {
            let row = if height > 1 { index % height } else { 0 };
            let rows = index - up.min(row) - first..index + down.min(height - 1 - row) + 1 - first;
            let columns = &mut line[left * inner..][..len];
            add_up(columns, rows.map(|row| &terms[row * len..]));
            if blocked {
                for (sums, block) in sums.chunks_mut(size).zip(columns.chunks(size)) {
                    sums.fill(block.iter().fold(T::ZERO, |sum, &term| sum + term));
                }
            } else {
                add_up(sums, (0..left + right + 1).map(|shift| &line[shift * inner..]));
            }
        }
    }

    #[inline(always)]
    fn widened(&self, lines: &Range<usize>, [back, ahead]: [usize; 2]) -> Range<usize> {
        lines.start.saturating_sub(back)..(lines.end + ahead).min(self.input.len() / self.len)
    }

    #[inline(always)]
    fn of<'b>(&self, values: &'b [T], lines: &Range<usize>) -> &'b [T] {
        &values[lines.start * self.len..lines.end * self.len]
    }

    #[inline(always)]
    fn constants(&self) -> [T; 3] {
        [self.norm.offset, self.norm.scale, self.norm.power].map(T::from_f64)
    }
}

/// Sets `sums` to the sum of the starts of some runs, in order.
#[inline(always)]
fn add_up<'a, T: Real>(sums: &mut [T], runs: impl Iterator<Item = &'a [T]> + Clone) {
    const LANES: usize = 16;
    let (vectors, rest) = sums.as_chunks_mut::<LANES>();
    for (index, sums) in vectors.iter_mut().enumerate() {
        let mut total = [T::ZERO; LANES];
        for run in runs.clone() {
            let terms = &run[index * LANES..][..LANES];
            for lane in 0..LANES {
                total[lane] = total[lane] + terms[lane];
            }
        }
        *sums = total;
    }
    for (index, sum) in (vectors.len() * LANES..).zip(rest) {
        *sum = runs.clone().fold(T::ZERO, |sum, run| sum + run[index]);
    }
}
