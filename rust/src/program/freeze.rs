//! Freezing a Rust closure, as Python's `faltung.freeze` freezes a module.

use std::panic::Location;

use serde_json::json;

use super::Frozen;
use crate::backend::Distribution;
use crate::base::{Result, Tuple, ensure};
use crate::graph::{Recorded, Recorder, RecorderOptions};
use crate::storage::Generator;
use crate::tensor::Tensor;
use crate::tensor::observer::is_observed;

/// Records what `forward` computes from inputs like `example`, as a model for inference.
///
/// `forward` runs twice, without gradients: on a copy of the example, and on other values of the
/// same shapes. Any other tensor that it uses is copied into the model, so later training does not
/// change the result. The model is on the device of the first input.
///
/// ```
/// use faltung::{ConvOptions, Device, Frozen, Tensor, freeze};
///
/// let weight = Tensor::from_slice(&[-1f32, 1.0], &[1, 1, 2])?;
/// let example = Tensor::from_slice(&[0f32; 4], &[1, 1, 4])?;
/// let model = freeze(&[example], |inputs| {
///     Ok(vec![inputs[0].conv1d(&weight, None, &ConvOptions::default())?])
/// })?;
///
/// let loaded = Frozen::from_bytes(&model.to_bytes()?, Device::Cpu)?;
/// let shorter = Tensor::from_slice(&[1f32, 4.0, 9.0], &[1, 1, 3])?;
/// assert_eq!(loaded.run(&[shorter])?[0].to_vec::<f32>()?, [3.0, 5.0]);
/// # Ok::<(), faltung::Error>(())
/// ```
///
/// # Other sizes
///
/// The model accepts other batch sizes, lengths and image sizes. But once `forward` reads the
/// [`shape`](Tensor::shape) or [`numel`](Tensor::numel) of a tensor, [`Frozen::run`] refuses inputs
/// that would give that tensor another shape. To keep sizes free, use [`flatten`](Tensor::flatten),
/// [`unsqueeze`](Tensor::unsqueeze), or a size of -1 in [`reshape`](Tensor::reshape).
///
/// Only what `forward` does with its arguments on the calling thread is recorded. A size that it
/// gets in another way, such as from `example` itself, is a constant. So is the answer of
/// [`is_contiguous`](Tensor::is_contiguous) and of similar questions about memory.
///
/// # Errors
///
/// The kind is [`Unsupported`](crate::ErrorKind::Unsupported) if `forward` reads values that depend
/// on its inputs, draws random numbers or keeps state from call to call. An error that `forward`
/// returns is passed on.
#[track_caller]
pub fn freeze(
    example: &[Tensor],
    mut forward: impl FnMut(&[Tensor]) -> Result<Vec<Tensor>>,
) -> Result<Frozen> {
    let caller = Location::caller();
    ensure!(!is_observed(), Unsupported, "freeze: cannot start while another model is recorded");
    ensure!(!example.is_empty(), Value, "freeze: the example must have at least one tensor");
    for input in example {
        let shape = input.shape();
        ensure!(
            input.numel() > 0,
            Value,
            "freeze: the example has no elements, with shape {}",
            Tuple(&shape)
        );
    }

    // Copies, since `forward` may write to its inputs, and one tensor may be given twice.
    let copies = example.iter().map(|input| input.detach().duplicate());
    let first = record(&copies.collect::<Result<Vec<_>>>()?, &mut forward, caller)?;
    let generator = Generator::new(0);
    let others = example.iter().map(|input| perturbed(&input.detach(), &generator));
    let second = record(&others.collect::<Result<Vec<_>>>()?, &mut forward, caller)?;
    // Whatever the recorder cannot see enters the graph as a constant, which then differs.
    ensure!(
        first.digest == second.digest,
        Unsupported,
        "freeze: forward does something else on each call, so it keeps state, draws numbers \
         outside faltung, or computes on another thread"
    );

    let copied = |(name, tensor): (String, Tensor)| Ok((name, tensor.duplicate()?));
    let constants = second.constants.into_iter().map(copied).collect::<Result<_>>()?;
    Frozen::from_parts(&second.graph, constants, example[0].device())
}

fn record(
    inputs: &[Tensor],
    forward: &mut dyn FnMut(&[Tensor]) -> Result<Vec<Tensor>>,
    caller: &'static Location,
) -> Result<Recorded> {
    let options = RecorderOptions {
        feature: "freeze".into(),
        fixed: vec![],
        ops: None,
        locate: Box::new(move || format!("{}:{}", caller.file(), caller.line())),
        identify: Box::new(|| None),
    };
    let recorder = Recorder::new(inputs, options);
    let outputs = recorder.run(|| forward(inputs))?;
    // Python returns one output as a tensor, and several as a tuple.
    let nesting = match outputs.len() {
        1 => json!(0),
        count => json!({ "tuple": (0..count).collect::<Vec<_>>() }),
    };
    ensure!(!outputs.is_empty(), Value, "freeze: forward must return at least one tensor");
    recorder.finish(&outputs, &nesting.to_string(), &[])
}

/// A copy with its values shuffled, so that indices stay valid, and with noise if they are floats.
fn perturbed(input: &Tensor, generator: &Generator) -> Result<Tensor> {
    let (count, dtype, device) = (input.numel(), input.dtype(), input.device());
    let order = Tensor::randperm(count, device, generator)?;
    let mut values = input.reshape(&[-1])?.index_select(0, &order)?;
    if dtype.is_float() {
        let noise = Distribution::Uniform { low: 0.0, high: 1.0 / 64.0 };
        values = values.add(&Tensor::random(noise, &[count], dtype, device, generator)?)?;
    }
    let copy = input.duplicate()?;
    copy.copy_from(&values.reshaped(&input.shape())?).map(|()| copy)
}
