//! A sum of convolutions of one input is one convolution, if one window covers the others. RepVGG and
//! its kin are trained as such sums.

use super::conv::Convolution;
use crate::base::{DType, Device, Dims, Result};
use crate::ops::ConvPadding;
use crate::tensor::Tensor;

impl Convolution {
    /// The padding on both sides of each axis, if it is of a kind that can be added to another.
    fn sides(&self) -> Option<&[[usize; 2]]> {
        // Half precision and a GPU's TF32 would lose a small weight that is added to a large one.
        let is_precise = self.weight.device == Device::Cpu && !self.weight.dtype.is_half();
        let is_plain = !self.is_dense && self.op.output_padding.is_none() && self.clamp.is_none();
        match &self.op.padding {
            ConvPadding::Sides(sides) if is_precise && is_plain => Some(sides),
            _ => None,
        }
    }

    /// One with the same channels and groups that gives its input.
    pub fn identity(&self) -> Result<Option<Self>> {
        let (shape, ones) = (self.weight.shape(), Dims::from_elem(1, self.rank()));
        let (outputs, inputs) = (shape[0], shape[1]);
        if self.sides().is_none() || outputs != inputs * self.op.groups {
            return Ok(None);
        }
        let is_own = |index: usize| f64::from(index / inputs % inputs == index % inputs);
        let weights: Vec<_> = (0..outputs * inputs).map(is_own).collect();
        let weight = Tensor::from_slice(&weights, &[&[outputs, inputs], &ones[..]].concat())?;
        let mut op = self.op.clone();
        op.padding = ConvPadding::Sides(ones.iter().map(|_| [0; 2]).collect());
        op.stride = ones;
        Self::new(op, &weight.to_dtype(self.weight.dtype)?.array(), None).map(Some)
    }

    /// The one that gives the sum of both, for inputs of any size.
    pub fn plus(&self, other: &Self) -> Result<Option<Self>> {
        let mut orders = [[self, other], [other, self]].into_iter();
        let found = orders.find_map(|[wide, narrow]| Some((wide, narrow, narrow.within(wide)?)));
        let Some((wide, narrow, margins)) = found else { return Ok(None) };
        let weight = Tensor::from(narrow.weight.clone()).pad(&margins, 0)?;
        let weight = weight.add(&Tensor::from(wide.weight.clone()))?;
        let bias = match [&self.bias, &other.bias].map(|bias| bias.clone().map(Tensor::from)) {
            [Some(a), Some(b)] => Some(a.add(&b)?),
            [a, b] => a.or(b),
        };
        Self::new(wide.op.clone(), &weight.array(), bias.map(|x| x.array()).as_ref()).map(Some)
    }

    /// The taps of a wider one that lie before and after its own, on each axis.
    fn within(&self, wide: &Self) -> Option<Vec<[isize; 2]>> {
        let key = |conv: &Self| -> (Dims, usize, Dims, DType) {
            let channels = Dims::from_slice(&conv.weight.shape()[..2]);
            (conv.op.stride.clone(), conv.op.groups, channels, conv.weight.dtype)
        };
        (key(self) == key(wide) && !self.weight.is_empty()).then_some(())?;
        let axes = self.sides()?.iter().zip(wide.sides()?).enumerate();
        let margins = axes.map(|(axis, (own, theirs))| {
            let [taps, all_taps] = [self, wide].map(|conv| conv.weight.shape()[2 + axis]);
            let dilation = *wide.op.dilation.get(axis)?;
            let margin = |side: usize| {
                let more = theirs[side].checked_sub(own[side])?;
                more.checked_div(dilation).filter(|taps| taps * dilation == more)
            };
            let [before, after] = [margin(0)?, margin(1)?];
            let is_aligned = taps == 1 || self.op.dilation.get(axis) == Some(&dilation);
            (is_aligned && before + taps + after == all_taps)
                .then_some([before, after].map(|n| n as isize))
        });
        margins.collect()
    }
}
