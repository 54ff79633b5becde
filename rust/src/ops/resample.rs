//! Padding from the input, and resizing. Each output position reads a few input positions that
//! depend on sizes alone, so these ops are index tables, applied one axis at a time.

use std::collections::VecDeque;

use parking_lot::Mutex;

use super::{check, pointwise};
use crate::backend::Pointwise;
use crate::base::{
    DType, Device, Layout, PadMode, PerProcess, ResizeMode, ResizeOptions, Result, Scalar, Tuple,
    bail, ensure, error,
};
use crate::tensor::{Instruction, Size, Tensor, trace};

impl Tensor {
    /// Like [`pad`](Self::pad), with values of the input itself; `Constant` pads with zeros.
    pub fn pad_with(&self, sides: &[[isize; 2]], mode: PadMode) -> Result<Self> {
        if mode == PadMode::Constant {
            return self.pad(sides, 0);
        }
        let describe = || {
            let sides = sides.iter().map(|side| side.map(|n| Size::Fixed(n as i64))).collect();
            Instruction::Pad { sides, mode, value: Scalar::Int(0).into() }
        };
        trace::as_one(describe, &[Some(self)], || {
            let (shape, mut output) = (self.shape(), self.clone());
            for (axis, &side) in (-(sides.len() as isize)..).zip(sides) {
                let size = shape[check::axis("pad", axis, shape.len())?];
                if side != [0; 2] {
                    let taps = Table::Pad { size, side, mode }.on(self)?;
                    output = output.index_select(axis, &taps[0].0)?;
                }
            }
            if output.is(self) { self.duplicate() } else { Ok(output) }
        })
    }

    /// Resizes the axes after the first two to `sizes`, or else by `options.scales`.
    pub fn resize(&self, sizes: Option<&[usize]>, options: &ResizeOptions) -> Result<Self> {
        let describe =
            || Instruction::Resize { sizes: sizes.map(Size::each), options: options.clone() };
        trace::as_one(describe, &[Some(self)], || match options.mode {
            ResizeMode::Linear | ResizeMode::Cubic => {
                self.in_widened(|x| x.resized(sizes, options))
            }
            _ => self.resized(sizes, options),
        })
    }

    fn resized(&self, sizes: Option<&[usize]>, options: &ResizeOptions) -> Result<Self> {
        let (shape, &ResizeOptions { mode, align_corners, .. }) = (self.shape(), options);
        let old = shape.get(2..).unwrap_or_default();
        let new: Vec<usize> = match (sizes, &options.scales) {
            (Some(sizes), None) if sizes.len() == old.len() => sizes.to_vec(),
            (None, Some(scales)) if scales.len() == old.len() => old
                .iter()
                .zip(scales)
                .map(|(&size, scale)| (size as f64 * scale) as usize)
                .collect(),
            _ => bail!(Value, "interpolate: give a size or a factor for each of {}", Tuple(old)),
        };
        ensure!(
            !old.contains(&0) && !new.contains(&0),
            Value,
            "interpolate: cannot resize {} to {}; sizes must be positive",
            Tuple(old),
            Tuple(&new)
        );
        Layout::check_size(&new)?;
        let blends = matches!(mode, ResizeMode::Linear | ResizeMode::Cubic);
        if blends {
            check::float("interpolate", &self.array())?;
        }
        let mut output = self.clone();
        for (index, (&old, &new)) in old.iter().zip(&new).enumerate().rev() {
            let scales = options.scales.as_ref().filter(|_| !options.recompute);
            let step = scales.map_or(old as f64 / new as f64, |scales| 1.0 / scales[index]);
            if new != old || (step != 1.0 && mode != ResizeMode::Linear) {
                let taps = Table::Resize { old, new, step, mode, align_corners }.on(self)?;
                output = output.blend(2 + index, &taps)?;
            }
        }
        if output.is(self) { self.duplicate() } else { Ok(output) }
    }

    fn blend(&self, axis: usize, taps: &[Tap]) -> Result<Self> {
        let mut column = vec![1; self.rank() - axis];
        column[0] = -1;
        let mut total: Option<Self> = None;
        for (sources, weights) in taps {
            let values = self.index_select(axis as isize, sources)?;
            let Some(weights) = weights else { return Ok(values) };
            let weights = weights.reshape(&column)?;
            total = Some(match &total {
                None => values.mul(&weights)?,
                Some(total) => pointwise(
                    Pointwise::Addcmul,
                    &[total.into(), (&values).into(), (&weights).into(), 1.into()],
                )?,
            });
        }
        Ok(total.expect("a table has taps"))
    }
}

/// The input position that each output reads and, if there are several taps, its weight.
type Tap = (Tensor, Option<Tensor>);

