//! A model that only runs forward.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::branches::{Conditions, Outcomes};
use super::stream::Pipelines;
use super::{Kernel, Program, Stream};
use crate::base::{ConvAlgorithm, DType, Device, Dims, Layout, Result, Tuple, ensure, error};
use crate::graph::{Constants, Graph, file};
use crate::ops::conv_algorithm;
use crate::storage::Array;
use crate::storage::queue::{self, Captured};
use crate::tensor::Tensor;
use crate::tensor::observer::observe;

/// For how many shapes of its inputs a model remembers its plan.
const REMEMBERED_SHAPES: usize = 8;

/// A trained model, optimised for inference. [`freeze`](crate::freeze) makes one, as does Python's
/// `faltung.freeze`.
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
    device: Device,
    /// Folding copies weights, which a model that is only saved or streamed can do without.
    program: OnceLock<Program>,
    conditions: OnceLock<Conditions>,
    /// Latest first.
    known: Mutex<VecDeque<Arc<Known>>>,
    streams: Pipelines,
}

/// What has been worked out for some shapes of the inputs.
struct Known {
    /// Those of all values, which begin with the inputs.
    shapes: Vec<Dims>,
    /// There is no plan if an op needs values in order to say what it does.
    plans: Mutex<Vec<(Situation, Option<Arc<Captured>>)>>,
}

/// The order of each input's axes in memory, the algorithm that was asked for, and the branches.
type Situation = (Vec<Dims>, ConvAlgorithm, Outcomes);

impl Known {
    fn new(shapes: Vec<Dims>) -> Arc<Self> {
        Arc::new(Self { shapes, plans: Mutex::default() })
    }
}

