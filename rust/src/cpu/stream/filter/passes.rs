//! Which taps of a filter meet which elements of its input.

use std::collections::BTreeMap;
use std::ops::Range;

/// An axis other than the channels. One that the weight lacks, such as the batch, has one tap.
#[derive(Clone, Copy)]
pub struct FilterAxis {
    pub kernel: usize,
    pub stride: usize,
    pub dilation: usize,
    /// What is added before the input, or if transposed taken from the start of the output.
    pub padding: usize,
    /// In a frame of the input and of the output.
    pub sizes: [usize; 2],
    pub strides: [usize; 2],
}

/// The axes of a filter's frames, in the order of the weight's.
pub struct Geometry {
    pub axes: Vec<FilterAxis>,
    /// Which of them goes from frame to frame, if any.
    pub time: Option<usize>,
    pub transposed: bool,
}

/// One position of the weight.
#[derive(Clone, Copy)]
pub struct Tap {
    /// The frame of the input that it meets in turn 0.
    pub frame: i64,
    /// Where in that frame, from the place of the input.
    pub offset: isize,
    pub index: usize,
}

/// The results that have the same taps. Each turn of a pass gives its places in one frame.
#[derive(Clone)]
pub struct Pass {
    /// The frame of the output in turn 0.
    pub phase: i64,
    /// In the order of their frames.
    pub taps: Vec<Tap>,
    /// Offsets in a frame of the input and of the output.
    pub places: Vec<[usize; 2]>,
}

impl FilterAxis {
    /// One along which positions stay apart.
    pub fn plain(size: usize, strides: [usize; 2]) -> Self {
        Self { kernel: 1, stride: 1, dilation: 1, padding: 0, sizes: [size; 2], strides }
    }

    /// The taps of a position of the output, each with the position of the input that it meets.
    fn taps(&self, position: usize, transposed: bool) -> impl Iterator<Item = (usize, i64)> {
        let [position, stride, dilation, padding] =
            [position, self.stride, self.dilation, self.padding].map(|size| size as i64);
        (0..self.kernel).filter_map(move |tap| {
            let reach = tap as i64 * dilation - padding;
            match transposed {
                false => Some((tap, position * stride + reach)),
                true => {
                    ((position - reach) % stride == 0).then(|| (tap, (position - reach) / stride))
                }
            }
        })
    }

    fn passes_along_time(&self, transposed: bool) -> Vec<Pass> {
        let pass = |phase: usize| {
            let tap = |(index, frame)| Tap { frame, offset: 0, index };
            let taps = self.taps(phase, transposed).map(tap).collect();
            Pass { phase: phase as i64, taps, places: vec![[0; 2]] }
        };
        (0..if transposed { self.stride } else { 1 }).map(pass).collect()
    }

    fn passes_within_frames(&self, transposed: bool) -> Vec<Pass> {
        let mut passes = BTreeMap::<Vec<usize>, Pass>::new();
        for position in 0..self.sizes[1] {
            let is_inside = |(_, at): &(usize, i64)| (0..self.sizes[0] as i64).contains(at);
            let met: Vec<_> = self.taps(position, transposed).filter(is_inside).collect();
            let anchor = met.first().map_or(0, |(_, at)| *at);
            let tap = |&(index, at): &(usize, i64)| Tap {
                frame: 0,
                offset: (at - anchor) as isize * self.strides[0] as isize,
                index,
            };
            let new = || Pass { phase: 0, taps: met.iter().map(tap).collect(), places: vec![] };
            let pass = passes.entry(met.iter().map(|(tap, _)| *tap).collect()).or_insert_with(new);
            pass.places.push([anchor as usize * self.strides[0], position * self.strides[1]]);
        }
        passes.into_values().collect()
    }
}

/// Rounds up. Most steps are 1, and a division takes as long as a small tile.
#[inline(always)]
pub fn steps(distance: i64, step: i64) -> i64 {
    if step == 1 { distance } else { -(-distance).div_euclid(step) }
}

impl Pass {
    /// The taps that meet these frames in turn 0, and for how many of the turns they stay the same.
    #[inline(always)]
    pub fn taps_within(&self, frames: Range<i64>, hop: i64, turns: i64) -> (&[Tap], i64) {
        let (Some(first), Some(last)) = (self.taps.first(), self.taps.last()) else {
            return (&[], turns);
        };
        if frames.start <= first.frame && last.frame + (turns - 1) * hop < frames.end {
            return (&self.taps, turns);
        }
        // How many taps come before an edge, and after how many turns the last of those reaches it.
        let [(start, enters), (end, leaves)] = [frames.start, frames.end].map(|edge| {
            let before = self.taps.partition_point(|tap| tap.frame < edge);
            (before, self.taps[..before].last().map_or(turns, |tap| steps(edge - tap.frame, hop)))
        });
        (&self.taps[start..end], turns.min(enters).min(leaves))
    }

    /// The pass over both its axes and those of `inner`, which have `kernel` taps.
    fn around(&self, inner: &Self, kernel: usize) -> Self {
        let tap = |a: &Tap, b: &Tap| Tap {
            frame: a.frame + b.frame,
            offset: a.offset + b.offset,
            index: a.index * kernel + b.index,
        };
        let mut taps = pairs(&self.taps, &inner.taps, tap);
        taps.sort_by_key(|tap| tap.frame);
        let places = pairs(&self.places, &inner.places, |a, b| [a[0] + b[0], a[1] + b[1]]);
        Self { phase: self.phase + inner.phase, taps, places }
    }
}

fn pairs<T>(outer: &[T], inner: &[T], join: impl Fn(&T, &T) -> T) -> Vec<T> {
    outer.iter().flat_map(|a| inner.iter().map(|b| join(a, b))).collect()
}

impl Geometry {
    /// That of a dense layer on rows that lie so far apart in the input and in the output.
    pub fn rows(count: usize, strides: [usize; 2]) -> Self {
        Self { axes: vec![FilterAxis::plain(count, strides)], time: None, transposed: false }
    }

    pub(super) fn hops(&self) -> [i64; 2] {
        let stride = self.time.map_or(1, |time| self.axes[time].stride as i64);
        if self.transposed { [1, stride] } else { [stride, 1] }
    }

    pub(super) fn passes(&self) -> Vec<Pass> {
        let taps = vec![Tap { frame: 0, offset: 0, index: 0 }];
        let mut passes = vec![Pass { phase: 0, taps, places: vec![[0; 2]] }];
        for (index, axis) in self.axes.iter().enumerate() {
            let own = match self.time == Some(index) {
                true => axis.passes_along_time(self.transposed),
                false => axis.passes_within_frames(self.transposed),
            };
            passes = pairs(&passes, &own, |outer, inner| outer.around(inner, axis.kernel));
        }
        passes
    }
}
