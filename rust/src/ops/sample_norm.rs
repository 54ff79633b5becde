//! Normalisation within each sample: group, instance and layer norm.

use super::prelude::*;
use super::{queued, queued_norm};
use crate::backend::{Constant, NormGradients, Normalization};
use crate::plan::Kernel;
use crate::storage::queue::submit;

/// Takes the activations, weight and bias.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct SampleNorm {
    /// A layer norm normalises this many last axes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub axes: Option<usize>,
    /// A group norm has this many groups of channels. With neither field it is an instance norm.
    #[serde(default)]
    pub groups: Option<usize>,
    pub eps: f64,
    #[serde(skip)]
    grouping: Grouping,
}

/// How the kernels see the activations.
#[derive(Clone, Default)]
struct Grouping {
    /// Samples, positions, groups and members, once the activations are dense in `order`.
    sizes: [usize; 4],
    order: Dims,
    /// The shape of the weight and of the bias.
    affine: Dims,
    /// The widest of the inputs', and at least float32.
    dtype: DType,
}

impl SampleNorm {
    pub fn layer(axes: usize, eps: f64) -> Self {
        Self { axes: Some(axes), eps, ..Default::default() }
    }
}

impl Grouping {
    fn grouped(&self, activations: &Array) -> Result<Array> {
        let offset = activations.layout.offset;
        Ok(activations.with_layout(Layout { offset, ..Layout::contiguous(&self.sizes)? }))
    }

    fn flat(&self, values: Option<&Array>) -> Result<Option<Array>> {
        let flat = |values: &Array| match values.rank() {
            1 => values.contiguous(),
            _ => values.reshaped(&[values.layout.numel()])?.contiguous(),
        };
        values.map(flat).transpose()
    }
}

impl Operator for SampleNorm {
    fn name(&self) -> &str {
        self.axes.map_or(self.groups.map_or("instance_norm", |_| "group_norm"), |_| "layer_norm")
    }

    fn infer(&mut self, inputs: &Inputs<&Spec>) -> Result<Outputs> {
        let (op, input) = (self.name(), inputs.get(0)?);
        let (shape, rank, count) =
            (input.shape(), input.rank(), |sizes: &[usize]| sizes.iter().product());
        // Without a weight or a bias, a whole channels-last sample is one group, and needs no copy.
        let is_one_group = rank >= 3
            && self.axes == Some(rank - 1)
            && inputs.tensors().count() == 1
            && input.layout.is_dense_in(&Layout::innermost(1, rank))
            && !input.layout.is_dense_in(&Layout::row_major(rank));
        let (sizes, order, affine) = if let Some(axes) = self.axes.filter(|_| !is_one_group) {
            ensure!(
                (1..=rank).contains(&axes),
                Value,
                "{op}: cannot take {axes} of {rank} dimensions"
            );
            let (leading, last) = shape.split_at(rank - axes);
            ([count(leading), 1, 1, count(last)], Layout::row_major(rank), last)
        } else {
            let channels = shape.get(1).map_or(1, |&channels| channels.max(1));
            let groups = if is_one_group { 1 } else { self.groups.unwrap_or(channels) };
            ensure!(
                groups > 0 && rank >= 2 && shape[1].is_multiple_of(groups),
                Value,
                "{op}: expected (N, C, ...) with C a multiple of {groups}, but got shape {}",
                Tuple(shape)
            );
            (
                [shape[0], count(&shape[2..]), groups, shape[1] / groups],
                Layout::innermost(1, rank),
                &shape[1..2],
            )
        };
        check::float(op, input)?;
        for (index, name) in [(1, "weight"), (2, "bias")] {
            let Some(values) = inputs.optional(index) else { continue };
            check::same_device(op, input, name, values)?;
            let (wanted, given) = (Tuple(affine), Tuple(values.shape()));
            ensure!(
                values.shape() == affine,
                Value,
                "{op}: {name} must have shape {wanted}, but has {given}"
            );
        }
        let dtype = inputs.tensors().map(|x| x.dtype).fold(DType::F32, DType::max);
        // Only float64 widens the result.
        let result =
            input.sibling(shape, &order)?.of(if dtype == DType::F64 { dtype } else { input.dtype });
        let per_group = input.sibling(&[sizes[0], sizes[2]], &[0, 1])?.of(dtype);
        self.grouping = Grouping { sizes, order, affine: dims_of(affine), dtype };
        Ok(smallvec![
            Output::New(result),
            Output::Saved(per_group.clone()),
            Output::Saved(per_group)
        ])
    }