impl Frozen {
    /// Reads the contents of a frozen file.
    pub fn from_bytes(bytes: &[u8], device: Device) -> Result<Self> {
        let (graph, constants) = file::read(bytes)?;
        let model = Self::new(graph, &constants, device)?;
        model.program().map(drop).map(|()| model)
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

    fn new(mut graph: Graph, constants: &Constants, device: Device) -> Result<Self> {
        graph.check(constants).map_err(file::damaged)?;
        graph.place(device);
        let example: Vec<Dims> = graph.inputs().iter().map(|node| node.shape[..].into()).collect();
        let shapes = graph.shapes(&example, device).map_err(file::damaged)?;
        let as_recorded =
            graph.nodes.iter().zip(&shapes).all(|(node, shape)| node.shape == shape[..]);
        as_recorded
            .then_some(())
            .ok_or_else(|| file::damaged("a value does not have its recorded shape"))?;
        let moved = |(name, array): (&String, &Array)| {
            let array = match array.device == device {
                true => array.clone(),
                false => array.converted(array.dtype, device)?,
            };
            // Or a plan would take the tasks that it waits for as its own.
            array.materialize().map(|()| (name.clone(), array))
        };
        let constants = constants.iter().map(moved).collect::<Result<_>>()?;
        let (program, known) = (OnceLock::new(), VecDeque::from([Known::new(shapes)]).into());
        let (conditions, streams) = (OnceLock::new(), Pipelines::default());
        Ok(Self(Arc::new(Parts { graph, constants, device, program, conditions, known, streams })))
    }

    pub(super) fn graph(&self) -> &Graph {
        &self.0.graph
    }

    pub(super) fn streams(&self) -> &Pipelines {
        &self.0.streams
    }

    /// A program that computes these values.
    pub(super) fn compile(&self, wanted: Vec<usize>, for_stream: bool) -> Result<Program> {
        let Parts { graph, constants, device, .. } = &*self.0;
        observe(None, || {
            queue::in_mode(None, || Program::new(graph, constants, wanted, *device, for_stream))
        })
    }

    fn program(&self) -> Result<&Program> {
        if let Some(program) = self.0.program.get() {
            return Ok(program);
        }
        let program = self.compile(self.0.graph.outputs.clone(), false)?;
        Ok(self.0.program.get_or_init(|| program))
    }

    /// The same model on another device.
    pub fn to_device(&self, device: Device) -> Result<Self> {
        Self::new(self.0.graph.clone(), &self.0.constants, device)
    }

    /// Where its weights are, and its inputs must be.
    pub fn device(&self) -> Device {
        self.0.device
    }

    /// The dtype of each input, and the shape that it had in the example.
    pub fn inputs(&self) -> Vec<(DType, Vec<usize>)> {
        self.0.graph.inputs().iter().map(|node| (node.dtype, node.shape.clone())).collect()
    }

    /// The dtype of each output, and the shape that it had for the example.
    pub fn outputs(&self) -> Vec<(DType, Vec<usize>)> {
        let nodes = self.0.graph.outputs.iter().map(|&output| &self.0.graph.nodes[output]);
        nodes.map(|node| (node.dtype, node.shape.clone())).collect()
    }

    /// How Python nests the outputs, as JSON.
    #[doc(hidden)]
    pub fn nesting(&self) -> String {
        self.0.graph.nesting.to_string()
    }

    /// The names of the kernels that a call runs.
    #[doc(hidden)]
    pub fn kernels(&self) -> Result<Vec<String>> {
        use crate::tensor::Operator;
        let names = self.program()?.steps.iter().filter_map(|step| match &step.kernel {
            Kernel::Plain(op) => Some(op.name().into()),
            Kernel::Derived(op) => Some(op.name().into()),
            Kernel::Conv(conv) => Some(conv.name().into()),
            _ => None,
        });
        Ok(names.collect())
    }

    /// Why these axes of these inputs, changed together, must keep the example's size, if they must.
    #[doc(hidden)]
    pub fn obstacle(&self, axes: &[(usize, usize)]) -> Option<String> {
        self.0.graph.obstacle(axes, self.0.device)
    }

    /// Computes the outputs, in the order in which the model returned them.
    ///
    /// Inputs may differ from the example in batch size, length or image size. For sizes that the
    /// recording does not cover, the error's kind is [`Unsupported`](crate::ErrorKind::Unsupported).
    pub fn run(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        inputs.iter().try_for_each(|input| input.check_readable("a frozen model"))?;
        let inputs: Vec<_> = inputs.iter().map(Tensor::array).collect();
        let arrays = observe(None, || queue::in_mode(None, || self.compute(&inputs)))?;
        let output = |array: &Array| {
            // The caller may write to it, so it must share nothing with a weight or an input.
            let own = if array.is_unique() {
                array.clone()
            } else {
                array.copied(&array.layout.order())?
            };
            Ok(Tensor::from(own).with_nominal_order(&Layout::row_major(array.rank())))
        };
        arrays.iter().map(output).collect()
    }

    fn compute(&self, inputs: &[Array]) -> Result<Vec<Array>> {
        let (known, program) = (self.known(inputs)?, self.program()?);
        let run = |inputs: &[Array], outcomes: &[(usize, bool)]| {
            let values = program.run(inputs, &known.shapes, outcomes)?;
            let output = |&index: &usize| {
                let array = values[index].tensor().cloned();
                array.ok_or_else(|| error!(Value, "an output is no tensor"))
            };
            self.0.graph.outputs.iter().map(output).collect()
        };
        if self.0.device != Device::Cpu {
            return run(inputs, &[]);
        }
        let dense = inputs.iter().map(|input| input.arranged(&input.layout.order()));
        let inputs = dense.collect::<Result<Vec<_>>>()?;
        let orders = inputs.iter().map(|input| input.layout.order()).collect();
        let conditions = self.0.conditions.get_or_init(|| Conditions::of(program));
        let situation = (orders, conv_algorithm(), conditions.decide(&inputs, &known.shapes)?);
        let mut plans = known.plans.lock();
        let index = plans.iter().position(|(own, _)| *own == situation).unwrap_or(plans.len());
        if index == plans.len() {
            let specs = inputs.iter().map(|x| x.dense(x.dtype)).collect::<Result<Vec<_>>>()?;
            let plan = Captured::new(&specs, |inputs| run(inputs, &situation.2));
            plans.push((situation, plan.ok().map(Arc::new)));
        }
        let plan = plans[index].1.clone();
        drop(plans);
        plan.map_or_else(|| run(&inputs, &[]), |plan| plan.run(&inputs))
    }

    /// Starts to run a model of one input chunk by chunk, along the given axis of that input.
    pub fn stream(&self, time_axis: usize) -> Result<Stream> {
        Stream::new(self, &[Some(time_axis)])
    }

    /// Checks the inputs, and gives the shape of every value for them.
    fn known(&self, inputs: &[Array]) -> Result<Arc<Known>> {
        self.check_inputs(inputs)?;
        let fits = |known: &&Arc<Known>| {
            known.shapes.iter().zip(inputs).all(|(shape, input)| *shape == input.layout.shape)
        };
        if let Some(known) = self.0.known.lock().iter().find(fits) {
            return Ok(known.clone());
        }
        let given: Vec<_> = inputs.iter().map(|input| input.layout.shape.clone()).collect();
        let known = Known::new(self.0.graph.shapes(&given, self.0.device)?);
        let mut all = self.0.known.lock();
        all.truncate(REMEMBERED_SHAPES - 1);
        all.push_front(known.clone());
        Ok(known)
    }

    fn check_inputs(&self, inputs: &[Array]) -> Result<()> {
        let (count, got) = (self.0.graph.inputs().len(), inputs.len());
        ensure!(count == got, Type, "the frozen model takes {count} inputs, but got {got}");
        for (node, input) in self.0.graph.inputs().iter().zip(inputs) {
            ensure!(
                input.dtype == node.dtype,
                Type,
                "the frozen model takes {}, but got {}; convert the input with to()",
                node.dtype,
                input.dtype
            );
            ensure!(
                input.device == self.0.device,
                Device,
                "the frozen model is on {}, but its input on {}; move one with to()",
                self.0.device,
                input.device
            );
            ensure!(
                input.rank() == node.shape.len(),
                Unsupported,
                "the frozen model takes {} dimensions, as in {}, but got the shape {}",
                node.shape.len(),
                Tuple(&node.shape),
                Tuple(input.shape())
            );
        }
        Ok(())
    }
}
