//! Random fills and dropout.

use crate::backend::{Distribution, View, ViewMut, dropout_threshold};
use crate::base::{RandomKey, Result};
use crate::cuda::array::{address, float_bits};
use crate::cuda::function::ArgsLayout;
use crate::cuda::gpu::Gpu;
use crate::cuda::jit::{Kernel, KernelArgs};

#[repr(C)]
struct RandomArgs {
    output: u64,
    input: u64,
    count: usize,
    seed: u64,
    stream: u64,
    parameters: [u64; 2],
}

impl KernelArgs for RandomArgs {
    const DECLARED: (&str, &str) = ("random.cu", "RandomArgs");
    const LAYOUT: ArgsLayout =
        ArgsLayout { key_offset: Some(std::mem::offset_of!(Self, seed)), ..ArgsLayout::PLAIN };
}

impl RandomArgs {
    fn new(RandomKey { seed, stream }: RandomKey, output: &View, parameters: [u64; 2]) -> Self {
        Self { output: address(output), input: 0, count: output.numel(), seed, stream, parameters }
    }
}

impl Gpu {
    pub fn random(
        &self,
        distribution: Distribution,
        key: RandomKey,
        output: ViewMut,
    ) -> Result<()> {
        let dtype = output.dtype();
        let bits = |value| float_bits(value, dtype);
        let (function, parameters) = match distribution {
            Distribution::Uniform { low, high } => ("random_uniform", [low, high].map(bits)),
            Distribution::Normal { mean, std } => ("random_normal", [mean, std].map(bits)),
            Distribution::Integer { low, high } => ("random_integer", [low as u64, high as u64]),
        };
        let args = RandomArgs::new(key, &output, parameters);
        self.launch_over(
            &Kernel::new(function).storing(dtype),
            args.count.div_ceil(16 / dtype.size()),
            &args,
        )
    }

    pub fn dropout(&self, p: f64, key: RandomKey, input: View, output: ViewMut) -> Result<()> {
        let parameters =
            [float_bits(1.0 / (1.0 - p), input.dtype().widened()), dropout_threshold(p).into()];
        let args =
            RandomArgs { input: address(&input), ..RandomArgs::new(key, &output, parameters) };
        let kernel = Kernel::new("dropout").storing(input.dtype());
        self.launch_over(&kernel, args.count.div_ceil(4), &args)
    }
}
