//! Which input positions each output position reads, and with what weights.

use std::ops::Range;
use std::sync::Arc;

use crate::base::{
    DType, Device, Element, PadMode, RECENT_BYTES, Recent, ResizeMode, Result, ensure, tabulate,
};
use crate::storage::Array;
use crate::tensor::Tensor;

#[derive(Clone, Copy, PartialEq)]
pub enum Table {
    Pad { size: usize, side: [isize; 2], mode: PadMode },
    Resize { old: usize, new: usize, step: f64, mode: ResizeMode, align_corners: bool },
}

#[derive(Clone, Copy, PartialEq)]
enum Form {
    Sources,
    Rows { transposed: bool, dtype: DType },
}

/// Where each row of a sparse matrix starts, and the column and weight of each entry.
type Rows = (Vec<i64>, Vec<(usize, f64)>);

/// On a GPU, making a table again would cost an upload for every call.
static RECENT: Recent<(Table, Form, Device), Arc<[Array]>> = Recent::new();

impl Table {
    /// The lengths of the input and of the output.
    pub fn lengths(self) -> [usize; 2] {
        match self {
            Self::Pad { size, side, .. } => {
                [size, size.wrapping_add_signed(side[0]).wrapping_add_signed(side[1])]
            }
            Self::Resize { old, new, .. } => [old, new],
        }
    }

    /// Taps for each output, which is a power of two.
    fn width(self) -> usize {
        match self {
            Self::Resize { mode: ResizeMode::Linear, .. } => 2,
            Self::Resize { mode: ResizeMode::Cubic, .. } => 4,
            _ => 1,
        }
    }

    pub fn has_weights(self) -> bool {
        self.width() > 1
    }

    /// Whether it only repeats each input, the same number of times.
    pub fn repeats(self) -> bool {
        let Self::Resize { old, new, step, .. } = self else { return false };
        !self.has_weights() && new.is_multiple_of(old) && step == old as f64 / new as f64
    }

    /// The first and the end of some rows of its matrix, or of that matrix's transpose, that only
    /// copy neighbouring positions.
    pub fn copies(self, transposed: bool) -> [usize; 2] {
        let Self::Pad { side, .. } = self else { return [0; 2] };
        let [added, cropped] =
            [1, -1].map(|sign| side.map(|amount| (sign * amount).max(0) as usize));
        // The new values come from this near to either end of what is kept.
        let reach = added[0].max(added[1]) + 1;
        let [before, after] = if transposed { cropped.map(|amount| amount + reach) } else { added };
        let end = self.lengths()[usize::from(!transposed)].saturating_sub(after);
        [before.min(end), end]
    }

    /// Whether its rows are too many to keep, and can be made a part at a time.
    pub fn is_long(self) -> bool {
        matches!(self, Self::Resize { old, new, .. } if old.max(new) > RECENT_BYTES / 128)
    }

    /// The position that each output copies, for a table without weights.
    pub fn sources(self, device: Device) -> Result<Tensor> {
        let make = || {
            let sources = tabulate(self.lengths()[1], |output| self.tap(output, 0).0 as i64)?;
            Ok(vec![upload(&sources, DType::I64, device)?])
        };
        Ok(self.remembered(Form::Sources, device, make)?[0].clone().into())
    }

    /// The starts, sources and weights of some rows of its matrix, or of that matrix's transpose.
    pub fn rows(
        self,
        rows: Range<usize>,
        transposed: bool,
        dtype: DType,
        device: Device,
    ) -> Result<[Array; 3]> {
        let make = || {
            let (starts, taps) = match transposed {
                true => self.readers(&rows)?,
                false => self.taps(&rows)?,
            };
            let sources = tabulate(taps.len(), |tap| taps[tap].0 as i64)?;
            let weights = tabulate(taps.len(), |tap| taps[tap].1)?;
            let [starts, sources] = [starts, sources].map(|all| upload(&all, DType::I64, device));
            Ok(vec![starts?, sources?, upload(&weights, dtype, device)?])
        };
        let arrays = match rows.len() == self.lengths()[usize::from(!transposed)] {
            true => self.remembered(Form::Rows { transposed, dtype }, device, make)?,
            false => make()?.into(),
        };
        Ok(std::array::from_fn(|index| arrays[index].clone()))
    }

    fn taps(self, outputs: &Range<usize>) -> Result<Rows> {
        let width = self.width();
        let tap = |tap: usize| self.tap(outputs.start + (tap >> width.ilog2()), tap & (width - 1));
        let starts = tabulate(outputs.len() + 1, |output| (output * width) as i64)?;
        Ok((starts, tabulate(outputs.len() * width, tap)?))
    }

