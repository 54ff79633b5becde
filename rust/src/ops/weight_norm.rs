//! A weight from a direction and a length for each slice along its first axis.

use super::prelude::*;

const OP: &str = "weight_norm";

/// Takes the directions, and lengths of shape `(N, 1, ...)`. It saves the norms of the directions.
#[derive(Clone)]
pub struct WeightNorm;

/// The order in memory that the kernels need, which keeps that within a slice.
fn slice_by_slice(directions: &Spec) -> Dims {
    let mut order = directions.layout.order();
    order.sort_by_key(|&axis| axis > 0);
    order
}

/// One spec like the directions, and one like the lengths.
fn results(inputs: &Inputs<&Spec>) -> Result<[Spec; 2]> {
    let directions = inputs.get(0)?;
    let weight = directions.sibling(directions.shape(), &slice_by_slice(directions))?;
    Ok([weight, inputs.get(1)?.dense(directions.dtype)?])
}

fn arrange(inputs: &mut Inputs<Array>) -> Result<()> {
    let order = slice_by_slice(inputs.get(0)?);
    (0..inputs.args.len()).try_for_each(|input| inputs.arrange(input, &order))
}

impl Operator for WeightNorm {
    fn name(&self) -> &str {
        OP
    }

    fn infer(&mut self, inputs: &Inputs<&Spec>) -> Result<Outputs> {
        let directions = inputs.get(0)?;
        check::float(OP, directions)?;
        ensure!(directions.rank() > 1, Value, "{OP}: the weight needs at least two dimensions");
        let mut shape = dims_of(directions.shape());
        shape[1..].fill(1);
        check::same_spec(OP, inputs.get(1)?, &shape, directions)?;
        let [weight, norms] = results(inputs)?;
        Ok(smallvec![Output::New(weight), Output::Saved(norms)])
    }

    fn has_kernel(&self, inputs: &Inputs<&Spec>) -> bool {
        inputs.tensors().all(check::suits_cpu_kernel)
    }

    fn arrange(&self, inputs: &mut Inputs<Array>) -> Result<()> {
        arrange(inputs)
    }

    fn save(&self, saving: &mut Saving) {
        saving.input(0, &[0, 1]).input(1, &[0, 1]);
    }

    fn run(&self, inputs: &Inputs<Array>, outputs: &[Array]) -> Result<()> {
        let args = ((inputs.get(0)?, inputs.get(1)?), (Out(&outputs[0]), Out(&outputs[1])));
        launch(OP, args, |backend, (inputs, results)| {
            backend.cpu().weight_norm(inputs.into(), results.into())
        })
    }

    fn gradient(&self, back: &Backward) -> Result<Gradients> {
        if is_grad_enabled() {
            return back.through_decomposition();
        }
        let norms = back.extras().next().expect("infer has asked for them");
        let inputs = [&back.input(0)?, &back.input(1)?, &norms, back.grad()];
        Ok(apply_all(&mut WeightNormGrad, &inputs.map(Arg::Tensor))?
            .into_iter()
            .map(Some)
            .collect())
    }

    fn decompose(&self, inputs: &Inputs<Tensor>) -> Result<Results> {
        let directions = inputs.get(0)?;
        let within: Vec<_> = (1..directions.rank() as isize).collect();
        one(directions.mul(&inputs.get(1)?.div(&directions.l2_norm(&within, true)?)?))
    }

    fn nominal_order(&self) -> NominalOrder {
        NominalOrder::LikeInputs
    }
}

/// Takes the inputs of [`WeightNorm`], its norms and the gradient of its result.
#[derive(Clone)]
struct WeightNormGrad;

impl Operator for WeightNormGrad {
    fn name(&self) -> &str {
        OP
    }

    fn infer(&mut self, inputs: &Inputs<&Spec>) -> Result<Outputs> {
        check::same_spec(OP, inputs.get(3)?, inputs.get(0)?.shape(), inputs.get(0)?)?;
        Ok(results(inputs)?.into_iter().map(Output::New).collect())
    }

    fn arrange(&self, inputs: &mut Inputs<Array>) -> Result<()> {
        arrange(inputs)
    }

    fn run(&self, inputs: &Inputs<Array>, outputs: &[Array]) -> Result<()> {
        if postpone(self, inputs, outputs)? {
            return Ok(());
        }
        let sources = (inputs.get(0)?, inputs.get(1)?, inputs.get(2)?, inputs.get(3)?);
        launch(OP, (sources, (Out(&outputs[0]), Out(&outputs[1]))), |backend, (inputs, results)| {
            backend.cpu().weight_norm_grad(inputs.into(), results.into())
        })
    }
}
