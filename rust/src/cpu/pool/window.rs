//! Which inputs each window reads, and which windows read each input.

use std::ops::Range;

use crate::backend::Divisor;
use crate::base::{ParamsPool, PoolAxis, Result, tabulate};

/// A position in a batch of images.
#[derive(Clone, Copy)]
pub struct Pixel {
    pub image: usize,
    pub row: usize,
    pub column: usize,
}

/// A window along one axis.
#[derive(Clone, Copy)]
pub struct Window {
    /// The position and the number of its first tap inside the input.
    pub start: usize,
    pub first_tap: usize,
    /// The taps inside the input.
    pub len: usize,
    /// This axis's factor of an average's divisor.
    pub divisor: f64,
}

impl Window {
    /// A fixed divisor counts along the first axis alone.
    #[inline(always)]
    fn new(axis: &PoolAxis, index: usize, divisor: Divisor, is_first: bool) -> Self {
        let (taps, start) = axis.window(index);
        let divisor = match divisor {
            Divisor::Inside => taps.len() as f64,
            Divisor::Padded => axis.padded_len(index) as f64,
            Divisor::Fixed(divisor) if is_first => divisor as f64,
            Divisor::Fixed(_) => 1.0,
        };
        Self { start, first_tap: taps.start, len: taps.len(), divisor }
    }

    #[inline(always)]
    pub fn of(at: Pixel, [down, along]: &[PoolAxis; 2], divisor: Divisor) -> [Self; 2] {
        [Self::new(down, at.row, divisor, true), Self::new(along, at.column, divisor, false)]
    }
}

/// The rows, then the columns, of something known for each position.
pub type Tables<T> = [Vec<T>; 2];

pub fn windows(params: &ParamsPool, divisor: Divisor) -> Result<Tables<Window>> {
    let along = |axis: PoolAxis, is_first: bool| {
        tabulate(axis.output, |index| Window::new(&axis, index, divisor, is_first))
    };
    Ok([along(params.axes[0], true)?, along(params.axes[1], false)?])
}

/// For each input position, the windows whose first and last taps lie on either side of it.
pub fn covers(params: &ParamsPool) -> Result<Tables<Range<usize>>> {
    let along = |axis: PoolAxis| tabulate(axis.input, |position| axis.covering(position));
    Ok([along(params.axes[0])?, along(params.axes[1])?])
}

/// Columns in which pixels that lie `period` apart read alike, apart from a shift.
pub struct Regular {
    pub columns: Range<usize>,
    pub period: usize,
}

impl Regular {
    /// The windows that have all their taps inside the input.
    pub fn outputs(axis: &PoolAxis) -> Self {
        let Some(stride) = axis.stride else { return Self { columns: 0..0, period: 1 } };
        let starts = (axis.input + axis.padding).saturating_sub((axis.kernel - 1) * axis.dilation);
        let columns = axis.padding.div_ceil(stride)..starts.div_ceil(stride).min(axis.output);
        Self { columns, period: 1 }
    }

    /// The positions that only whole windows cover, and as many of those as in an endless row.
    pub fn inputs(axis: &PoolAxis) -> Self {
        let (whole, period) = (Self::outputs(axis).columns, axis.stride.unwrap_or(1));
        let span = (axis.kernel - 1) * axis.dilation + 1;
        let start = (whole.start * period + span).saturating_sub(period + axis.padding);
        let end = (whole.end * period).saturating_sub(axis.padding).min(axis.input);
        Self { columns: start..end, period }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cpu::testing::Random;

    /// The kernels read without checks on the strength of this.
    #[test]
    fn regular_columns_read_alike_and_inside_the_images() {
        let (mut random, mut pairs) = (Random(3), 0);
        for _ in 0..20_000 {
            let [input, kernel, stride, dilation] =
                [30, 6, 5, 3].map(|most| random.between(1, most));
            let (padding, overhang) =
                (random.between(0, kernel / 2), random.pick(&[0, stride - 1]));
            let span = (kernel - 1) * dilation + 1;
            let Some(room) = (input + 2 * padding + overhang).checked_sub(span) else { continue };
            let output = (room / stride + 1).min((input + padding).div_ceil(stride));
            let axis = PoolAxis { input, output, kernel, stride: Some(stride), dilation, padding };
            let is_whole = |&index: &usize| axis.window(index).0 == (0..kernel);
            let whole = Regular::outputs(&axis).columns;
            assert!((0..output).filter(is_whole).eq(whole.clone()), "{axis:?}");

            let Regular { columns, period } = Regular::inputs(&axis);
            for (position, next) in columns.clone().zip(columns.skip(period)) {
                let shifted = axis.covering(position).map(|index| index + 1);
                assert!(shifted.eq(axis.covering(next)), "{axis:?} at {position}");
                let mut both = axis.covering(position).chain(axis.covering(next));
                assert!(both.all(|index| whole.contains(&index)), "{axis:?} at {position}");
                pairs += 1;
            }
        }
        assert!(pairs > 50_000, "{pairs}");
    }
}
