//! Sampling written in ordinary ops: one gather for each corner.

use crate::backend::Pointwise::{
    self, Add, Clamp, Floor, Le, LogicalAnd, Lt, Mul, Remainder, Round, Sub,
};
use crate::base::{GridFilter, GridPadding, Sampling};
use crate::ops::prelude::*;
use crate::ops::{elementwise, pointwise};

/// For each position of the grid.
#[derive(Clone)]
struct Tap {
    pixel: Tensor,
    weight: Tensor,
    is_inside: Tensor,
}

pub fn sample(images: &Tensor, grid: &Tensor, sampling: Sampling) -> Result<Tensor> {
    let (sizes, places) = (images.sizes(), grid.sizes());
    let positions = grid.flatten(1, -2)?.unsqueeze(1)?;
    let mut corners: Vec<Tap> = vec![];
    for (index, size) in sizes[2..].iter().enumerate() {
        let axis = Axis { sampling, size };
        let taps = axis.taps(&positions.select(-1, -1 - index as isize)?)?;
        let pairs = corners.iter().flat_map(|outer| taps.iter().map(move |tap| (outer, tap)));
        let joined = pairs.map(|(outer, tap)| axis.join(outer, tap)).collect::<Result<_>>()?;
        corners = if index == 0 { taps } else { joined };
    }
    let (pixels, mut sum) = (images.flatten(2, -1)?, None::<Tensor>);
    for Tap { pixel, weight, is_inside } in corners {
        let index = pixel.expand_to(smallvec![(-1).into(), sizes[1].clone(), (-1).into()])?;
        let term = is_inside.choose(&pixels.gather(2, &index)?, 0.0)?.mul(&weight)?;
        sum = Some(sum.map_or(Ok(term.clone()), |sum| sum.add(&term))?);
    }
    let shape = sizes[..2].iter().chain(&places[1..places.len() - 1]).cloned().collect();
    sum.expect("every filter has a tap").regrouped(shape)
}

/// One axis of the images.
struct Axis<'a> {
    sampling: Sampling,
    size: &'a Size,
}

impl Axis<'_> {
    fn last(&self) -> Size {
        self.size.clone() - 1
    }

    fn taps(&self, grid: &Tensor) -> Result<Vec<Tap>> {
        let x = match self.sampling.align_corners {
            true => by(Mul, &grid.add(1)?.div(2)?, self.last())?,
            false => by(Mul, &grid.add(1)?, self.size)?.sub(1)?.div(2)?,
        };
        let is_cubic = self.sampling.filter == GridFilter::Cubic;
        let x = if is_cubic { x } else { self.padded(x)? };
        if self.sampling.filter == GridFilter::Nearest {
            // Always 1, but made from `x`, so that the grid has a gradient of zeros.
            let one = x.lt(&x)?.choose(&x, 1)?;
            return Ok(vec![self.tap(&of(Round, &x.detach())?, one)?]);
        }
        let left = of(Floor, &x.detach())?;
        let rest = x.sub(&left)?;
        let back = rest.neg()?.add(1)?;
        if !is_cubic {
            return Ok(vec![self.tap(&left, back)?, self.tap(&left.add(1)?, rest)?]);
        }
        let a = GridFilter::SHARPNESS;
        let inner = |d: &Tensor| d.mul(a + 2.0)?.sub(a + 3.0)?.mul(&d.square()?)?.add(1);
        let outer = |d: Tensor| d.sub(1)?.mul(a)?.mul(&d.sub(2)?.square()?);
        let weights = [outer(rest.add(1)?), inner(&rest), inner(&back), outer(back.add(1)?)];
        let tap = |(offset, weight): (i64, Result<_>)| {
            self.tap(&self.padded(left.add(offset)?)?, weight?)
        };
        (-1..).zip(weights).map(tap).collect()
    }

    fn tap(&self, place: &Tensor, weight: Tensor) -> Result<Tap> {
        let is_inside = both(&place.ge(0)?, &by(Le, place, self.last())?)?;
        Ok(Tap { pixel: is_inside.choose(place, 0)?.to_dtype(DType::I64)?, weight, is_inside })
    }

    /// Moves places from the padding to those that it repeats.
    fn padded(&self, mut x: Tensor) -> Result<Tensor> {
        match self.sampling.padding {
            GridPadding::Zeros => return Ok(x),
            GridPadding::Border => {}
            GridPadding::Reflection => {
                let (low, span) = match self.sampling.align_corners {
                    true => (0.0, self.last().at_least(1)),
                    false => (-0.5, self.size.clone()),
                };
                let beyond = by(Sub, &by(Remainder, &x.sub(low)?, span.clone() * 2)?, &span)?;
                x = by(Add, &beyond.abs()?.neg()?, span + low)?;
            }
        }
        let (low, high) = (Arg::Number(0.into()), Arg::Number(self.last()));
        let edge = elementwise(Clamp, [Arg::Tensor(&x.detach()), low, high])?;
        both(&x.gt(0)?, &by(Lt, &x, self.last())?)?.choose(&x, &edge)
    }

    /// A corner of the axes before this one, with a tap of this one.
    fn join(&self, outer: &Tap, tap: &Tap) -> Result<Tap> {
        Ok(Tap {
            pixel: by(Mul, &outer.pixel, self.size)?.add(&tap.pixel)?,
            weight: outer.weight.mul(&tap.weight)?,
            is_inside: both(&outer.is_inside, &tap.is_inside)?,
        })
    }
}

fn of(op: Pointwise, x: &Tensor) -> Result<Tensor> {
    pointwise(op, &[x.into()])
}

fn by(op: Pointwise, x: &Tensor, size: impl Into<Size>) -> Result<Tensor> {
    elementwise(op, [x.into(), Arg::Number(size.into())])
}

fn both(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    pointwise(LogicalAnd, &[a.into(), b.into()])
}