    /// For each of `inputs`, the outputs that read it, in order.
    fn readers(self, inputs: &Range<usize>) -> Result<Rows> {
        let ([old, new], width) = (self.lengths(), self.width());
        // Only a long table is taken in parts, and its sources never go back.
        let first_to_reach = |input, tap| {
            let mut range = 0..new;
            while !range.is_empty() {
                let middle = range.start.midpoint(range.end);
                let reaches = self.tap(middle, tap).0 >= input;
                range = if reaches { range.start..middle } else { middle + 1..range.end };
            }
            range.start
        };
        let outputs = match inputs.len() == old {
            true => 0..new,
            false => first_to_reach(inputs.start, width - 1)..first_to_reach(inputs.end, 0),
        };
        let (_, taps) = self.taps(&outputs)?;
        let inside = || taps.iter().enumerate().filter(|(_, (source, _))| inputs.contains(source));
        let mut starts = tabulate(inputs.len() + 1, |_| 0)?;
        inside().for_each(|(_, (source, _))| starts[source - inputs.start] += 1);
        (1..starts.len()).for_each(|input| starts[input] += starts[input - 1]);
        let mut readers = tabulate(starts[inputs.len()] as usize, |_| (0, 0.0))?;
        for (tap, &(source, weight)) in inside().rev() {
            let start = &mut starts[source - inputs.start];
            *start -= 1;
            readers[*start as usize] = (outputs.start + (tap >> width.ilog2()), weight);
        }
        Ok((starts, readers))
    }

    fn remembered(
        self,
        form: Form,
        device: Device,
        make: impl FnOnce() -> Result<Vec<Array>>,
    ) -> Result<Arc<[Array]>> {
        RECENT.get_or_make((self, form, device), || {
            let arrays = make()?;
            let bytes = arrays.iter().map(|array| array.storage().bytes()).sum();
            Ok((arrays.into(), bytes))
        })
    }

    /// The source and the weight of one of an output's taps.
    #[inline(always)]
    fn tap(self, output: usize, tap: usize) -> (usize, f64) {
        let (old, new, step, mode, align_corners) = match self {
            Self::Pad { size, side, mode } => return (pad_source(size, side, mode, output), 1.0),
            Self::Resize { old, new, step, mode, align_corners } => {
                (old, new, step, mode, align_corners)
            }
        };
        let (last, at) = (old as i64 - 1, output as i64 as f64);
        let place = match align_corners {
            true => at * (last as f64 / (new - 1).max(1) as f64),
            false => (at + 0.5) * step - 0.5,
        };
        // A cast rounds down a place above 0, and `floor` would be a call.
        let (source, weight) = match mode {
            ResizeMode::Linear => {
                let place = place.clamp(0.0, last as f64);
                let source = place as i64 + tap as i64;
                (source, 1.0 - (place - source as f64).abs())
            }
            ResizeMode::Cubic => {
                let source = place as i64 - i64::from(place < 0.0) + tap as i64 - 1;
                (source, cubic((place - source as f64).abs()))
            }
            // Counted exactly, since float32 cannot count the samples of long audio.
            _ if self.repeats() => ((output / (new / old)) as i64, 1.0),
            // Rounded to float32 like PyTorch's, so that a tie picks the same pixel.
            _ => {
                let shift = if mode == ResizeMode::NearestExact { 0.5 } else { 0.0 };
                (((at + shift) * f64::from(step as f32)) as f32 as i64, 1.0)
            }
        };
        (source.clamp(0, last) as usize, weight)
    }
}

fn cubic(distance: f64) -> f64 {
    match distance <= 1.0 {
        true => (1.25 * distance - 2.25) * distance.powi(2) + 1.0,
        false => -0.75 * (distance - 1.0) * (distance - 2.0).powi(2),
    }
}

/// Checks that an axis has the values to be padded with.
pub fn check_padding(size: usize, side: [isize; 2], mode: PadMode) -> Result<()> {
    let (size, [before, after]) = (size as i128, side.map(|amount| amount as i128));
    let kept = size + before.min(0) + after.min(0);
    let (name, most) = match mode {
        PadMode::Reflect => ("reflect", Some(size - 1)),
        PadMode::Circular => ("circular", Some(kept)),
        _ => ("replicate", None),
    };
    ensure!(
        size > 0 && size + before + after > 0 && most.is_none_or(|most| before.max(after) <= most),
        Value,
        "pad: cannot {name}-pad a dimension of size {size} by ({before}, {after}); it must have \
         values to pad from and to keep{}",
        most.map_or(String::new(), |most| format!(", by at most {} a side", most.max(0)))
    );
    Ok(())
}

fn pad_source(size: usize, side: [isize; 2], mode: PadMode, output: usize) -> usize {
    let (size, [before, after]) = (size as i128, side.map(|amount| amount as i128));
    // Circular padding wraps around what cropping leaves.
    let (start, kept) = ((-before).max(0), size + before.min(0) + after.min(0));
    let place = output as i128 - before;
    let source = match mode {
        PadMode::Reflect => size - 1 - (size - 1 - place.abs()).abs(),
        PadMode::Circular => start + (place - start).rem_euclid(kept),
        _ => place,
    };
    source.clamp(0, size - 1) as usize
}

fn upload<T: Element>(values: &[T], dtype: DType, device: Device) -> Result<Array> {
    Ok(Tensor::from_slice(values, &[values.len()])?.to_dtype(dtype)?.to_device(device)?.array())
}
