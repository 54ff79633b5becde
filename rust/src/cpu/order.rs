//! Kernels that go along one axis in order: the position of an extreme, running sums and sorting.

use super::Cpu;
use super::host::{dense_mut, span};
use super::memory::Buffer;
use super::number::{Number, with_number};
use super::threads::{self, GRAIN};
use crate::backend::{Axes, Axis, View, ViewMut};
use crate::base::{DType, Result};

impl Cpu {
    /// The `I64` position of the first NaN along `axis`, or else of the first largest or smallest
    /// element. The dense output has size 1 on that axis. Any dtype and input strides.
    pub fn arg_extreme(
        &self,
        largest: bool,
        input: View,
        axis: usize,
        output: ViewMut,
    ) -> Result<()> {
        let (len, step) = (input.shape()[axis], input.strides()[axis]);
        let axes = Axes::merged(output.shape().iter().enumerate().map(|(index, &size)| Axis {
            size,
            strides: [output.strides()[index], input.strides()[index]],
        }));
        let search = with_number!(input.dtype(), T => {
            if largest { first_extreme::<T, true> } else { first_extreme::<T, false> }
        });
        let per_task = GRAIN.div_ceil(4 * len);
        threads::for_each_chunk(dense_mut::<i64>(output), per_task, |task, positions| {
            let first = task * per_task;
            axes.for_each_run(first..first + positions.len(), |[place, start], run| {
                let positions = &mut positions[place - first..][..run.size];
                let along = Axis { size: len, strides: [step] };
                search(&input, start, run.strides[1], along, positions);
            });
        });
        Ok(())
    }

    /// Running sums along the last axis of contiguous views: `I64` or floats.
    pub fn cumsum(&self, input: View, output: ViewMut) -> Result<()> {
        match input.dtype() {
            DType::F32 => running_sums::<f32, f64>(input, output),
            DType::F64 => running_sums::<f64, f64>(input, output),
            _ => running_sums::<i64, i64>(input, output),
        }
        Ok(())
    }

    /// The `I64` positions that stably sort the last axis of a contiguous view of any dtype, into
    /// a contiguous output. NaN counts as the largest value. Past the `first` of each row, the
    /// positions may come in any order.
    pub fn arg_sort(
        &self,
        descending: bool,
        first: usize,
        input: View,
        output: ViewMut,
    ) -> Result<()> {
        let len = row_len(&input);
        let mut keys = Buffer::<i64>::new(input.numel())?;
        threads::for_each_rows(&mut keys, 1, |start, keys| {
            with_number!(input.dtype(), T => {
                for (key, &value) in keys.iter_mut().zip(&span::<T>(&input)[start..]) {
                    *key = if descending { !sort_key(value) } else { sort_key(value) };
                }
            });
        });
        threads::for_each_rows(dense_mut::<i64>(output), len, |start, positions| {
            for (positions, keys) in positions.chunks_mut(len).zip(keys[start..].chunks(len)) {
                let key = |&position: &i64| (keys[position as usize], position);
                positions.iter_mut().zip(0..).for_each(|(position, index)| *position = index);
                if first < len {
                    positions.select_nth_unstable_by_key(first, key);
                }
                positions[..first.min(len)].sort_unstable_by_key(key);
            }
        });
        Ok(())
    }
}

/// Searches lines that lie `gap` apart from `start` on.
fn first_extreme<T: Number, const LARGEST: bool>(
    input: &View,
    start: usize,
    gap: usize,
    line: Axis<1>,
    positions: &mut [i64],
) {
    let values = span::<T>(input);
    for (index, position) in positions.iter_mut().enumerate() {
        let values = &values[start + index * gap..];
        let (mut best, mut found) = (values[0], 0);
        for at in 1..line.size {
            let value = values[at * line.strides[0]];
            let loses = if LARGEST { value <= best } else { value >= best };
            (best, found) =
                std::hint::select_unpredictable(loses | best.is_nan(), (best, found), (value, at));
        }
        *position = found as i64;
    }
}

fn running_sums<T: Number, Total: Number>(input: View, output: ViewMut) {
    let (len, values) = (row_len(&input), span::<T>(&input));
    threads::for_each_rows(dense_mut::<T>(output), len, |start, sums| {
        for (sums, values) in sums.chunks_mut(len).zip(values[start..].chunks(len)) {
            let mut total = Total::ZERO;
            for (sum, value) in sums.iter_mut().zip(values) {
                total = total.plus(value.cast());
                *sum = total.cast();
            }
        }
    });
}

/// An integer that sorts as the value does, with both zeros equal and NaN last.
pub(super) fn sort_key<T: Number>(value: T) -> i64 {
    if !T::DTYPE.is_float() {
        return value.cast();
    }
    let magnitude = value.cast::<f64>().abs().to_bits() as i64;
    let signed = std::hint::select_unpredictable(value < T::ZERO, -magnitude, magnitude);
    if value.is_nan() { i64::MAX } else { signed }
}

fn row_len(view: &View) -> usize {
    view.shape().last().copied().unwrap_or(1)
}
