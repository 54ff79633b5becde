//! Softmax and the norms, within frames. Their results are in the wide dtype.

use super::primitives::wide;
use super::{Argument, Builder, number, operand, optional, port};
use crate::backend::{Pointwise, Reduction};
use crate::base::Result;
use crate::ops::SampleNorm;
use crate::program::stream::signal::Port;

impl Builder<'_> {
    fn binary(&mut self, op: Pointwise, a: &Port, b: &Port) -> Result<Port> {
        self.map(op, &[operand(a), operand(b)])
    }

    pub fn softmax(&mut self, port: &Port, axis: usize, log: bool) -> Result<Port> {
        let peaks = self.reduce(Reduction::Max, port, &[axis])?;
        let lowered = self.binary(Pointwise::Sub, port, &peaks)?;
        let powers = self.map(Pointwise::Exp, &[operand(&lowered)])?;
        let sums = self.reduce(Reduction::Sum, &powers, &[axis])?;
        if !log {
            return self.binary(Pointwise::Div, &powers, &sums);
        }
        let logs = self.map(Pointwise::Log, &[operand(&sums)])?;
        self.binary(Pointwise::Sub, &lowered, &logs)
    }

    /// The deviations from the mean over some axes, and the variance.
    pub fn moments(
        &mut self,
        port: &Port,
        axes: &[usize],
        correction: f64,
    ) -> Result<(Port, Port)> {
        let (mean, count) = (self.mean(port, axes)?, axes.iter().map(|&axis| port.shape()[axis]));
        let deviations = self.binary(Pointwise::Sub, port, &mean)?;
        let squares = self.reduce(Reduction::SumSquares, &deviations, axes)?;
        let freedom = (count.product::<usize>() as f64 - correction).max(0.0);
        Ok((deviations, self.map(Pointwise::Div, &[operand(&squares), number(freedom)])?))
    }

    fn inverse_deviation(&mut self, variance: &Port, eps: f64) -> Result<Port> {
        let raised = self.map(Pointwise::Add, &[operand(variance), number(eps)])?;
        self.map(Pointwise::Rsqrt, &[operand(&raised)])
    }

    fn standardized(&mut self, port: &Port, axes: &[usize], eps: f64) -> Result<Port> {
        // Centring twice takes out the rounding of the first mean, which a small variance magnifies.
        let rough = self.mean(port, axes)?;
        let centred = self.binary(Pointwise::Sub, port, &rough)?;
        let (deviations, variance) = self.moments(&centred, axes, 0.0)?;
        let scale = self.inverse_deviation(&variance, eps)?;
        self.binary(Pointwise::Mul, &deviations, &scale)
    }

    /// An optional operand in the wide dtype, with so many axes of size 1 after its own.
    fn factor(&mut self, port: Option<&Port>, trailing: usize) -> Result<Option<Port>> {
        let Some(port) = port else { return Ok(None) };
        let layout = (0..trailing).fold(port.layout.clone(), |x, _| x.unsqueeze(x.rank()));
        self.cast(&port.with_layout(layout), wide(port.dtype)).map(Some)
    }

    /// Applies the weight and the bias that are the second and third operands.
    fn affine(&mut self, mut result: Port, operands: &[Argument], trailing: usize) -> Result<Port> {
        for (op, index) in [(Pointwise::Mul, 1), (Pointwise::Add, 2)] {
            if let Some(values) = self.factor(optional(operands, index), trailing)? {
                result = self.binary(op, &result, &values)?;
            }
        }
        Ok(result)
    }

    pub fn batch_norm(&mut self, operands: &[Argument], eps: f64) -> Result<Port> {
        let (input, trailing) = (port(operands, 0)?, port(operands, 0)?.rank() - 2);
        let [weight, bias, mean, variance] =
            [1, 2, 3, 4].map(|i| self.factor(optional(operands, i), trailing));
        let (Some(mean), Some(variance)) = (mean?, variance?) else {
            let axes: Vec<_> = (0..input.rank()).filter(|&axis| axis != 1).collect();
            let result = self.standardized(input, &axes, eps)?;
            return self.affine(result, operands, trailing);
        };
        let mut scale = self.inverse_deviation(&variance, eps)?;
        if let Some(weight) = weight? {
            scale = self.binary(Pointwise::Mul, &scale, &weight)?;
        }
        let shift = bias?.as_ref().map_or(number(0.0), operand);
        self.map(Pointwise::Normalize, &[operand(input), operand(&mean), operand(&scale), shift])
    }

    pub fn sample_norm(&mut self, op: &SampleNorm, operands: &[Argument]) -> Result<Port> {
        let (input, rank) = (port(operands, 0)?, port(operands, 0)?.rank());
        if let Some(count) = op.axes {
            let result =
                self.standardized(input, &(rank - count..rank).collect::<Vec<_>>(), op.eps)?;
            return self.affine(result, operands, 0);
        }
        let (shape, groups) = (input.shape(), op.groups.unwrap_or(input.shape()[1]));
        let grouped = self.reshaped(
            input,
            &[&[shape[0], groups, shape[1] / groups.max(1)], &shape[2..]].concat(),
        )?;
        let result = self.standardized(&grouped, &(2..=rank).collect::<Vec<_>>(), op.eps)?;
        let result = self.reshaped(&result, shape)?;
        self.affine(result, operands, rank - 2)
    }
}
