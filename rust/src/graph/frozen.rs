//! A model that only runs forward.

use std::sync::Arc;

use super::program::Program;
use super::{Constants, Graph, Stream, file};
use crate::base::{DType, Device, Result, error};
use crate::storage::{Array, Input as Value};
use crate::tensor::{Tensor, trace};

/// A trained model, optimised for inference. Python's `faltung.freeze` makes one and saves it.
///
/// It is immutable, so any number of threads may run it at once, and a clone is cheap.
///
/// ```no_run
/// use faltung::{DType, Device, Frozen, Tensor};
///
/// let model = Frozen::from_bytes(&std::fs::read("model.safetensors")?, Device::Cpu)?;
/// let images = Tensor::zeros(&[8, 3, 224, 224], DType::F32, Device::Cpu)?;
/// let scores = model.run(&[images])?.remove(0);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Frozen(Arc<Parts>);

struct Parts {
    graph: Graph,
    constants: Constants,
    program: Program,
}

impl Frozen {
    /// Reads the contents of a frozen file.
    pub fn from_bytes(bytes: &[u8], device: Device) -> Result<Self> {
        let (graph, constants) = file::read(bytes)?;
        Self::new(graph, &constants, device)
    }

    /// The contents of its file.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        file::write(&self.0.graph, &self.0.constants)
    }

    /// From a graph as JSON, and constants that nobody will write to.
    #[doc(hidden)]
    pub fn from_parts(
        graph: &str,
        constants: Vec<(String, Tensor)>,
        device: Device,
    ) -> Result<Self> {
        let constants =
            constants.into_iter().map(|(name, tensor)| (name, tensor.array())).collect();
        Self::new(file::parse(graph)?, &constants, device)
    }

    fn new(graph: Graph, constants: &Constants, device: Device) -> Result<Self> {
        graph.check(constants).map_err(file::damaged)?;
        trace::observe(None, || {
            let moved = |(name, array): (&String, &Array)| {
                Ok((name.clone(), Tensor::from(array.clone()).to_device(device)?.array()))
            };
            let constants = constants.iter().map(moved).collect::<Result<_>>()?;
            let program = Program::new(&graph, &constants, device)?;
            Ok(Self(Arc::new(Parts { graph, constants, program })))
        })
    }

    /// The same model on another device.
    pub fn to_device(&self, device: Device) -> Result<Self> {
        Self::new(self.0.graph.clone(), &self.0.constants, device)
    }

    /// Where its weights are, and its inputs must be.
    pub fn device(&self) -> Device {
        self.0.program.device
    }

    /// The dtype of each input, and the shape that it had in the example.
    pub fn inputs(&self) -> Vec<(DType, Vec<usize>)> {
        self.0.graph.inputs().iter().map(|node| (node.dtype, node.shape.clone())).collect()
    }

    /// How Python nests the outputs, as JSON.
    #[doc(hidden)]
    pub fn nesting(&self) -> String {
        self.0.graph.nesting.to_string()
    }

    /// The names of the kernels that a call runs.
    #[doc(hidden)]
    pub fn kernels(&self) -> Vec<String> {
        use super::program::Kernel::{Conv, Plain};
        let names = self.0.program.steps.iter().filter_map(|step| match &step.kernel {
            Plain(op) => Some(op.name()),
            Conv(conv) => Some(conv.name().into()),
            _ => None,
        });
        names.collect()
    }

    /// Computes the outputs, in the order in which the model returned them.
    ///
    /// Inputs may differ from the example in batch size, length or image size. For sizes that the
    /// recording does not cover, the error's kind is [`Unsupported`](crate::ErrorKind::Unsupported).
    pub fn run(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        inputs.iter().try_for_each(|input| input.check_readable("a frozen model"))?;
        let inputs: Vec<_> = inputs.iter().map(Tensor::array).collect();
        trace::observe(None, || {
            let values = self.0.program.run(&inputs, false)?;
            let output = |&index: &usize| {
                let array = values[index].as_ref().and_then(Value::array);
                let array = array.ok_or_else(|| error!(Value, "an output is no tensor"))?;
                // The caller may write to it, so it must share nothing with a weight or an input.
                let own = array.is_unique();
                Ok(if own { array.clone() } else { array.copied(&array.layout().order())? }.into())
            };
            self.0.program.outputs.iter().map(output).collect()
        })
    }

    /// Starts to run a model of one input chunk by chunk, along the given axis of that input.
    pub fn stream(&self, time_axis: usize) -> Result<Stream> {
        Stream::new(self.clone(), time_axis)
    }

    pub(super) fn program(&self) -> &Program {
        &self.0.program
    }
}