#[derive(Clone, Copy, PartialEq)]
enum Table {
    Pad { size: usize, side: [isize; 2], mode: PadMode },
    Resize { old: usize, new: usize, step: f64, mode: ResizeMode, align_corners: bool },
}

type Recent = VecDeque<((Table, DType, Device), Vec<Tap>)>;

/// On a GPU, making a table again would cost an upload for every call.
static RECENT: PerProcess<Mutex<Recent>> = PerProcess::new(Mutex::default);
const KEPT_TABLES: usize = 64;
/// A table is as long as its output, and recordings come in any length.
const KEPT_BYTES: usize = 32 << 20;

fn bytes_of(taps: &[Tap]) -> usize {
    let tensors = taps.iter().flat_map(|(sources, weights)| [Some(sources), weights.as_ref()]);
    tensors.flatten().map(|tensor| tensor.numel() * tensor.dtype().size()).sum()
}

impl Table {
    /// Its taps, for inputs of this dtype on this device.
    fn on(self, input: &Tensor) -> Result<Vec<Tap>> {
        let key @ (_, dtype, device) = (self, input.dtype(), input.device());
        if let Some((_, taps)) = RECENT.get().lock().iter().find(|(known, _)| *known == key) {
            return Ok(taps.clone());
        }
        let moved = |(sources, weights): Tap| {
            let weights = weights.map(|weights| weights.to(dtype, device)).transpose()?;
            Ok((sources.to_device(device)?, weights))
        };
        let taps = self.taps()?.into_iter().map(moved).collect::<Result<Vec<_>>>()?;
        let (mut recent, mut room) = (RECENT.get().lock(), KEPT_BYTES);
        recent.truncate(KEPT_TABLES - 1);
        recent.push_front((key, taps.clone()));
        recent.retain(|(_, taps)| {
            room.checked_sub(bytes_of(taps)).inspect(|&left| room = left).is_some()
        });
        Ok(taps)
    }

    fn taps(self) -> Result<Vec<Tap>> {
        let (old, new, step, mode, align_corners) = match self {
            Self::Pad { size, side, mode } => {
                return Ok(vec![(pad_sources(size, side, mode)?, None)]);
            }
            Self::Resize { old, new, step, mode, align_corners } => {
                (old, new, step, mode, align_corners)
            }
        };
        let last = old as i64 - 1;
        let place = |output: usize| match align_corners {
            true => output as f64 * (last as f64 / (new - 1).max(1) as f64),
            false => (output as f64 + 0.5) * step - 0.5,
        };
        let tap = |offset: f64, place: &dyn Fn(usize) -> f64, kernel: fn(f64) -> f64| {
            let source = |output| place(output).floor() + offset;
            let sources = tabulate(new, |output| (source(output) as i64).clamp(0, last))?;
            Ok((sources, Some(tabulate(new, |o| kernel((place(o) - source(o)).abs()))?)))
        };
        match mode {
            ResizeMode::Linear => {
                let inside = |output| place(output).clamp(0.0, last as f64);
                [0.0, 1.0].iter().map(|&offset| tap(offset, &inside, |d| 1.0 - d)).collect()
            }
            ResizeMode::Cubic => {
                [-1.0, 0.0, 1.0, 2.0].iter().map(|&offset| tap(offset, &place, cubic)).collect()
            }
            // Counted exactly, since float32 cannot count the samples of long audio.
            _ if new.is_multiple_of(old) && step == old as f64 / new as f64 => {
                Ok(vec![(tabulate(new, |output| (output / (new / old)) as i64)?, None)])
            }
            // Rounded to float32 like PyTorch's, so that a tie picks the same pixel.
            _ => {
                let shift = if mode == ResizeMode::NearestExact { 0.5 } else { 0.0 };
                let place = |output| ((output as f64 + shift) * f64::from(step as f32)) as f32;
                Ok(vec![(tabulate(new, |output| (place(output) as i64).min(last))?, None)])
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

fn pad_sources(size: usize, side: [isize; 2], mode: PadMode) -> Result<Tensor> {
    let (size, [before, after]) = (size as i128, side.map(|amount| amount as i128));
    // Circular padding wraps around what cropping leaves.
    let (start, kept) = ((-before).max(0), size + before.min(0) + after.min(0));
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

fn tabulate<T: crate::base::Element>(len: usize, entry: impl Fn(usize) -> T) -> Result<Tensor> {
    let mut values = Vec::new();
    values.try_reserve_exact(len).map_err(|_| error!(Memory, "cannot allocate {len} elements"))?;
    values.extend((0..len).map(entry));
    Tensor::from_slice(&values, &[len])
}