    fn arrange(&self, inputs: &mut Inputs<Array>) -> Result<()> {
        (0..3).try_for_each(|input| inputs.convert(input, self.grouping.dtype))?;
        inputs.arrange(0, &self.grouping.order)
    }

    fn save(&self, saving: &mut Saving) {
        (0..3).for_each(|input| _ = saving.input(input, &[0, 1, 2]));
    }

    fn run(&self, inputs: &Inputs<Array>, outputs: &[Array]) -> Result<()> {
        let (grouping, input, output) = (&self.grouping, inputs.get(0)?, &outputs[0]);
        if input.is_empty() {
            return Ok(());
        }
        let unrounded = match output.dtype == grouping.dtype {
            true => output.clone(),
            false => Array::allocate(output.spec().clone().of(grouping.dtype))?,
        };
        let (x, y) = (grouping.grouped(input)?, grouping.grouped(&unrounded)?);
        let (weight, bias) =
            (grouping.flat(inputs.optional(1))?, grouping.flat(inputs.optional(2))?);
        if grouping.sizes[1..3] == [1, 1] && grouping.dtype == output.dtype && queued::is_on(output)
        {
            let (x, y) =
                (queued::rows(&x, grouping.sizes[3])?, queued::rows(&y, grouping.sizes[3])?);
            let inputs = [&x].into_iter().chain(&weight).chain(&bias).collect_few::<[_; 3]>();
            let kernel =
                Kernel::LayerNorm { eps: Constant(self.eps), has_weight: weight.is_some() };
            if submit(kernel, &inputs, &[&y, &outputs[1], &outputs[2]])? {
                return Ok(());
            }
        }
        let [samples, positions, groups, members] = grouping.sizes;
        // The moments are summed down columns, which few channels would leave mostly empty.
        let is_one_sample = samples == 1 && positions > 1 && groups * members >= 8;
        if is_one_sample && queued::is_on(output) {
            let (affine, results) =
                ([&weight, &bias].map(Option::as_ref), [0, 1, 2].map(|i| &outputs[i]));
            if queued_norm::normalize_sample(input, affine, self.eps, results)? {
                return Ok(());
            }
        }
        if postpone(self, inputs, outputs)? {
            return Ok(());
        }
        let args =
            (&x, weight.as_ref(), bias.as_ref(), (Out(&outputs[1]), Out(&outputs[2]), Out(&y)));
        launch(self.name(), args, |backend, (x, weight, bias, (mean, inv_std, y))| {
            kernel!(backend.group_norm(x, self.eps, [weight, bias], [mean, inv_std], y))
        })?;
        Out(output).copy_from(&unrounded)
    }

    fn gradient(&self, back: &Backward) -> Result<Gradients> {
        if is_grad_enabled() {
            return back.through_decomposition();
        }
        let (input, saved) = (back.input(0)?, back.extras().collect::<Vec<_>>());
        let weight = if back.needed[0] { back.optional_input(1)? } else { None };
        let args = [Some(&input), weight.as_ref(), saved.first(), saved.get(1), Some(back.grad())];
        let mut op = SampleNormGrad { norm: self.clone(), of_input: back.needed[0] };
        let mut results = apply_all(&mut op, &args.map(Into::into))?.into_iter();
        let (of_weight, of_bias) = (results.next(), results.next());
        Ok(smallvec![results.next(), of_weight, of_bias])
    }

    fn decompose(&self, inputs: &Inputs<Tensor>) -> Result<Results> {
        let (input, dtype) = (inputs.get(0)?, self.grouping.dtype);
        let (sizes, rank) = (input.sizes(), input.rank() as isize);
        let (mut grouped, mut column) = (sizes.clone(), None::<Sizes>);
        let mut within: Vec<_> = (rank - self.axes.unwrap_or(0) as isize..rank).collect();
        if self.axes.is_none() {
            let groups = self.groups.map_or(sizes[1].at_least(1), Size::from);
            let (members, positions) = (sizes[1].clone() / &groups, Size::product(&sizes[2..]));
            grouped = smallvec![sizes[0].clone(), groups.clone(), members.clone(), positions];
            (column, within) = (Some(smallvec![groups, members, 1.into()]), vec![2, 3]);
        }
        let shaped = |values: &Tensor, sizes: Option<Sizes>| {
            let values = values.to_dtype(dtype)?;
            sizes.map_or(Ok(values.clone()), |sizes| values.regrouped(sizes))
        };
        let x = shaped(input, column.as_ref().map(|_| grouped))?;
        let [weight, bias] =
            [1, 2].map(|i| inputs.optional(i).map(|all| shaped(all, column.clone())).transpose());
        // Centring twice takes out the rounding of the mean of equal values, so that a recorded
        // gradient agrees with the kernel's. An export is spared that pass.
        let x = if is_grad_enabled() { x.sub(&x.mean(&within, true)?)? } else { x };
        let (mean, variance) = (x.mean(&within, true)?, x.var(&within, 0.0, true)?);
        let y = shaped(
            &x.standardized(&mean, &variance, self.eps, [weight?, bias?])?,
            column.map(|_| sizes),
        )?;
        one(y.to_dtype(if dtype == DType::F64 { dtype } else { input.dtype() }))
    }

