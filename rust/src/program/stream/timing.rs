//! Which frames of a signal can be computed from which frames of others. Nothing here touches data.
//!
//! The *length* of a signal is the one that it would have if the input ended now. That only grows,
//! so a frame before it, whose sources are there, is one that the offline model computes too.
//! While the input is still too short, lengths may be negative.

use crate::base::Result;
use crate::tensor::Size;

/// In a `Size` here, `Dim(i, _)` is the length of signal `i`.
pub enum Timing {
    /// An input, which has this many frames for each tick of the stream.
    Input(i64),
    /// One frame that holds for all times: a control, what follows from controls alone, or a state.
    Held,
    /// Each frame comes from the same frame of each source.
    Aligned,
    /// It has no source, and this length.
    Filled(Size),
    /// Negative amounts crop. The edges are made from `margin` frames at each end of the source.
    Pad {
        before: i64,
        after: Size,
        margin: [i64; 2],
    },
    Slice {
        start: i64,
        stop: Size,
        step: i64,
    },
    /// Frame `j` reads `span` frames from `j * stride - padding[0]` on.
    Window {
        span: i64,
        stride: i64,
        padding: [i64; 2],
    },
    /// Source frame `i` adds to `span` frames from `i * stride - crop[0]` on.
    Spread {
        span: i64,
        stride: i64,
        crop: [i64; 2],
    },
}

/// The value of a size in terms of lengths.
pub fn whole(size: &Size, lengths: &[i64]) -> Result<i64> {
    Ok(size.evaluate(&|signal, _| lengths[signal])?.to_i64())
}

/// Most strides are 1, and a division takes as long as the rest of a signal's timing.
#[inline(always)]
fn div_floor(a: i64, b: i64) -> i64 {
    if b == 1 { a } else { a.div_euclid(b) }
}

#[inline(always)]
fn div_ceil(a: i64, b: i64) -> i64 {
    -div_floor(-a, b)
}

impl Timing {
    /// Its length, from that of its source, or for an input the ticks, and those of earlier
    /// signals.
    #[inline(always)]
    pub fn length(&self, source: i64, lengths: &[i64]) -> Result<i64> {
        let eval = |size: &Size| whole(size, lengths);
        Ok(match *self {
            Self::Input(frames) => source.saturating_mul(frames),
            Self::Held => 1,
            Self::Aligned => source,
            Self::Filled(ref length) => eval(length)?,
            Self::Pad { before, ref after, .. } => (before + source).saturating_add(eval(after)?),
            Self::Slice { start, ref stop, step } => {
                div_ceil(eval(stop)?.min(source) - start, step).max(0)
            }
            Self::Window { span, stride, padding } => {
                div_floor(source.saturating_add(padding[0] + padding[1] - span), stride) + 1
            }
            Self::Spread { span, stride, crop } => {
                (source - 1).saturating_mul(stride).saturating_add(span - crop[0] - crop[1])
            }
        })
    }

    /// How many of its frames are settled by this many of its source, whatever follows them.
    #[inline(always)]
    pub fn ready(&self, sources: i64, length: i64) -> i64 {
        let settled = match *self {
            Self::Input(_) | Self::Held | Self::Filled(_) => length,
            Self::Aligned => sources,
            Self::Pad { margin, .. } if sources < margin[0] => 0,
            Self::Pad { before, .. } => before.saturating_add(sources),
            Self::Spread { .. } if sources == 0 => 0,
            Self::Slice { start, step, .. } => div_ceil(sources - start, step),
            Self::Window { span, stride, padding } => {
                div_floor(sources.saturating_add(padding[0] - span), stride) + 1
            }
            Self::Spread { stride, crop, .. } => sources.saturating_mul(stride) - crop[0],
        };
        settled.min(length).max(0)
    }

    /// The first and the last source frame that a frame reads, away from the edges.
    #[inline(always)]
    pub fn sources(&self, frame: i64) -> [i64; 2] {
        match *self {
            Self::Input(_) | Self::Held | Self::Aligned | Self::Filled(_) => [frame; 2],
            Self::Pad { before, .. } => [frame - before; 2],
            Self::Slice { start, step, .. } => [start + frame * step; 2],
            Self::Window { span, stride, padding } => {
                [0, span - 1].map(|tap| frame * stride - padding[0] + tap)
            }
            Self::Spread { span, stride, crop } => {
                let last = div_floor(frame + crop[0], stride);
                [div_ceil(frame + crop[0] - span + 1, stride).min(last), last]
            }
        }
    }

    /// The first frame of a source with `present` frames that is needed once `done` are computed.
    #[inline(always)]
    pub fn needs_from(&self, done: i64, present: i64) -> i64 {
        let at_the_end = match *self {
            Self::Pad { margin, .. } => margin[1],
            Self::Spread { .. } => 1,
            _ => 0,
        };
        self.sources(done)[0].min(present - at_the_end).max(0)
    }

    /// Whether it goes on reading a frame of its source after the first use.
    pub fn looks_back(&self) -> bool {
        match *self {
            Self::Pad { margin, .. } => margin != [0; 2],
            Self::Window { span, .. } => span > 1,
            _ => matches!(self, Self::Spread { .. }),
        }
    }

    /// How many frames of its source pass in how many of its own.
    pub fn rate(&self) -> [i64; 2] {
        match *self {
            Self::Window { stride, .. } | Self::Slice { step: stride, .. } => [stride, 1],
            Self::Spread { stride, .. } | Self::Input(stride) => [1, stride],
            _ => [1, 1],
        }
    }
}
