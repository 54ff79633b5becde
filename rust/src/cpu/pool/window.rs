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