    fn nominal_order(&self) -> NominalOrder {
        if self.axes.is_some() { NominalOrder::RowMajor } else { NominalOrder::LikeImages }
    }
}

/// From the activations, weight, mean, inverse deviation and the gradient of the result, the
/// gradients of the weight, the bias and perhaps the activations.
#[derive(Clone)]
struct SampleNormGrad {
    norm: SampleNorm,
    of_input: bool,
}

impl Operator for SampleNormGrad {
    fn name(&self) -> &str {
        self.norm.name()
    }

    fn infer(&mut self, inputs: &Inputs<&Spec>) -> Result<Outputs> {
        let (Grouping { affine, order, .. }, input, grad) =
            (&self.norm.grouping, inputs.get(0)?, inputs.get(4)?);
        check::same_spec(self.name(), grad, input.shape(), grad)?;
        let of_affine = input.sibling(affine, &Layout::row_major(affine.len()))?;
        let of_input = self.of_input.then(|| input.sibling(input.shape(), order)).transpose()?;
        Ok([of_affine.clone(), of_affine].into_iter().chain(of_input).map(Output::New).collect())
    }

    fn arrange(&self, inputs: &mut Inputs<Array>) -> Result<()> {
        inputs
            .convert(4, self.norm.grouping.dtype)
            .and_then(|()| inputs.arrange(4, &self.norm.grouping.order))
    }

    fn run(&self, inputs: &Inputs<Array>, outputs: &[Array]) -> Result<()> {
        let grouping = &self.norm.grouping;
        if inputs.get(0)?.is_empty() {
            return outputs.iter().try_for_each(|output| Out(output).fill(0));
        }
        if postpone(self, inputs, outputs)? {
            return Ok(());
        }
        let (x, dy) = (grouping.grouped(inputs.get(0)?)?, grouping.grouped(inputs.get(4)?)?);
        let (weight, dx) = (
            grouping.flat(inputs.optional(1))?,
            outputs.get(2).map(|dx| grouping.grouped(dx)).transpose()?,
        );
        let [of_weight, of_bias] =
            [0, 1].map(|index| outputs[index].reshaped(&[grouping.sizes[2] * grouping.sizes[3]]));
        let (of_weight, of_bias) = (of_weight?, of_bias?);
        let results = (dx.as_ref().map(Out), Out(&of_weight), Out(&of_bias));
        let args = (&x, (inputs.get(2)?, inputs.get(3)?, weight.as_ref()), &dy, results);
        launch(self.name(), args, |backend, (x, (mean, inv_std, weight), dy, results)| {
            let norm = Normalization { mean, inv_std, weight, bias: None };
            let (input, weight, bias) = results;
            kernel!(backend.group_norm_grad(x, norm, dy, NormGradients { input, weight, bias }))
        })
    }
}

impl Tensor {
    /// Gives each of `groups` runs of channels, in each sample of `(N, C, ...)`, zero mean and unit
    /// variance. `None` makes each channel a group. The weight and the bias are per channel.
    pub fn group_norm(
        &self,
        groups: Option<usize>,
        weight: Option<&Self>,
        bias: Option<&Self>,
        eps: f64,
    ) -> Result<Self> {
        apply(
            SampleNorm { groups, eps, ..Default::default() },
            &[self.into(), weight.into(), bias.into()],
        )
    }

    /// Gives the last `axes` axes zero mean and unit variance. The weight and the bias have their
    /// shape.
    pub fn layer_norm(
        &self,
        axes: usize,
        weight: Option<&Self>,
        bias: Option<&Self>,
        eps: f64,
    ) -> Result<Self> {
        apply(SampleNorm::layer(axes, eps), &[self.into(), weight.into(), bias.into()])
    }
}
