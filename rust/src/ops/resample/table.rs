//! Which input positions each output position reads, and with what weights.

use std::collections::VecDeque;

use parking_lot::Mutex;

use crate::base::{DType, Device, Element, PadMode, PerProcess, ResizeMode, Result, ensure, error};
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

type Recent = VecDeque<((Table, Form, Device), Vec<Array>)>;

/// On a GPU, making a table again would cost an upload for every call.
static RECENT: PerProcess<Mutex<Recent>> = PerProcess::new(Mutex::default);
const KEPT_TABLES: usize = 64;
/// A table is as long as its output, and recordings come in any length.
const KEPT_BYTES: usize = 32 << 20;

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

    /// Taps for each output.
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

    /// The position that each output copies, for a table without weights.
    pub fn sources(self, device: Device) -> Result<Tensor> {
        let make = || Ok(vec![upload(&self.taps()?.0, DType::I64, device)?]);
        Ok(self.remembered(Form::Sources, device, make)?.remove(0).into())
    }

    /// The starts, sources and weights of its matrix, or of that matrix's transpose.
    pub fn rows(self, transposed: bool, dtype: DType, device: Device) -> Result<[Array; 3]> {
        let make = || {
            let ((mut sources, mut weights), width) = (self.taps()?, self.width());
            if weights.is_empty() {
                weights = tabulate(sources.len(), |_| 1.0)?;
            }
            let starts;
            if transposed {
                let [old, _] = self.lengths();
                let mut order = tabulate(sources.len(), |tap| tap)?;
                order.sort_unstable_by_key(|&tap| (sources[tap], tap));
                let before = |input| order.partition_point(|&tap| sources[tap] < input as i64);
                starts = tabulate(old + 1, |input| before(input) as i64)?;
                weights = tabulate(order.len(), |index| weights[order[index]])?;
                sources = tabulate(order.len(), |index| (order[index] / width) as i64)?;
            } else {
                starts = tabulate(sources.len() / width + 1, |output| (output * width) as i64)?;
            }
            let [starts, sources] = [starts, sources].map(|all| upload(&all, DType::I64, device));
            Ok(vec![starts?, sources?, upload(&weights, dtype, device)?])
        };
        let arrays = self.remembered(Form::Rows { transposed, dtype }, device, make)?;
        Ok(std::array::from_fn(|index| arrays[index].clone()))
    }

    fn remembered(
        self,
        form: Form,
        device: Device,
        make: impl FnOnce() -> Result<Vec<Array>>,
    ) -> Result<Vec<Array>> {
        let key = (self, form, device);
        if let Some((_, arrays)) = RECENT.get().lock().iter().find(|(known, _)| *known == key) {
            return Ok(arrays.clone());
        }
        let arrays = make()?;
        let (mut recent, mut room) = (RECENT.get().lock(), KEPT_BYTES);
        recent.truncate(KEPT_TABLES - 1);
        recent.push_front((key, arrays.clone()));
        recent.retain(|(_, arrays)| {
            let bytes = arrays.iter().map(|array| array.storage().bytes()).sum();
            room.checked_sub(bytes).inspect(|&left| room = left).is_some()
        });
        Ok(arrays)
    }

    /// The source of each tap of each output, and its weight if there are several taps.
    fn taps(self) -> Result<(Vec<i64>, Vec<f64>)> {
        let (old, new, step, mode, align_corners) = match self {
            Self::Pad { size, side, mode } => return Ok((pad_sources(size, side, mode)?, vec![])),
            Self::Resize { old, new, step, mode, align_corners } => {
                (old, new, step, mode, align_corners)
            }
        };
        let (last, width) = (old as i64 - 1, self.width());
        let place = |output: usize| match align_corners {
            true => output as f64 * (last as f64 / (new - 1).max(1) as f64),
            false => (output as f64 + 0.5) * step - 0.5,
        };
        let weighted = |place: &dyn Fn(usize) -> f64, kernel: fn(f64) -> f64| {
            let offset = |tap: usize| (tap % width + 1) as f64 - (width / 2) as f64;
            let source = |tap| place(tap / width).floor() + offset(tap);
            let sources = tabulate(new * width, |tap| (source(tap) as i64).clamp(0, last))?;
            let weight = |tap| kernel((place(tap / width) - source(tap)).abs());
            Ok((sources, tabulate(new * width, weight)?))
        };
        match mode {
            ResizeMode::Linear => {
                weighted(&|output| place(output).clamp(0.0, last as f64), |distance| 1.0 - distance)
            }
            ResizeMode::Cubic => weighted(&place, cubic),
            // Counted exactly, since float32 cannot count the samples of long audio.
            _ if new.is_multiple_of(old) && step == old as f64 / new as f64 => {
                Ok((tabulate(new, |output| (output / (new / old)) as i64)?, vec![]))
            }
            // Rounded to float32 like PyTorch's, so that a tie picks the same pixel.
            _ => {
                let shift = if mode == ResizeMode::NearestExact { 0.5 } else { 0.0 };
                let place = |output| ((output as f64 + shift) * f64::from(step as f32)) as f32;
                Ok((tabulate(new, |output| (place(output) as i64).min(last))?, vec![]))
            }
        }
    }
}

fn cubic(distance: f64) -> f64 {
    match distance <= 1.0 {
        true => (1.25 * distance - 2.25) * distance.powi(2) + 1.0,
        false => -0.75 * (distance - 1.0) * (distance - 2.0).powi(2),
    }
}

/// Checks that an axis has the values to be padded with. Gives how many are left after cropping.
pub fn check_padding(size: usize, side: [isize; 2], mode: PadMode) -> Result<i128> {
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
    Ok(kept)
}

fn pad_sources(size: usize, side: [isize; 2], mode: PadMode) -> Result<Vec<i64>> {
    let kept = check_padding(size, side, mode)?;
    let (size, [before, after]) = (size as i128, side.map(|amount| amount as i128));
    // Circular padding wraps around what cropping leaves.
    let start = (-before).max(0);
    tabulate(usize::try_from(size + before + after).unwrap_or(usize::MAX), |output| {
        let place = output as i128 - before;
        let source = match mode {
            PadMode::Reflect => size - 1 - (size - 1 - place.abs()).abs(),
            PadMode::Circular => start + (place - start).rem_euclid(kept),
            _ => place,
        };
        source.clamp(0, size - 1) as i64
    })
}

fn tabulate<T>(len: usize, entry: impl Fn(usize) -> T) -> Result<Vec<T>> {
    let mut values = Vec::new();
    values.try_reserve_exact(len).map_err(|_| error!(Memory, "cannot allocate {len} elements"))?;
    values.extend((0..len).map(entry));
    Ok(values)
}

fn upload<T: Element>(values: &[T], dtype: DType, device: Device) -> Result<Array> {
    Ok(Tensor::from_slice(values, &[values.len()])?.to_dtype(dtype)?.to_device(device)?.array())
}
