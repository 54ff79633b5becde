//! Runs one convolution with candle: `FOLDER TRANSPOSED STRIDE PADDING DILATION GROUPS`.
//!
//! The folder holds `input.npy`, `weight.npy` and `bias.npy`, and gets `output.npy`. After that each
//! line of standard input runs the layer again, and is answered with the seconds that it took.

use std::path::Path;
use std::time::Instant;

use candle_core::Tensor;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let args: Vec<_> = std::env::args().collect();
    let numbers = args[2..].iter().map(|arg| arg.parse()).collect::<Result<Vec<usize>, _>>()?;
    let [transposed, stride, padding, dilation, groups] = numbers[..] else {
        return Err("expected a folder and five numbers".into());
    };
    let folder = Path::new(&args[1]);
    let read = |name| Tensor::read_npy(folder.join(name));
    let (x, w, bias) = (read("input.npy")?, read("weight.npy")?, read("bias.npy")?);
    let layer = || {
        match (x.rank(), transposed) {
            (3, 0) => x.conv1d(&w, padding, stride, dilation, groups),
            (3, _) => x.conv_transpose1d(&w, padding, 0, stride, dilation, groups),
            (_, 0) => x.conv2d(&w, padding, stride, dilation, groups),
            (_, _) => x.conv_transpose2d(&w, padding, 0, stride, dilation),
        }?
        .broadcast_add(&bias)
    };
    layer()?.write_npy(folder.join("output.npy"))?;
    println!("ready");
    for _ in std::io::stdin().lines() {
        let start = Instant::now();
        layer()?;
        println!("{}", start.elapsed().as_secs_f64());
    }
    Ok(())
}
