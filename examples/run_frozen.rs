//! Runs a model that `faltung.freeze(...).save(path)` wrote, without Python.
//!
//! ```text
//! cargo run --release --example run_frozen -- MODEL [SHAPE [VALUES]]
//! ```
//!
//! `SHAPE` is like `1,3,224,224`, and defaults to that of the example. `VALUES` is a file of raw
//! little-endian float32, as NumPy's `tofile` writes it; without one the input is a sine wave.

use std::error::Error;
use std::process::ExitCode;
use std::time::Instant;
use std::{env, fs};

use faltung::{Device, Frozen, Tensor};

fn run(args: &[String]) -> Result<(), Box<dyn Error>> {
    let read = |path: &String| fs::read(path).map_err(|error| format!("{path}: {error}"));
    let path = args.first().ok_or("usage: run_frozen MODEL [SHAPE [VALUES]]")?;
    let model = Frozen::from_bytes(&read(path)?, Device::Cpu)?;

    let (dtype, mut shape) = model.inputs().remove(0);
    if let Some(text) = args.get(1) {
        let sizes: Result<_, _> = text.split(',').map(str::parse).collect();
        shape = sizes.map_err(|_| format!("'{text}' is no shape, such as 1,3,224,224"))?;
    }
    let values: Vec<f32> = match args.get(2) {
        Some(path) => read(path)?.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect(),
        None => {
            let count = Tensor::empty(&shape, dtype, Device::Cpu)?.numel();
            (0..count).map(|index| (index as f32 / 10.0).sin() / 4.0).collect()
        }
    };
    let input = Tensor::from_slice(&values, &shape)?.to_dtype(dtype)?;

    let start = Instant::now();
    let outputs = model.run(&[input])?;
    println!("ran in {:.2?}", start.elapsed());
    for output in outputs {
        let values = output.to_vec::<f32>()?;
        println!("{output:?} starts with {:?}", &values[..values.len().min(8)]);
    }
    Ok(())
}

fn main() -> ExitCode {
    match run(&env::args().skip(1).collect::<Vec<_>>()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error}");
            ExitCode::FAILURE
        }
    }
}
