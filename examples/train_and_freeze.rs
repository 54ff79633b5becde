//! Trains a small ConvNet to tell horizontal from vertical stripes, freezes it, saves it and loads
//! it again, all without Python.
//!
//! ```text
//! cargo run --release --example train_and_freeze -- [PATH]
//! ```
//!
//! `PATH` defaults to `stripes.safetensors`. Python's `faltung.load` reads the same file.

use std::error::Error;
use std::{env, fs};

use faltung::optim::{Adam, AdamOptions};
use faltung::{
    ClassLossOptions, ConvOptions, DType, Device, Distribution, Frozen, Generator, PoolOptions,
    Result, Tensor, freeze,
};

/// The weight and bias of a convolution or a linear layer.
struct Layer {
    weight: Tensor,
    bias: Tensor,
}

impl Layer {
    /// `shape` is `[outputs, inputs, ...]`. The weights get He's initialisation.
    fn new(shape: &[usize], generator: &Generator) -> Result<Self> {
        let fan_in: usize = shape[1..].iter().product();
        let weight = normal(shape, (2.0 / fan_in as f64).sqrt(), generator)?;
        let bias = Tensor::zeros(&shape[..1], DType::F32, Device::Cpu)?;
        Ok(Self { weight: weight.into_parameter()?, bias: bias.into_parameter()? })
    }
}

struct Network([Layer; 3]);

impl Network {
    fn new(generator: &Generator) -> Result<Self> {
        Ok(Self([
            Layer::new(&[8, 1, 3, 3], generator)?,
            Layer::new(&[16, 8, 3, 3], generator)?,
            Layer::new(&[2, 16], generator)?,
        ]))
    }

    fn parameters(&self) -> impl Iterator<Item = Tensor> {
        self.0.iter().flat_map(|layer| [layer.weight.clone(), layer.bias.clone()])
    }

    /// From images `(N, 1, H, W)` to scores `(N, 2)`.
    fn forward(&self, images: &Tensor) -> Result<Tensor> {
        let [first, second, head] = &self.0;
        let padded = ConvOptions { padding: 1.into(), ..Default::default() };
        images
            .conv2d(&first.weight, Some(&first.bias), &padded)?
            .relu()?
            .max_pool(&PoolOptions::new([2, 2]))?
            .conv2d(&second.weight, Some(&second.bias), &padded)?
            .relu()?
            .mean(&[2, 3], false)?
            .linear(&head.weight, Some(&head.bias))
    }
}

fn normal(shape: &[usize], std: f64, generator: &Generator) -> Result<Tensor> {
    let distribution = Distribution::Normal { mean: 0.0, std };
    Tensor::random(distribution, shape, DType::F32, Device::Cpu, generator)
}

/// Noisy square images and their labels: 0 for horizontal stripes, and 1 for vertical ones.
fn stripes(count: usize, side: usize, generator: &Generator) -> Result<(Tensor, Tensor)> {
    let labels: Vec<i64> = (0..count as i64).map(|index| index % 2).collect();
    let phases = normal(&[count], 3.0, generator)?.to_vec::<f32>()?;
    let mut pixels = Vec::with_capacity(count * side * side);
    for (&label, phase) in labels.iter().zip(phases) {
        for pixel in 0..side * side {
            let position = if label == 0 { pixel / side } else { pixel % side };
            pixels.push((position as f32 + phase).sin());
        }
    }
    let shape = [count, 1, side, side];
    let images = Tensor::from_slice(&pixels, &shape)?.add(&normal(&shape, 0.5, generator)?)?;
    Ok((images, Tensor::from_slice(&labels, &[count])?))
}

fn main() -> std::result::Result<(), Box<dyn Error>> {
    let path = env::args().nth(1).unwrap_or("stripes.safetensors".into());
    let generator = Generator::new(0);

    let network = Network::new(&generator)?;
    let mut adam = Adam::new(network.parameters(), AdamOptions { lr: 0.01, ..Default::default() });
    for step in 0..=60 {
        let (images, labels) = stripes(32, 16, &generator)?;
        let loss =
            network.forward(&images)?.cross_entropy(&labels, &ClassLossOptions::default())?;
        adam.zero_grad()?;
        loss.backward()?;
        adam.step()?;
        if step % 20 == 0 {
            println!("step {step}: loss {:.4}", loss.to_vec::<f32>()?[0]);
        }
    }

    let example = Tensor::zeros(&[1, 1, 16, 16], DType::F32, Device::Cpu)?;
    let frozen = freeze(&[example], |inputs| Ok(vec![network.forward(&inputs[0])?]))?;
    fs::write(&path, frozen.to_bytes()?).map_err(|error| format!("{path}: {error}"))?;

    // The file takes other batch and image sizes than those of the example.
    let loaded = Frozen::from_bytes(&fs::read(&path)?, Device::Cpu)?;
    let (images, labels) = stripes(200, 24, &generator)?;
    let expected = network.forward(&images)?;
    let scores = loaded.run(&[images])?.remove(0);
    let errors = scores.sub(&expected)?.to_vec::<f32>()?;
    assert!(errors.iter().all(|error| error.abs() < 1e-4), "the file gives other scores");

    let guesses = scores.argmax(Some(1), false)?.to_vec::<i64>()?;
    let right = guesses.iter().zip(labels.to_vec::<i64>()?).filter(|(a, b)| *a == b).count();
    println!("{path} gets {right} of 200 new images right");
    assert!(right >= 190, "the network has not learnt the task");
    Ok(())
}
