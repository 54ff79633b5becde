//! Reading images and volumes at the positions of a grid.

mod by_ops;

use super::prelude::*;
use crate::base::{GridFilter, Sampling};

const OP: &str = "grid_sample";

/// Takes images `(N, C, H, W)` and a grid `(N, H', W', 2)`, or the same with a depth.
#[derive(Clone, Serialize, Deserialize)]
pub struct GridSample {
    /// The filter and the padding.
    pub sampling: Sampling,
}

/// The images and the result's gradient get channels last.
fn arrange(inputs: &mut Inputs<Array>) -> Result<()> {
    let rank = inputs.get(0)?.rank();
    inputs.arrange(1, &Layout::row_major(rank))?;
    [0, 2].into_iter().try_for_each(|input| inputs.arrange(input, &Layout::innermost(1, rank)))
}

impl GridSample {
    /// Whether the CPU's kernels can number the pixels of images of this shape.
    pub(crate) fn can_number(shape: &[usize]) -> bool {
        let sides = &shape[2..];
        sides.iter().all(|&side| side <= 1 << 22) && sides.iter().product::<usize>() < 1 << 31
    }
}

impl Operator for GridSample {
    fn name(&self) -> &str {
        OP
    }

    fn infer(&mut self, inputs: &Inputs<&Spec>) -> Result<Outputs> {
        let (input, grid) = (inputs.get(0)?, inputs.get(1)?);
        let (shape, rank) = (input.shape(), input.rank());
        ensure!(
            rank == 4 || (rank == 5 && self.sampling.filter != GridFilter::Cubic),
            Value,
            "{OP}: needs images (N, C, H, W), or volumes unless it is bicubic, but got shape {}",
            Tuple(shape)
        );
        ensure!(
            grid.rank() == rank
                && [grid.shape()[0], grid.shape()[rank - 1]] == [shape[0], rank - 2]
                && !shape[2..].contains(&0),
            Value,
            "{OP}: cannot sample an input of shape {} with a grid of shape {}; the input must not \
             be empty, and the grid needs its batch size and a last size of {}",
            Tuple(shape),
            Tuple(grid.shape()),
            rank - 2
        );
        check::float(OP, input)?;
        check::same_dtype(OP, input, "grid", grid)?;
        let result = [&shape[..2], &grid.shape()[1..rank - 1]].concat();
        new_output(input.sibling(&result, &Layout::innermost(1, rank))?)
    }

    fn has_kernel(&self, inputs: &Inputs<&Spec>) -> bool {
        inputs.tensors().all(check::suits_cpu_kernel)
            && inputs.optional(0).is_some_and(|images| Self::can_number(images.shape()))
    }

    fn arrange(&self, inputs: &mut Inputs<Array>) -> Result<()> {
        arrange(inputs)
    }

    fn save(&self, saving: &mut Saving) {
        saving.input(0, &[0, 1]).input(1, &[0, 1]);
    }

    fn run(&self, inputs: &Inputs<Array>, outputs: &[Array]) -> Result<()> {
        launch(OP, ((inputs.get(0)?, inputs.get(1)?), Out(&outputs[0])), |backend, (inputs, y)| {
            backend.cpu().grid_sample(self.sampling, inputs.into(), y)
        })
    }

    fn gradient(&self, back: &Backward) -> Result<Gradients> {
        if is_grad_enabled() {
            return back.through_decomposition();
        }
        let inputs = [&back.input(0)?, &back.input(1)?, back.grad()];
        let mut op = GridSampleGrad(self.sampling, (0..2).filter(|&of| back.needed[of]).collect());
        let mut gradients = apply_all(&mut op, &inputs.map(Arg::Tensor))?.into_iter();
        back.each(|_| Ok(gradients.next().expect("there is one for each that is needed")))
    }

    fn decompose(&self, inputs: &Inputs<Tensor>) -> Result<Results> {
        one(by_ops::sample(inputs.get(0)?, inputs.get(1)?, self.sampling))
    }
}

/// The gradients of these inputs of [`GridSample`], from both inputs and the gradient of the result.
#[derive(Clone)]
struct GridSampleGrad(Sampling, SmallVec<[usize; 2]>);

impl Operator for GridSampleGrad {
    fn name(&self) -> &str {
        OP
    }

    fn infer(&mut self, inputs: &Inputs<&Spec>) -> Result<Outputs> {
        let (images, grid) = (inputs.get(0)?, inputs.get(1)?);
        let rank = images.rank();
        let result = [&images.shape()[..2], &grid.shape()[1..rank - 1]].concat();
        check::same_spec(OP, inputs.get(2)?, &result, images)?;
        let gradient = |&input: &usize| match input {
            0 => images.sibling(images.shape(), &Layout::innermost(1, rank)),
            _ => grid.sibling(grid.shape(), &Layout::row_major(rank)),
        };
        self.1.iter().map(|input| gradient(input).map(Output::New)).collect()
    }

    fn arrange(&self, inputs: &mut Inputs<Array>) -> Result<()> {
        arrange(inputs)
    }

    fn run(&self, inputs: &Inputs<Array>, outputs: &[Array]) -> Result<()> {
        let sources = (inputs.get(0)?, inputs.get(1)?, inputs.get(2)?);
        self.1.iter().zip(outputs).try_for_each(|(input, output)| {
            launch(OP, (sources, Out(output)), |backend, (inputs, gradient)| match input {
                0 => backend.cpu().sampled_images_grad(self.0, inputs.into(), gradient),
                _ => backend.cpu().grid_grad(self.0, inputs.into(), gradient),
            })
        })
    }
}
