//! Weighted sums of rows and of columns, which resize and pad images.

use std::iter::zip;
use std::ops::Range;

use super::Cpu;
use super::host::{dense_mut, span, with_float};
use super::isa::vectorize;
use super::memory::Buffer;
use super::number::Real;
use super::threads::{self, GRAIN};
use crate::backend::{Taps, View, ViewMut};
use crate::base::Result;

#[derive(Clone, Copy)]
struct Table<'a, T> {
    starts: &'a [i64],
    sources: &'a [i64],
    weights: &'a [T],
    copies: [usize; 2],
}

impl<'a, T: Real> Table<'a, T> {
    fn new(taps: Taps<'a>) -> Self {
        let Taps { starts, sources, weights, copies } = taps;
        Self { starts: span(&starts), sources: span(&sources), weights: span(&weights), copies }
    }

    #[inline(always)]
    fn taps(&self, output: usize) -> Range<usize> {
        self.starts[output] as usize..self.starts[output + 1] as usize
    }

    /// Computes one output from `items`, which are each as long as it is. Two taps share a pass.
    #[inline(always)]
    fn mix(&self, output: usize, items: &[T], sums: &mut [T]) {
        let (mut taps, len) = (self.taps(output), sums.len());
        let tap =
            |tap: usize| (&items[self.sources[tap] as usize * len..][..len], self.weights[tap]);
        match taps.len() {
            0 => sums.fill(T::ZERO),
            count if count % 2 == 1 => {
                let (a, u) = tap(taps.start);
                zip(&mut *sums, a).for_each(|(sum, &a)| *sum = a * u);
                taps.start += 1;
            }
            _ => {
                let ((a, u), (b, v)) = (tap(taps.start), tap(taps.start + 1));
                zip(&mut *sums, zip(a, b)).for_each(|(sum, (&a, &b))| *sum = a * u + b * v);
                taps.start += 2;
            }
        }
        for first in taps.step_by(2) {
            let ((a, u), (b, v)) = (tap(first), tap(first + 1));
            zip(&mut *sums, zip(a, b)).for_each(|(sum, (&a, &b))| *sum = *sum + (a * u + b * v));
        }
    }

    /// `mix` with the same roundings, for items of one element.
    #[inline(always)]
    fn mix_numbers(&self, taps: Range<usize>, items: &[T]) -> T {
        let (sources, weights) = (&self.sources[taps.clone()], &self.weights[taps]);
        let term = |tap: usize| items[sources[tap] as usize] * weights[tap];
        let (mut sum, mut next) = match sources.len() {
            0 => return T::ZERO,
            count if count % 2 == 1 => (term(0), 1),
            _ => (term(0) + term(1), 2),
        };
        while next + 1 < sources.len() {
            (sum, next) = (sum + (term(next) + term(next + 1)), next + 2);
        }
        sum
    }

    /// Computes the outputs from `first` on, for items of `len` elements.
    #[inline(always)]
    fn mix_from(&self, first: usize, items: &[T], len: usize, outputs: &mut [T]) {
        let [start, end] = self.copies.map(|at| at.clamp(first, first + outputs.len() / len));
        let (before, rest) = outputs.split_at_mut((start - first) * len);
        let (copies, after) = rest.split_at_mut((end - start) * len);
        if start < end {
            let source = self.sources[self.taps(start).start] as usize;
            copies.copy_from_slice(&items[source * len..][..copies.len()]);
        }
        for (first, outputs) in [(first, before), (end, after)] {
            if len == 1 {
                for (taps, sum) in zip(self.starts[first..].windows(2), outputs) {
                    *sum = self.mix_numbers(taps[0] as usize..taps[1] as usize, items);
                }
                continue;
            }
            for (output, sums) in (first..).zip(outputs.chunks_exact_mut(len)) {
                self.mix(output, items, sums);
            }
        }
    }
}

impl Cpu {
    /// Applies a matrix to the rows of contiguous `(outer, rows, columns, inner)`, and one to the
    /// columns. At least one is given.
    pub fn blend(&self, taps: [Option<Taps>; 2], input: View, output: ViewMut) -> Result<()> {
        with_float!(input.dtype(), T => {
            let shapes = [input.shape(), output.shape()].map(|shape| shape.try_into().expect("four axes"));
            let tables = taps.map(|taps| taps.map(Table::<T>::new));
            blend_in_best_order(tables, shapes, span(&input), dense_mut(output))
        })
    }
}

type Shape = [usize; 4];

/// Mixing along a row takes short runs, and so is done on whichever side has far fewer rows.
fn blend_in_best_order<T: Real>(
    tables: [Option<Table<T>>; 2],
    [from, to]: [Shape; 2],
    values: &[T],
    output: &mut [T],
) -> Result<()> {
    match tables {
        [down @ Some(_), along @ Some(_)] if to[1] > 2 * from[1] => {
            let widened = [from[0], from[1], to[2], from[3]];
            let mut between = Buffer::new(widened.iter().product())?;
            blend([None, along], [from, widened], values, &mut between)?;
            blend([down, None], [widened, to], &between, output)
        }
        _ => blend(tables, [from, to], values, output),
    }
}

/// Each row of the output is mixed from rows of the input, and then along itself while it is cached.
fn blend<T: Real>(
    [down, along]: [Option<Table<T>>; 2],
    [[_, height, width, inner], [_, new_height, new_width, _]]: [Shape; 2],
    values: &[T],
    output: &mut [T],
) -> Result<()> {
    let (row_len, new_row_len) = (width * inner, new_width * inner);
    let rows_each = GRAIN.div_ceil(row_len.max(new_row_len));
    let scratch = if down.is_some() && along.is_some() { row_len } else { 0 };
    let task = |task: usize, rows: &mut [T], between: &mut [T]| {
        vectorize!(T, {
            let (mut next, mut rows) = (task * rows_each, rows);
            while !rows.is_empty() {
                let (image, place) = (next / new_height, next % new_height);
                let most = if along.is_some() { 1 } else { new_height - place };
                let count = most.min(rows.len() / new_row_len);
                let (results, rest) = rows.split_at_mut(count * new_row_len);
                let mut source = &values[image * height * row_len..];
                match down {
                    Some(down) if along.is_none() => down.mix_from(place, source, row_len, results),
                    Some(down) => {
                        down.mix(place, source, between);
                        source = between;
                    }
                    None => source = &source[place * row_len..],
                }
                if let Some(along) = along {
                    along.mix_from(0, source, inner, results);
                }
                (next, rows) = (next + count, rest);
            }
        });
    };
    threads::for_each_chunk_with_scratch(output, rows_each * new_row_len, scratch, task)
}
