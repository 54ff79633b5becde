//! Larger tensors made of smaller ones.

use super::operand::result_order;
use super::prelude::*;

/// Joins its inputs along an axis. Their other sizes must agree; their dtypes are promoted.
#[derive(Clone, Serialize, Deserialize)]
pub struct Cat {
    pub axis: isize,
    /// Where each input starts, and where the last ends.
    #[serde(skip)]
    starts: Dims,
}

impl Operator for Cat {
    fn name(&self) -> &str {
        "cat"
    }

    fn infer(&mut self, inputs: &Inputs<&Spec>) -> Result<Outputs> {
        let first = inputs.get(0)?;
        let along = check::settle_axis("cat", &mut self.axis, first.rank())?;
        let (mut shape, mut dtype) = (first.layout.shape.clone(), first.dtype);
        (shape[along], self.starts) = (0, [0][..].into());
        for part in inputs.tensors() {
            let agrees = |axis: usize| axis == along || part.shape()[axis] == shape[axis];
            ensure!(
                part.rank() == shape.len() && (0..shape.len()).all(agrees),
                Value,
                "cat: shapes {} and {} must be equal apart from dimension {along}",
                Tuple(first.shape()),
                Tuple(part.shape())
            );
            let (here, there) = (first.device, part.device);
            ensure!(here == there, Device, "cat: got tensors on {here} and {there}");
            (shape[along], dtype) =
                (shape[along].saturating_add(part.shape()[along]), dtype.promoted(part.dtype));
            self.starts.push(shape[along]);
        }
        let order = result_order(shape.len(), inputs.tensors().map(|part| &part.layout));
        new_output(Spec { layout: Layout::dense(&shape, &order)?, dtype, device: first.device })
    }

    fn writes_anywhere(&self) -> bool {
        true
    }

    fn run(&self, inputs: &Inputs<Array>, outputs: &[Array]) -> Result<()> {
        let (along, output) = (self.axis as usize, &outputs[0]);
        inputs.tensors().zip(&self.starts).try_for_each(|(part, &start)| {
            let place = output.layout.slice(along, start, part.shape()[along], 1);
            Out(&output.with_layout(place)).copy_from(part)
        })
    }

    fn gradient(&self, back: &Backward) -> Result<Gradients> {
        back.each(|part| {
            let [start, end] = [part, part + 1].map(|place| self.starts[place] as isize);
            back.grad().slice_between(self.axis, start, end, 1)
        })
    }

    fn nominal_order(&self) -> NominalOrder {
        NominalOrder::LikeImages
    }
}

impl Tensor {
    /// Joins tensors along an axis. Their other sizes must agree; their dtypes are promoted.
    pub fn cat(inputs: &[Self], axis: isize) -> Result<Self> {
        let Some(dtype) = inputs.iter().map(Self::dtype).reduce(DType::promoted) else {
            bail!(Value, "cat: got no tensors, but needs at least one");
        };
        // A tensor of shape (0,) joins any others, which lets a loop start from nothing.
        let are_vectors = inputs.iter().all(|input| input.rank() == 1);
        let counts = |input: &&Self| {
            are_vectors
                || input.rank() != 1
                || !input
                    .sizes()
                    .iter()
                    .all(|size| size.equals(0).holds("cat skips an empty vector"))
        };
        let parts: Vec<Arg<_>> = inputs.iter().filter(counts).map(Arg::from).collect();
        apply(Cat { axis, starts: Dims::new() }, &parts)?.to_dtype(dtype)
    }

    /// Joins tensors of one shape along a new axis.
    pub fn stack(inputs: &[Self], axis: isize) -> Result<Self> {
        let mut shapes = inputs.iter().map(|input| input.layout().shape);
        let Some(shape) = shapes.next() else {
            bail!(Value, "stack: got no tensors, but needs at least one");
        };
        if let Some(other) = shapes.find(|other| *other != shape) {
            bail!(Value, "stack: needs one shape, but got {} and {}", Tuple(&shape), Tuple(&other));
        }
        let parts = inputs.iter().map(|input| input.unsqueeze(axis));
        Self::cat(&parts.collect::<Result<Vec<_>>>()?, axis)
    }
}
