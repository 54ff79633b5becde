//! Group normalisation: sums for each group or channel, and formulas for the elementwise kernel.

use super::fold::{FoldPlan, fold};
use super::map::{Formula, MapInput, apply};
use crate::backend::{NormGradients, Normalization, View, ViewMut};
use crate::base::Result;
use crate::cuda::array::{DeviceArray, Divider, address, address_or_null};
use crate::cuda::gpu::Gpu;
use crate::cuda::jit::{Kernel, declared_in};

#[repr(C)]
struct GroupArgs {
    plan: FoldPlan,
    arrays: [u64; 5],
    results: [u64; 2],
    sizes: [Divider; 3],
    eps: f64,
}

declared_in!("group_norm.cu": GroupArgs);

const NORMALIZE: Formula = Formula {
    inputs: &["x", "mean", "inv_std", "weight", "bias"],
    text: "(x - mean) * inv_std * weight + bias",
};
const GRADIENT: Formula = Formula {
    inputs: &["x", "mean", "inv_std", "weight", "g", "level", "slope"],
    text: "(g * weight - level - (x - mean) * slope) * inv_std",
};

struct Groups<'a> {
    gpu: &'a Gpu,
    input: View<'a>,
    norm: Normalization<'a>,
    grad_output: Option<View<'a>>,
    eps: f64,
}

impl Groups<'_> {
    /// Samples, positions, groups and members.
    fn shape(&self) -> [usize; 4] {
        self.input.shape().try_into().expect("four axes")
    }

    fn sum(&self, function: &'static str, by_group: bool, results: [u64; 2]) -> Result<()> {
        let [samples, positions, groups, members] = self.shape();
        let Normalization { mean, inv_std, weight, .. } = self.norm;
        let arrays = [Some(self.input), self.grad_output, weight, Some(mean), Some(inv_std)]
            .map(|view| address_or_null(view.as_ref()));
        let (sizes, eps) = ([positions, groups, members].map(Divider::new), self.eps);
        let (extent, adjacent) = match by_group {
            true => ([samples * groups, positions * members], members >= 8 || groups == 1),
            false => ([groups * members, samples * positions], false),
        };
        let kernel = Kernel::new(function).of(self.input.dtype());
        fold(self.gpu, &kernel, extent, 16, adjacent, |plan| GroupArgs {
            plan,
            arrays,
            results,
            sizes,
            eps,
        })
    }

    fn per_group(&self, values: &DeviceArray) -> MapInput {
        MapInput::Array(values.strided(&self.shape(), &[self.shape()[2], 0, 1, 0]))
    }

    fn per_channel(&self, values: Option<View>, absent: f64) -> MapInput {
        let spread =
            |view| DeviceArray::from(view).strided(&self.shape(), &[0, 0, self.shape()[3], 1]);
        values.map_or(MapInput::Scalar(absent.into()), |view| MapInput::Array(spread(view)))
    }

    /// The inputs that both formulas start with.
    fn inputs(&self) -> [MapInput; 4] {
        let Normalization { mean, inv_std, weight, .. } = self.norm;
        let [mean, inv_std] = [mean, inv_std].map(|view| self.per_group(&view.into()));
        [MapInput::Array(self.input.into()), mean, inv_std, self.per_channel(weight, 1.0)]
    }
}

impl Gpu {
    pub fn group_norm(
        &self,
        input: View,
        eps: f64,
        affine: [Option<View>; 2],
        statistics: [ViewMut; 2],
        output: ViewMut,
    ) -> Result<()> {
        let ([weight, bias], [mean, inv_std]) = (affine, statistics.map(|view| *view));
        let norm = Normalization { mean, inv_std, weight, bias };
        let groups = Groups { gpu: self, input, norm, grad_output: None, eps };
        groups.sum("group_moments", true, [0; 2])?;
        let [x, mean, inv_std, weight] = groups.inputs();
        let inputs = [x, mean, inv_std, weight, groups.per_channel(bias, 0.0)];
        apply::<5, 6>(self, NORMALIZE, input.dtype(), inputs, &output.into())
    }

    pub fn group_norm_grad(
        &self,
        input: View,
        norm: Normalization,
        grad_output: View,
        gradients: NormGradients,
    ) -> Result<()> {
        let groups = Groups { gpu: self, input, norm, grad_output: Some(grad_output), eps: 0.0 };
        let affine = [&*gradients.bias, &*gradients.weight].map(address);
        groups.sum("group_affine_grad", false, affine)?;

        let Some(output) = gradients.input else { return Ok(()) };
        let per_group = || self.scratch(input.dtype(), norm.mean.shape());
        let (level, slope) = (per_group()?, per_group()?);
        groups.sum("group_absorbed", true, [level.address, slope.address])?;
        let ([x, mean, inv_std, weight], g) =
            (groups.inputs(), MapInput::Array(grad_output.into()));
        let inputs =
            [x, mean, inv_std, weight, g, groups.per_group(&level), groups.per_group(&slope)];
        apply::<7, 8>(self, GRADIENT, input.dtype(), inputs, &output.into())
    }
}
