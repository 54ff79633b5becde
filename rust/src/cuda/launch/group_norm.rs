//! Group normalisation: sums for each group or channel, and formulas for the elementwise kernel.

use super::channels::{ChannelPass, ChannelPlan};
use super::fold::{FoldPlan, fold};
use super::layer_norm;
use super::map::{Formula, MapInput, apply};
use crate::backend::{NormGradients, Normalization, View, ViewMut};
use crate::base::Result;
use crate::cuda::array::{DeviceArray, Divider, address, address_or_null, row_pack};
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

#[repr(C)]
struct GroupAffineArgs {
    plan: ChannelPlan,
    arrays: [u64; 6],
    sizes: [Divider; 2],
    groups: usize,
}

declared_in!("group_affine.cu": GroupAffineArgs);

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

    /// Takes two sums of each sample and group.
    fn sum(&self, function: &'static str, results: [u64; 2]) -> Result<()> {
        let ([samples, positions, groups, members], dtype) = (self.shape(), self.input.dtype());
        let Normalization { mean, inv_std, weight, .. } = self.norm;
        let arrays = [Some(self.input), self.grad_output, weight, Some(mean), Some(inv_std)]
            .map(|view| address_or_null(view.as_ref()));
        let vector = row_pack(dtype, members, &arrays[..2]);
        let (sizes, eps) = ([positions, groups, members / vector].map(Divider::new), self.eps);
        let extent = [samples * groups, positions * members / vector];
        let kernel = Kernel::new(function).of(dtype).define("VEC", vector);
        fold(self.gpu, &kernel, extent, 16, members >= 8 || groups == 1, |plan| GroupArgs {
            plan,
            arrays,
            results,
            sizes,
            eps,
        })
    }

    fn affine_grad(&self, grad_output: View, [weight, bias]: [View; 2]) -> Result<()> {
        let ([samples, positions, groups, members], norm) = (self.shape(), self.norm);
        let views = [self.input, grad_output, norm.mean, norm.inv_std, weight, bias];
        let arrays = views.each_ref().map(address);
        let sizes = [positions * groups * members, members].map(Divider::new);
        let matrix = (self.input.dtype(), [samples * positions, groups * members]);
        let one_group = groups == 1 || row_pack(self.input.dtype(), members, &arrays[..2]) > 1;
        let kernel = Kernel::new("group_affine_grad").define("ONE_GROUP", one_group);
        ChannelPass::new(self.gpu, kernel, matrix, 2, &arrays[..2]).sum(2, |plan| GroupAffineArgs {
            plan,
            arrays,
            sizes,
            groups,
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
        if layer_norm::suits(&input) {
            return layer_norm::forward(self, input, norm, eps, *output);
        }
        let groups = Groups { gpu: self, input, norm, grad_output: None, eps };
        groups.sum("group_moments", [0; 2])?;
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
        groups.affine_grad(grad_output, [*gradients.weight, *gradients.bias])?;

        let Some(output) = gradients.input else { return Ok(()) };
        if layer_norm::suits(&input) {
            return layer_norm::input_grad(self, input, norm, grad_output, *output);
        }
        let per_group = || self.scratch(input.dtype(), norm.mean.shape());
        let (level, slope) = (per_group()?, per_group()?);
        groups.sum("group_absorbed", [level.address, slope.address])?;
        let ([x, mean, inv_std, weight], g) =
            (groups.inputs(), MapInput::Array(grad_output.into()));
        let inputs =
            [x, mean, inv_std, weight, g, groups.per_group(&level), groups.per_group(&slope)];
        apply::<7, 8>(self, GRADIENT, input.dtype(), inputs, &output.into())
    }
}
