//! Gives the spatial axes other sizes.

use super::blend::resample;
use super::table::Table;
use crate::base::{ResizeMode, ResizeOptions};
use crate::ops::prelude::*;

/// Resizes the axes after the first two.
#[derive(Clone, Serialize, Deserialize)]
pub struct Resize {
    /// Without them, the options have factors.
    pub sizes: Option<Sizes>,
    /// How the values are made up.
    #[serde(flatten)]
    pub options: ResizeOptions,
}

impl Resize {
    fn new_sizes(&self, old: &[usize]) -> Result<Dims> {
        let new: Dims = match (&self.sizes, &self.options.scales) {
            (Some(sizes), None) if sizes.len() == old.len() => {
                Size::counts(sizes, "interpolate", "a size")?
            }
            (None, Some(scales)) if scales.len() == old.len() => old
                .iter()
                .zip(scales)
                .map(|(&size, scale)| (size as f64 * scale) as usize)
                .collect_few(),
            _ => bail!(Value, "interpolate: give a size or a factor for each of {}", Tuple(old)),
        };
        ensure!(
            !old.contains(&0) && !new.contains(&0),
            Value,
            "interpolate: cannot resize {} to {}; sizes must be positive",
            Tuple(old),
            Tuple(&new)
        );
        Ok(new)
    }
}

impl Operator for Resize {
    fn name(&self) -> &str {
        "interpolate"
    }

    fn infer(&mut self, inputs: &Inputs<&Spec>) -> Result<Outputs> {
        let input = inputs.get(0)?;
        let (leading, old) = input.shape().split_at(input.rank().min(2));
        let shape: Dims = leading.iter().chain(&self.new_sizes(old)?).copied().collect_few();
        if matches!(self.options.mode, ResizeMode::Linear | ResizeMode::Cubic) {
            check::float("interpolate", input)?;
        }
        new_output(input.sibling(&shape, &Layout::row_major(shape.len()))?)
    }

    fn has_kernel(&self, _: &Inputs<&Spec>) -> bool {
        false
    }

    fn decompose(&self, inputs: &Inputs<Tensor>) -> Result<Results> {
        let (shape, &ResizeOptions { mode, align_corners, recompute, .. }) =
            (inputs.get(0)?.shape(), &self.options);
        let old = shape.get(2..).unwrap_or_default();
        let table = |(index, (&old, new)): (usize, (&usize, usize))| {
            let scales = self.options.scales.as_ref().filter(|_| !recompute);
            let step = scales.map_or(old as f64 / new as f64, |scales| 1.0 / scales[index]);
            let changes = new != old || (step != 1.0 && mode != ResizeMode::Linear);
            changes.then_some(Table::Resize { old, new, step, mode, align_corners })
        };
        let tables: Vec<_> = old.iter().zip(self.new_sizes(old)?).enumerate().map(table).collect();
        one(resample("interpolate", inputs.get(0)?, &tables))
    }

    fn nominal_order(&self) -> NominalOrder {
        NominalOrder::LikeImages
    }

    fn sizes(&mut self) -> Vec<&mut Size> {
        self.sizes.iter_mut().flatten().collect()
    }
}

impl Tensor {
    /// Resizes the axes after the first two to `sizes`, or else by `options.scales`.
    pub fn resize(&self, sizes: Option<&[usize]>, options: &ResizeOptions) -> Result<Self> {
        apply(Resize { sizes: sizes.map(Size::each), options: options.clone() }, &[self.into()])
    }
}
