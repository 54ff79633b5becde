//! Locally connected filtering. The derivatives of each of its three passes are the other two.

use super::prelude::*;
use crate::backend::Role;
use crate::base::{ConvOptions, Error, Padding, ParamsConv2D};
use crate::storage::launch_widened;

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
        let (input, weight) = (self.snapshot(true), weight.snapshot(true));
        let (sizes, filters) = (input.layout().shape, weight.layout());
        let shape = &filters.shape;
        ensure!(
            shape.len() == 6,
            Value,
            "{OP}: expected a weight (OH, OW, O, C, KH, KW), but got shape {}",
            Tuple(shape)
        );
        let options = ConvOptions { stride, padding, ..Default::default() };
        let params = ParamsConv2D::new(&sizes, &shape[2..], &options)
            .map_err(|why| Error::new(why.kind(), why.to_string().replacen("conv2d", OP, 1)))?;
        let outputs = &params.output_shape()[1..];
        ensure!(
            shape[..2] == outputs[1..],
            Value,
            "{OP}: an input of shape {} has {} output positions, but the weight has shape {}",
            Tuple(&sizes),
            Tuple(&outputs[1..]),
            Tuple(shape)
        );
        check::float(OP, &input.array())?;
        check::same_dtype(OP, &input.array(), "weight", &weight.array())?;
        let bias = bias.map(|bias| bias.snapshot(true));
        if let Some(bias) = bias.as_ref().map(Self::array) {
            ensure!(
                bias.shape() == outputs,
                Value,
                "{OP}: the bias has shape {}, but {} is needed",
                Tuple(bias.shape()),
                Tuple(outputs)
            );
            check::same_dtype(OP, &input.array(), "bias", &bias)?;
        }
        let pass = Local { params, role: Role::Output, filters_outermost: filters.order()[0] == 2 };
        let batch = if sizes.len() == 4 { input } else { input.unsqueeze(0)? };
        let mut output = apply(pass, &[(&batch).into(), (&weight).into()])?;
        if let Some(bias) = bias {
            output = output.add(&bias.unsqueeze(0)?.arranged(&Layout::innermost(1, 4))?)?;
        }
        if sizes.len() == 4 { Ok(output) } else { output.squeeze(&[0]) }
    }
}

/// One of the three passes.
#[derive(Clone, Copy)]
struct Local {
    params: ParamsConv2D,
    role: Role,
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
}

impl Operator for Local {
    fn name(&self) -> &str {
        OP
    }

    fn infer(&mut self, inputs: &Inputs<&Spec>) -> Result<Outputs> {
        for (index, role) in self.role.sources().into_iter().enumerate() {
            check::same_spec(OP, inputs.get(index)?, &self.shape(role), inputs.get(0)?)?;
        }
        let order = match self.role {
            Role::Weight if self.filters_outermost => Dims::from_slice(&[2, 0, 1, 3, 4, 5]),
            Role::Weight => Layout::row_major(6),
            _ => Layout::innermost(1, 4),
        };
        new_output(inputs.get(0)?.sibling(&self.shape(self.role), &order)?)
    }

    fn arrange(&self, inputs: &mut Inputs<Array>) -> Result<()> {
        inputs.arrange(0, &Layout::innermost(1, 4))?;
        match self.role {
            Role::Weight => inputs.arrange(1, &Layout::innermost(1, 4)),
            _ if inputs.get(1)?.layout.without(&[0, 1, 2]).is_contiguous() => Ok(()),
            _ => inputs.arrange(1, &Layout::row_major(6)),
        }
    }

    fn save(&self, saving: &mut Saving) {
        saving.input(0, &[1]).input(1, &[0]);
    }

    fn run(&self, inputs: &Inputs<Array>, outputs: &[Array]) -> Result<()> {
        let (a, b, result) = (inputs.get(0)?, inputs.get(1)?, Out(&outputs[0]));
        if a.is_empty() || b.is_empty() {
            return result.fill(0);
        }
        launch_widened(OP, (a, b, result), |backend, (a, b, result)| {
            kernel!(backend.local(&self.params, self.role, [a, b], result))
        })
    }

    fn gradient(&self, back: &Backward) -> Result<Gradients> {
        back.each(|input| {
            let pass = Self { role: self.role.sources()[input], ..*self };
            apply(pass, &self.role.reversed(input, back.grad(), &back.input(1 - input)?))
        })
    }

    fn decompose(&self, inputs: &Inputs<Tensor>) -> Result<Results> {
        ensure!(self.role == Role::Output, Unsupported, "{OP}: its gradients need their kernels");
        let (input, weight, [rows, columns]) = (inputs.get(0)?, inputs.get(1)?, self.params.axes());
        for size in input.sizes()[1..].iter().chain(&weight.sizes()) {
            size.pin("local_conv2d has filters for each position of one size of input");
        }
        let padded = input.pad(&[rows, columns].map(|axis| axis.padding.map(|n| n as isize)), 0)?;
        let windows = padded.unfold(2, rows.kernel, rows.stride)?;
        let windows = windows.unfold(3, columns.kernel, columns.stride)?;
        let windows = windows.permute(&[2, 3, 0, 1, 4, 5])?.flatten(3, -1)?;
        one(windows.matmul(&weight.flatten(3, -1)?.transpose(2, 3)?)?.permute(&[2, 3, 0, 1]))
    }
}
