//! The sums over paths of connectionist temporal classification.

use super::prelude::*;
use crate::backend::ctc::{BEFORE, NEVER};

const OP: &str = "ctc_loss";

/// Takes the scores `(N, T, S)` of each symbol in each frame, whether a path may skip to a symbol
/// `(N, S)`, and the frames that count `(N, 1)`. Paths start before the first frame at symbol 0.
/// It gives the logarithm of the sum over those that end at each symbol, in float64.
#[derive(Clone)]
pub struct CtcPaths;

fn arrange(inputs: &mut Inputs<Array>) -> Result<()> {
    (0..inputs.args.len())
        .try_for_each(|input| inputs.arrange(input, &Layout::row_major(inputs.get(input)?.rank())))
}

impl Operator for CtcPaths {
    fn name(&self) -> &str {
        OP
    }

    fn infer(&mut self, inputs: &Inputs<&Spec>) -> Result<Outputs> {
        let scores = inputs.get(0)?;
        check::float(OP, scores)?;
        let &[samples, frames, symbols] = scores.shape() else {
            bail!(Value, "{OP}: the scores need three dimensions")
        };
        let like = |shape: &[usize], dtype| {
            scores.sibling(shape, &Layout::row_major(shape.len())).map(|spec| spec.of(dtype))
        };
        for (input, len, dtype) in [(1, symbols, DType::Bool), (2, 1, DType::I64)] {
            check::same_spec(OP, inputs.get(input)?, &[samples, len], &like(&[], dtype)?)?;
        }
        Ok(smallvec![
            Output::New(like(&[samples, symbols], DType::F64)?),
            Output::Saved(like(&[samples, 1 + frames, BEFORE + symbols], DType::F64)?)
        ])
    }

    fn has_kernel(&self, inputs: &Inputs<&Spec>) -> bool {
        inputs.tensors().all(check::suits_cpu_kernel)
    }

    fn arrange(&self, inputs: &mut Inputs<Array>) -> Result<()> {
        arrange(inputs)
    }

    fn save(&self, saving: &mut Saving) {
        (0..3).for_each(|input| _ = saving.input(input, &[0]));
    }

    fn run(&self, inputs: &Inputs<Array>, outputs: &[Array]) -> Result<()> {
        let sources = (inputs.get(0)?, inputs.get(1)?, inputs.get(2)?);
        launch(OP, (sources, (Out(&outputs[0]), Out(&outputs[1]))), |backend, (inputs, results)| {
            backend.cpu().ctc_paths(inputs.into(), results.into())
        })
    }

    fn gradient(&self, back: &Backward) -> Result<Gradients> {
        if is_grad_enabled() {
            return back.through_decomposition();
        }
        let sums = back.extras().next().expect("infer has asked for them");
        let inputs = [&sums, &back.input(1)?, &back.input(2)?, back.grad()];
        back.each(|_| apply(CtcPathsGrad(back.input(0)?.dtype()), &inputs.map(Arg::Tensor)))
    }

    fn decompose(&self, inputs: &Inputs<Tensor>) -> Result<Results> {
        let (scores, may_skip) = (inputs.get(0)?.to_dtype(DType::F64)?, inputs.get(1)?);
        let (sizes, device) = (scores.sizes(), scores.device());
        let [frames, symbols] =
            [1, 2].map(|axis| sizes[axis].pin("ctc_loss loops").to_i64() as usize);
        let start = Tensor::filled(
            smallvec![sizes[0].clone(), 1.into()],
            Some(0.into()),
            DType::F64,
            device,
        )?;
        let mut sums = start.pad(&[[0, symbols as isize - 1]], NEVER)?;
        let each_frame = if frames == 0 { vec![] } else { scores.split(&vec![1; frames], 1)? };
        for (frame, score) in each_frame.iter().enumerate() {
            let earlier = sums.pad(&[[BEFORE as isize, 0]], NEVER)?;
            let skips = may_skip.choose(&earlier.narrow(1, 0, symbols)?, NEVER)?;
            let ways = Tensor::stack(&[sums.clone(), earlier.narrow(1, 1, symbols)?, skips], 0)?;
            let peak = ways.detach().amax(&[0], false)?;
            let total = ways.sub(&peak)?.exp()?.sum(&[0], false)?.log()?.add(&peak)?;
            let later = total.add(&score.squeeze(&[1])?)?;
            sums = inputs.get(2)?.gt(frame as i64)?.choose(&later, &sums)?;
        }
        one(Ok(sums))
    }
}

/// Takes the sums that [`CtcPaths`] saved, its other inputs and the gradient of its result. It
/// holds the dtype of the scores.
#[derive(Clone)]
struct CtcPathsGrad(DType);

impl Operator for CtcPathsGrad {
    fn name(&self) -> &str {
        OP
    }

    fn infer(&mut self, inputs: &Inputs<&Spec>) -> Result<Outputs> {
        let (sums, shape) = (inputs.get(0)?, inputs.get(1)?.shape());
        check::same_spec(OP, inputs.get(3)?, shape, sums)?;
        new_output(sums.sibling(&[shape[0], sums.shape()[1] - 1, shape[1]], &[0, 1, 2])?.of(self.0))
    }

    fn arrange(&self, inputs: &mut Inputs<Array>) -> Result<()> {
        arrange(inputs)
    }

    fn run(&self, inputs: &Inputs<Array>, outputs: &[Array]) -> Result<()> {
        let sources = (inputs.get(0)?, inputs.get(1)?, inputs.get(2)?, inputs.get(3)?);
        launch(OP, (sources, Out(&outputs[0])), |backend, (inputs, of_scores)| {
            backend.cpu().ctc_paths_grad(inputs.into(), of_scores)
        })
    }
}
