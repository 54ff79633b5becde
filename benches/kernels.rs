//! Times the kernels through the crate's public ops: `cargo bench [filter]`.
#![allow(missing_docs)]

use std::time::{Duration, Instant};

use criterion::{BatchSize, Criterion, Throughput, criterion_group, criterion_main};
use faltung::autograd::{BackwardOptions, grad};
use faltung::internal::for_each;
use faltung::optim::{Adam, AdamOptions};
use faltung::{
    BatchNormOptions, ConvOptions, DType, Device, Distribution, Generator, PoolOptions, Result,
    Tensor, no_grad,
};
use rayon::prelude::*;

fn noise(shape: &[usize]) -> Tensor {
    let normal = Distribution::Normal { mean: 0.0, std: 1.0 };
    Tensor::random(normal, shape, DType::F32, Device::Cpu, &Generator::new(0)).unwrap()
}

fn activations(shape: &[usize]) -> Tensor {
    noise(shape).channels_last().unwrap()
}

/// Times an op, and then the gradient of each input. `work` is the op's operations or elements.
fn passes(
    c: &mut Criterion,
    name: &str,
    work: usize,
    inputs: &[(&str, &Tensor)],
    op: impl Fn() -> Result<Tensor>,
) {
    let mut group = c.benchmark_group(name);
    group.throughput(Throughput::Elements(work as u64));
    group.bench_function("forward", |b| b.iter(|| no_grad(&op).unwrap()));
    inputs.iter().for_each(|(_, input)| input.set_requires_grad(true).unwrap());
    let output = op().unwrap();
    let seed = no_grad(|| output.duplicate()).unwrap();
    let options = BackwardOptions { retain_graph: true, ..Default::default() };
    for &(label, input) in inputs {
        let wanted = std::slice::from_ref(input);
        group.bench_function(format!("{label} gradient"), |b| {
            b.iter(|| grad(&[(&output, Some(&seed))], wanted, options).unwrap());
        });
    }
}

fn convolutions(c: &mut Criterion) {
    for (name, input, weight, stride, groups) in [
        ("conv 3x3", [8, 64, 56, 56], [64, 64, 3, 3], 1, 1),
        ("conv 1x1", [8, 256, 28, 28], [64, 256, 1, 1], 1, 1),
        ("conv stem", [8, 3, 224, 224], [64, 3, 7, 7], 2, 1),
        ("conv depthwise", [8, 144, 56, 56], [144, 1, 3, 3], 1, 144),
        ("conv 1-D", [8, 128, 1, 2048], [128, 128, 1, 7], 1, 1),
    ] {
        let (x, w) = (activations(&input), noise(&weight));
        let padding = faltung::Padding::Same;
        let options = ConvOptions { stride: [stride; 2], padding, groups, ..Default::default() };
        let op = || x.conv2d(&w, None, &options);
        let work = 2 * op().unwrap().numel() * w.numel() / weight[0];
        passes(c, name, work, &[("input", &x), ("weight", &w)], op);
    }
}

fn matmul(c: &mut Criterion) {
    let (x, w) = (noise(&[256, 1024]), noise(&[512, 1024]));
    let work = 2 * 256 * w.numel();
    passes(c, "linear", work, &[("input", &x), ("weight", &w)], || x.linear(&w, None));
}

fn memory_bound(c: &mut Criterion) {
    let x = activations(&[16, 64, 56, 56]);
    let mut unary = |name: &str, op: &dyn Fn() -> Result<Tensor>| {
        passes(c, name, x.numel(), &[("input", &x)], op);
    };
    unary("relu", &|| x.relu());
    unary("gelu", &|| x.gelu());
    unary("channel sums", &|| x.sum(&[0, 2, 3], false));
    unary("max pool", &|| x.max_pool(&PoolOptions::new([2, 2])));
    unary("batch norm and relu", &|| x.batch_norm(&BatchNormOptions::default())?.relu());
    unary("softmax", &|| x.softmax(1));
    unary("dropout", &|| x.dropout(0.5));
}

fn adam(c: &mut Criterion) {
    let parameters = [(); 16].map(|()| noise(&[256, 256, 3]));
    parameters.iter().for_each(|p| p.set_grad(Some(&noise(&p.shape()))).unwrap());
    let mut optimizer = Adam::new(parameters, AdamOptions::default());
    c.bench_function("adam step", |b| b.iter(|| optimizer.step().unwrap()));
}

/// A job of eight tasks after some serial work, as between two ops, on our pool and on plain rayon.
fn thread_pool(c: &mut Criterion) {
    let work = |micros: f64| {
        let end = Instant::now() + Duration::from_secs_f64(micros * 1e-6);
        while Instant::now() < end {}
    };
    for micros in [20.0, 200.0, 2000.0] {
        let (mut group, task) =
            (c.benchmark_group(format!("job of {micros} us")), |_| work(micros / 8.0));
        let jobs: [(_, &dyn Fn()); 2] =
            [("pool", &|| for_each(8, task)), ("rayon", &|| (0..8).into_par_iter().for_each(task))];
        for (name, job) in jobs {
            group.bench_function(name, |b| {
                b.iter_batched(|| work(20.0), |()| job(), BatchSize::PerIteration)
            });
        }
    }
}

criterion_group!(benches, convolutions, matmul, memory_bound, adam, thread_pool);
criterion_main!(benches);
