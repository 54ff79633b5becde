//! Padding from the input, and resizing. Each output position reads a few input positions that
//! depend on sizes alone, so these ops are a table for each axis.

mod blend;
mod table;

use self::blend::resample;
use self::table::Table;
use super::check;
use crate::base::{
    Layout, PadMode, ResizeMode, ResizeOptions, Result, Scalar, Tuple, bail, ensure,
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
            let shape = self.shape();
            let table = |(axis, &side): (isize, &[isize; 2])| {
                let size = shape[check::axis("pad", axis, shape.len())?];
                Ok((side != [0; 2]).then_some(Table::Pad { size, side, mode }))
            };
            let tables = (-(sides.len() as isize)..).zip(sides).map(table);
            resample("pad", self, &tables.collect::<Result<Vec<_>>>()?)
        })
    }

    /// Resizes the axes after the first two to `sizes`, or else by `options.scales`.
    pub fn resize(&self, sizes: Option<&[usize]>, options: &ResizeOptions) -> Result<Self> {
        let describe =
            || Instruction::Resize { sizes: sizes.map(Size::each), options: options.clone() };
        trace::as_one(describe, &[Some(self)], || self.resized(sizes, options))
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
        let table = |(index, (&old, &new)): (usize, (&usize, &usize))| {
            let scales = options.scales.as_ref().filter(|_| !options.recompute);
            let step = scales.map_or(old as f64 / new as f64, |scales| 1.0 / scales[index]);
            let changes = new != old || (step != 1.0 && mode != ResizeMode::Linear);
            changes.then_some(Table::Resize { old, new, step, mode, align_corners })
        };
        let tables: Vec<_> = old.iter().zip(&new).enumerate().map(table).collect();
        resample("interpolate", self, &tables)
    }
}
