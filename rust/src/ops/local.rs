//! Locally connected filtering. The derivatives of each of its three passes are the other two.

use super::check;
use crate::base::{ConvOptions, Dims, Error, Layout, Padding, ParamsConv2D, Result, Tuple, ensure};
use crate::storage::{Array, Out, kernel, launch_widened};
use crate::tensor::trace::is_tracing;
use crate::tensor::{Op, Step, Tensor};

const OP: &str = "local_conv2d";

impl Tensor {
    /// Like [`conv2d`](Self::conv2d), with filters of its own at each output position: the weight
    /// is `(OH, OW, O, C, KH, KW)` and the bias `(O, OH, OW)`.
    pub fn local_conv2d(
        &self,
        weight: &Self,
        bias: Option<&Self>,
        stride: [usize; 2],
        padding: Padding<2>,
    ) -> Result<Self> {
        let (input, filters) = (self.array(), weight.array());
        let shape = filters.shape();
        ensure!(
            shape.len() == 6,
            Value,
            "{OP}: expected a weight (OH, OW, O, C, KH, KW), but got shape {}",
            Tuple(shape)
        );
        let options = ConvOptions { stride, padding, ..Default::default() };
        let params = ParamsConv2D::new(input.shape(), &shape[2..], &options)
            .map_err(|why| Error::new(why.kind(), why.to_string().replacen("conv2d", OP, 1)))?;
        let outputs = &params.output_shape()[1..];
        ensure!(
            shape[..2] == outputs[1..],
            Value,
            "{OP}: an input of shape {} has {} output positions, but the weight has shape {}",
            Tuple(input.shape()),
            Tuple(&outputs[1..]),
            Tuple(shape)
        );
        check::float(OP, &input)?;
        check::same_dtype(OP, &input, "weight", &filters)?;
        if let Some(bias) = bias.map(Self::array) {
            ensure!(
                bias.shape() == outputs,
                Value,
                "{OP}: the bias has shape {}, but {} is needed",
                Tuple(bias.shape()),
                Tuple(outputs)
            );
            check::same_dtype(OP, &input, "bias", &bias)?;
        }
        self.batched(4, |input| {
            let local = Local { params, filters_outermost: filters.layout().order()[0] == 2 };
            let output = match is_tracing() {
                false => local.run(Role::Output, [input, weight])?,
                true => local.composed(input, weight)?,
            };
            bias.map_or(Ok(output.clone()), |bias| output.add(&bias.unsqueeze(0)?.channels_last()?))
        })
    }
}

/// The three tensors of `Σ output * weight * input`. A pass gets two, and gives the third's factor.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    Input,
    Output,
    Weight,
}

impl Role {
    /// The other two, in the order in which the kernels take them.
    fn sources(self) -> [Self; 2] {
        match self {
            Self::Input => [Self::Output, Self::Weight],
            Self::Output => [Self::Input, Self::Weight],
            Self::Weight => [Self::Input, Self::Output],
        }
    }
}

#[derive(Clone, Copy)]
struct Local {
    params: ParamsConv2D,
    /// Whether the weight lies as deepnet's does. Its gradient then does too.
    filters_outermost: bool,
}

impl Local {
    fn shape(&self, role: Role) -> Dims {
        match role {
            Role::Input => self.params.input_shape(),
            Role::Output => self.params.output_shape(),
            Role::Weight => {
                let positions = self.params.axes().map(|axis| axis.output);
                positions.into_iter().chain(self.params.weight_shape()).collect()
            }
        }
    }

    /// A source, laid out as the kernels need it.
    fn arranged(&self, role: Role, source: &Tensor) -> Result<Array> {
        let array = source.array();
        // Another thread may have pointed it at other data since the check.
        assert_eq!(array.shape(), &self.shape(role)[..]);
        if role != Role::Weight {
            return array.arranged(&Layout::innermost(1, 4));
        }
        let has_whole_filters = array.layout().without(&[0, 1, 2]).is_contiguous();
        if has_whole_filters { Ok(array) } else { array.contiguous() }
    }

    fn run(self, role: Role, sources: [&Tensor; 2]) -> Result<Tensor> {
        let roles = role.sources();
        let step = Step::new(Op::Untraced(OP), sources).keep(0, &[1]).keep(1, &[0]);
        let (a, b) = (self.arranged(roles[0], sources[0])?, self.arranged(roles[1], sources[1])?);
        let order = match role {
            Role::Weight if self.filters_outermost => Dims::from_slice(&[2, 0, 1, 3, 4, 5]),
            Role::Weight => Layout::row_major(6),
            _ => Layout::innermost(1, 4),
        };
        let result = a.sibling(&self.shape(role), &order)?;
        if a.is_empty() || b.is_empty() {
            Out(&result).fill(0)?;
        } else {
            launch_widened(OP, (&a, &b, Out(&result)), |backend, (a, b, result)| match role {
                Role::Input => kernel!(backend.local_input_grad(&self.params, a, b, result)),
                Role::Output => kernel!(backend.local_forward(&self.params, a, b, result)),
                Role::Weight => kernel!(backend.local_weight_grad(&self.params, a, b, result)),
            })?;
        }
        Ok(step.finish(result, move |back| {
            back.each(|input| {
                let other = back.input(1 - input)?;
                let pick = |source| if source == role { back.grad() } else { &other };
                self.run(roles[input], roles[input].sources().map(pick))
            })
        }))
    }

    /// The forward pass in ops that frozen and exported models have.
    fn composed(&self, input: &Tensor, weight: &Tensor) -> Result<Tensor> {
        let [rows, columns] = self.params.axes();
        let padded = input.pad(&[rows, columns].map(|axis| axis.padding.map(|n| n as isize)), 0)?;
        let windows = padded.unfold(2, rows.kernel, rows.stride)?;
        let windows = windows.unfold(3, columns.kernel, columns.stride)?;
        let windows = windows.permute(&[2, 3, 0, 1, 4, 5])?.flatten(3, -1)?;
        windows.matmul(&weight.flatten(3, -1)?.transpose(2, 3)?)?.permute(&[2, 3, 0, 1])
    }
}
