//! Norms that a graph holds in pieces. No file names them.

use crate::base::{Result, Spec};
use crate::ops::{Reshape, SampleNorm};
use crate::tensor::{
    Arg, Inputs, Operator, Outputs, Results, Size, Tensor, apply, new_output, one,
};

/// A layer norm of one axis that is not the last.
#[derive(Clone)]
pub struct NormAlong {
    pub axis: isize,
    pub eps: f64,
}

impl Operator for NormAlong {
    fn name(&self) -> &str {
        "layer_norm"
    }

    fn infer(&mut self, inputs: &Inputs<&Spec>) -> Result<Outputs> {
        new_output((*inputs.get(0)?).clone())
    }

    fn has_kernel(&self, _: &Inputs<&Spec>) -> bool {
        false
    }

    fn decompose(&self, inputs: &Inputs<Tensor>) -> Result<Results> {
        let input = inputs.get(0)?;
        // The other axes keep their order in memory, so that channels last needs no copy.
        let mut axes: Vec<_> = input.layout().order().iter().map(|&axis| axis as isize).collect();
        axes.sort_by_key(|&axis| axis == self.axis);
        let mut back = axes.clone();
        (0..).zip(&axes).for_each(|(place, &axis)| back[axis as usize] = place);
        one(input.permute(&axes)?.layer_norm(1, None, None, self.eps)?.permute(&back))
    }
}

/// A norm between two reshapes. Where the first only joins channels into groups, it is left out.
#[derive(Clone)]
pub struct RegroupedNorm {
    pub before: Reshape,
    pub norm: SampleNorm,
    pub after: Reshape,
}

impl Operator for RegroupedNorm {
    fn name(&self) -> &str {
        "group_norm"
    }

    /// Only the decomposition knows the result.
    fn infer(&mut self, _: &Inputs<&Spec>) -> Result<Outputs> {
        Ok(Outputs::new())
    }

    fn has_kernel(&self, _: &Inputs<&Spec>) -> bool {
        false
    }

    fn decompose(&self, inputs: &Inputs<Tensor>) -> Result<Results> {
        let (input, mut norm) = (inputs.get(0)?, self.norm.clone());
        let (shape, rows) = (input.shape(), self.before.shape_for(&input.shape())?);
        let mut affine = [1, 2].map(|index| inputs.optional(index).cloned());
        let input = match (&shape[..], &rows[..]) {
            ([samples, channels, ..], [kept, parts @ (1..), ..])
                if samples == kept && channels.is_multiple_of(*parts) =>
            {
                norm.groups.get_or_insert(*parts);
                for values in affine.iter_mut().flatten() {
                    let repeated = values.unsqueeze(1)?.expanded(&[*parts, channels / parts])?;
                    *values = repeated.reshaped(&[*channels])?;
                }
                input.clone()
            }
            _ => apply(self.before.clone(), &[input.into()])?,
        };
        let [weight, bias] = affine.each_ref().map(|values| Arg::from(values.as_ref()));
        let result = apply(norm, &[(&input).into(), weight, bias])?;
        one(apply(self.after.clone(), &[(&result).into()]))
    }

    fn sizes(&mut self) -> Vec<&mut Size> {
        self.before.sizes.iter_mut().chain(&mut self.after.sizes).collect()
    }
}
