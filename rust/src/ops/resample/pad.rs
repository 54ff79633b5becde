//! Extends or crops the last axes.

use super::blend::resample;
use super::table::{Table, check_padding};
use crate::base::{PadMode, Scalar};
use crate::ops::prelude::*;

/// Adds `[before, after]` elements to each of the last axes. Less than 0 crops.
#[derive(Clone, Serialize, Deserialize)]
pub struct Pad {
    /// For each of the last axes.
    pub sides: Vec<[Size; 2]>,
    /// What the new elements are.
    pub mode: PadMode,
    /// For [`PadMode::Constant`].
    pub value: Size,
}

impl Pad {
    /// The amounts, which `infer` has found to be integers.
    fn amounts(&self) -> impl Iterator<Item = [isize; 2]> {
        self.sides.iter().map(|side| side.each_ref().map(|amount| amount.value().to_i64() as isize))
    }
}

impl Operator for Pad {
    fn name(&self) -> &str {
        "pad"
    }

    fn infer(&mut self, inputs: &Inputs<&Spec>) -> Result<Outputs> {
        let input = inputs.get(0)?;
        self.sides.iter().flatten().try_for_each(|amount| amount.int().map(drop))?;
        check::fits("pad", self.value.value(), input.dtype)?;
        let unfit = || {
            let sides: Vec<_> = self.amounts().collect();
            error!(
                Value,
                "pad: the amounts {sides:?} do not fit a tensor of shape {}",
                Tuple(input.shape())
            )
        };
        let first = input.rank().checked_sub(self.sides.len()).ok_or_else(unfit)?;
        let mut shape = input.layout.shape.clone();
        for (size, [before, after]) in shape[first..].iter_mut().zip(self.amounts()) {
            if self.mode != PadMode::Constant && [before, after] != [0; 2] {
                check_padding(*size, [before, after], self.mode)?;
            }
            let padded = *size as i128 + before as i128 + after as i128;
            *size = usize::try_from(padded).map_err(|_| unfit())?;
        }
        new_output(input.sibling(&shape, &input.layout.order())?)
    }

    fn has_kernel(&self, _: &Inputs<&Spec>) -> bool {
        self.mode == PadMode::Constant
    }

    fn run(&self, inputs: &Inputs<Array>, outputs: &[Array]) -> Result<()> {
        if postpone(self, inputs, outputs)? {
            return Ok(());
        }
        let (input, output, shape) = (inputs.get(0)?, &outputs[0], outputs[0].shape());
        let (mut from, mut to) = (input.layout.clone(), output.layout.clone());
        for (axis, [before, _]) in (input.rank() - self.sides.len()..).zip(self.amounts()) {
            let skipped = before.min(0).unsigned_abs().min(from.shape[axis]);
            let start = before.max(0).unsigned_abs().min(shape[axis]);
            let len = (from.shape[axis] - skipped).min(shape[axis] - start);
            for (start, len) in [(0, start), (start + len, shape[axis] - start - len)] {
                Out(&output.with_layout(to.slice(axis, start, len, 1))).fill(self.value.value())?;
            }
            (from, to) = (from.slice(axis, skipped, len, 1), to.slice(axis, start, len, 1));
        }
        Out(&output.with_layout(to)).copy_from(&input.with_layout(from))
    }

    fn gradient(&self, back: &Backward) -> Result<Gradients> {
        let reverse: Vec<_> = self.amounts().map(|side| side.map(isize::saturating_neg)).collect();
        back.each(|_| back.grad().pad(&reverse, 0))
    }

    /// Serves the modes other than `Constant`, which have no kernel.
    fn decompose(&self, inputs: &Inputs<Tensor>) -> Result<Results> {
        let (input, mode) = (inputs.get(0)?, self.mode);
        let shape = input.shape();
        let sizes = shape[shape.len() - self.sides.len()..].iter().zip(self.amounts());
        let tables =
            sizes.map(|(&size, side)| (side != [0; 2]).then_some(Table::Pad { size, side, mode }));
        one(resample("pad", input, &tables.collect::<Vec<_>>()))
    }

    fn nominal_order(&self) -> NominalOrder {
        NominalOrder::LikeImages
    }

    fn sizes(&mut self) -> Vec<&mut Size> {
        self.sides.iter_mut().flatten().chain([&mut self.value]).collect()
    }
}

impl Tensor {
    /// Adds `[before, after]` elements of one value to each of the last axes. Less than 0 crops.
    pub fn pad(&self, sides: &[[isize; 2]], value: impl Into<Scalar>) -> Result<Self> {
        self.padded(sides, PadMode::Constant, value.into())
    }

    /// Like [`pad`](Self::pad), with values of the input itself; `Constant` pads with zeros.
    pub fn pad_with(&self, sides: &[[isize; 2]], mode: PadMode) -> Result<Self> {
        self.padded(sides, mode, 0.into())
    }

    fn padded(&self, sides: &[[isize; 2]], mode: PadMode, value: Scalar) -> Result<Self> {
        let sides = sides.iter().map(|side| side.map(Size::from)).collect();
        apply(Pad { sides, mode, value: value.into() }, &[self.into()])
    }
}
