//! The three passes of a convolution. Each is linear in both of its inputs, and its derivatives are
//! the other two.

use std::borrow::Cow;

use super::conv_planar::{Epilogue, Planar};
use super::conv_volume::Volumetric;
use super::prelude::*;
use super::{Alias, Cast, Permute, Reshape};
use crate::backend::Role;
use crate::base::{ConvAxis, ParamsConv, ParamsConv2D, dims};
use crate::storage::Recipe;
use crate::tensor::Edge;

impl Role {
    /// The inputs of the pass that gives the gradient of this pass's `input`, from the gradient of
    /// its result and its `other` input.
    pub fn reversed<'a>(
        self,
        input: usize,
        grad: &'a Tensor,
        other: &'a Tensor,
    ) -> [Arg<&'a Tensor>; 2] {
        self.sources()[input]
            .sources()
            .map(|role| Arg::Tensor(if role == self { grad } else { other }))
    }
}

/// Takes the sources of its role and, unless that is the weight, perhaps a bias.
#[derive(Clone, Copy)]
pub struct Pass {
    op: &'static str,
    params: ParamsConv2D,
    /// The axis before those of `params`, in 3-D.
    depth: Option<ConvAxis>,
    role: Role,
    /// The number of spatial axes.
    rank: usize,
    is_batched: bool,
    /// Whether the weight is row-major. Its gradient then is too.
    is_row_major: bool,
    /// The weight's pass also gives the gradient of the bias, since it reads all that anyway.
    sums_bias: bool,
    /// The result is computed only if somebody reads it.
    is_deferred: bool,
}

impl Pass {
    pub fn new<const D: usize>(
        op: &'static str,
        params: ParamsConv<D>,
        role: Role,
        input: &Spec,
        weight: &Spec,
    ) -> Self {
        let (rank, is_batched) = (weight.rank() - 2, input.rank() == weight.rank());
        let is_row_major = weight.layout.is_contiguous();
        Self {
            op,
            params: params.planar(),
            depth: (D == 3).then(|| params.axes()[0]),
            role,
            rank,
            is_batched,
            is_row_major,
            sums_bias: false,
            is_deferred: false,
        }
    }

    /// The channels of its result.
    pub fn channels(&self) -> usize {
        if self.role == Role::Input {
            self.params.in_channels()
        } else {
            self.params.out_channels()
        }
    }

    fn shape(&self, role: Role) -> Dims {
        let planar = match role {
            Role::Input => self.params.input_shape(),
            Role::Output => self.params.output_shape(),
            Role::Weight => self.params.weight_shape(),
        };
        let first = usize::from(!self.is_batched && role != Role::Weight);
        dims(self.rank + 2 - first, |axis| match (first + axis, &self.depth) {
            (leading @ 0..2, _) => planar[leading],
            (2, Some(depth)) => match role {
                Role::Input => depth.input,
                Role::Output => depth.output,
                Role::Weight => depth.kernel,
            },
            (spatial, _) => planar[spatial + 2 - self.rank],
        })
    }

    fn order(&self, role: Role) -> Dims {
        match role {
            Role::Weight if self.is_row_major => Layout::row_major(self.rank + 2),
            Role::Input | Role::Output if !self.is_batched => Layout::innermost(0, self.rank + 1),
            _ => Layout::innermost(1, self.rank + 2),
        }
    }

    pub fn result(&self, like: &Spec) -> Result<Spec> {
        like.sibling(&self.shape(self.role), &self.order(self.role))
    }

    /// Kernels take a batch, and a 1-D weight as a 2-D one of height one.
    fn for_kernel<'a>(&self, role: Role, array: &'a Array) -> Cow<'a, Array> {
        match role {
            Role::Weight if self.rank == 1 => {
                Cow::Owned(array.with_layout(array.layout.unsqueeze(2)))
            }
            Role::Weight => Cow::Borrowed(array),
            _ => check::batched(array, self.rank),
        }
    }

    /// The pass that gives activations.
    pub fn compute(
        &self,
        [source, weight]: [&Array; 2],
        bias: Option<&Array>,
        epilogue: Epilogue,
        output: Out,
    ) -> Result<()> {
        let weight = self.for_kernel(Role::Weight, weight);
        let [x, y] = [source, output.0].map(|array| self.for_kernel(self.role, array));
        if weight.is_empty() {
            return Out(&y).fill_channels(bias, 1);
        }
        let residual = epilogue.residual.map(|residual| self.for_kernel(self.role, residual));
        let epilogue = Epilogue { residual: residual.as_deref(), ..epilogue };
        let (Self { op, params, .. }, transposed) = (*self, self.role == Role::Input);
        match self.depth {
            None => {
                Planar { op, params }.activations(transposed, [&x, &weight], bias, epilogue, &y)
            }
            Some(depth) => {
                let volumetric = Volumetric { op, plane: params, depth };
                volumetric.activations(transposed, [&x, &weight], bias, epilogue, &y)
            }
        }
    }

    fn compute_weights(&self, inputs: &Inputs<Array>, outputs: &[Array]) -> Result<()> {
        let [x, dy] =
            [inputs.get(0)?, inputs.get(1)?].map(|array| self.for_kernel(Role::Input, array));
        if x.is_empty() {
            return outputs.iter().try_for_each(|output| Out(output).fill(0));
        }
        let weights = self.for_kernel(Role::Weight, &outputs[0]);
        let Self { op, params, .. } = *self;
        match self.depth {
            None => Planar { op, params }.weight_grad([&x, &dy], &weights, outputs.get(1)),
            Some(depth) => {
                let volumetric = Volumetric { op, plane: params, depth };
                volumetric.weight_grad([&x, &dy], &weights, outputs.get(1))
            }
        }
    }
}

impl Operator for Pass {
    fn name(&self) -> &str {
        self.op
    }

    fn infer(&mut self, inputs: &Inputs<&Spec>) -> Result<Outputs> {
        let first = inputs.get(0)?;
        check::float(self.op, first)?;
        for (index, role) in self.role.sources().into_iter().enumerate() {
            check::same_spec(self.op, inputs.get(index)?, &self.shape(role), first)?;
        }
        let mut outputs: Outputs = smallvec![Output::New(self.result(first)?)];
        if self.sums_bias {
            outputs.push(Output::New(first.sibling(&[self.channels()], &[0])?));
        }
        Ok(outputs)
    }

    fn arrange(&self, inputs: &mut Inputs<Array>) -> Result<()> {
        let activations = if self.role == Role::Weight { 0..2 } else { 0..1 };
        let order = self.order(Role::Input);
        activations.into_iter().try_for_each(|input| inputs.arrange(input, &order))?;
        inputs.arrange(2, &[0])
    }

    fn save(&self, saving: &mut Saving) {
        saving.input(0, &[1]).input(1, &[0]);
    }

    fn run(&self, inputs: &Inputs<Array>, outputs: &[Array]) -> Result<()> {
        if self.role == Role::Weight {
            return self.compute_weights(inputs, outputs);
        }
        let (source, weight) = (inputs.get(0)?, inputs.get(1)?);
        if !self.is_deferred {
            let (bias, output) = (inputs.optional(2), Out(&outputs[0]));
            return self.compute([source, weight], bias, Epilogue::default(), output);
        }
        // A copy, or the next update of the weights would have to compute it.
        outputs[0]
            .defer(DeferredPass(*self, [source.clone(), weight.copied(&weight.layout.order())?]))
    }

    fn gradient(&self, back: &Backward) -> Result<Gradients> {
        let grad = match self.role {
            Role::Weight => back.grad().clone(),
            role => back.grad().arranged(&self.order(role))?,
        };
        let (roles, needs_bias) = (self.role.sources(), back.needed.get(2) == Some(&true));
        let plain = Self { sums_bias: false, is_deferred: false, ..*self };
        let mut gradients: Gradients = smallvec![None; back.needed.len()];
        if back.needed[1] {
            let has_terms = self.role == Role::Output && self.params.in_channels() > 0;
            let sums_bias = needs_bias && has_terms && !is_grad_enabled();
            let (mut pass, other) = (Self { role: roles[1], sums_bias, ..plain }, back.input(0)?);
            let results = apply_all(&mut pass, &self.role.reversed(1, &grad, &other))?;
            gradients[1..].iter_mut().zip(results).for_each(|(slot, result)| *slot = Some(result));
        }
        if needs_bias && gradients[2].is_none() {
            let axes = &[0, -1, -2, -3][usize::from(!self.is_batched)..=self.rank];
            gradients[2] = Some(grad.sum(axes, false)?);
        }
        if back.needed[0] {
            let is_deferred =
                self.role != Role::Weight && !is_grad_enabled() && is_seldom_read(back.edge(0));
            let (pass, other) = (Self { role: roles[0], is_deferred, ..plain }, back.input(1)?);
            gradients[0] = Some(apply(pass, &self.role.reversed(0, &grad, &other))?);
        }
        Ok(gradients)
    }
}

/// Whether a gradient only goes, perhaps rearranged, to an [`Alias::NETWORK_INPUT`].
fn is_seldom_read(mut edge: Option<&Edge>) -> bool {
    while let Some(Edge { node, .. }) = edge {
        if node.op::<Cast>().is_none()
            && node.op::<Reshape>().is_none()
            && node.op::<Permute>().is_none()
        {
            return node.op() == Some(&Alias::NETWORK_INPUT);
        }
        edge = node.inputs[0].as_ref();
    }
    false
}

struct DeferredPass(Pass, [Array; 2]);

impl Recipe for DeferredPass {
    fn sources(&self) -> Vec<&Array> {
        vec![&self.1[0]]
    }

    fn compute(&self, output: Out) -> Result<()> {
        self.0.compute(self.1.each_ref(), None, Epilogue::default(), output)
    }
}
