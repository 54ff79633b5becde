//! The kernels against plain loops, at sizes that cross the edges of tiles, leaves and tasks.
#![allow(unsafe_code)]

use super::Cpu;
use super::composites::{COMPOSITES, Composite};
use super::memory::Buffer;
use super::number::{Number, with_number};
use super::testing::Random;
use crate::backend::*;
use crate::base::{
    DType, Dims, ErrorKind, Layout, ParamsPool, PoolOptions, RandomKey, Scalar, philox,
};

const KEY: RandomKey = RandomKey { seed: 7, stream: 3 };
const NCHW: [usize; 4] = [0, 1, 2, 3];
const NHWC: [usize; 4] = [0, 2, 3, 1];
const SHAPES: [[usize; 4]; 6] = [
    [1, 1, 1, 1],
    [2, 3, 37, 41],
    [3, 70, 5, 7],
    [2, 1100, 1, 3],
    [5, 24, 33, 19],
    [9, 1, 8, 1030],
];

/// A host array. Tests read and write it as `f64`, in row-major order.
struct Array {
    memory: Buffer<u64>,
    address: *mut u8,
    dtype: DType,
    layout: Layout,
}

fn indices(shape: &[usize]) -> impl Iterator<Item = Dims> {
    (0..shape.iter().product()).map(move |mut flat: usize| {
        let mut index = Dims::from_slice(shape);
        for position in index.iter_mut().rev() {
            (*position, flat) = (flat % *position, flat / *position);
        }
        index
    })
}

impl Array {
    /// Holds small whole numbers, whose sums are exact.
    fn new(dtype: DType, shape: &[usize], order: &[usize]) -> Self {
        let layout = Layout::dense(shape, order).unwrap();
        let mut memory = Buffer::<u64>::new(layout.numel()).unwrap();
        let array = Self { address: memory.as_mut_ptr().cast(), memory, dtype, layout };
        array.with(|place| f64::from(philox(KEY, place as u64)[dtype.size() % 3] % 7))
    }

    fn vector(len: usize) -> Self {
        Self::new(DType::F32, &[len], &[0])
    }

    /// Sets each element from its place in memory.
    fn with(self, value: impl Fn(usize) -> f64) -> Self {
        for place in 0..self.memory.len() {
            // SAFETY: the memory has room for that many elements of any dtype.
            with_number!(self.dtype, T => unsafe {
                *self.address.cast::<T>().add(place) = T::from_f64(value(place));
            });
        }
        self
    }

    fn relaid(self, change: impl Fn(&Layout) -> Layout) -> Self {
        Self { layout: change(&self.layout), ..self }
    }

    fn view(&self) -> View<'_> {
        // SAFETY: the layouts that the tests make stay within the memory.
        unsafe { View::new(self.address, self.dtype, &self.layout.shape, &self.layout.strides) }
    }

    fn out(&self) -> ViewMut<'_> {
        // SAFETY: the tests keep to the kernels' contracts.
        unsafe { ViewMut::new(self.view()) }
    }

    fn at(&self, index: &[usize]) -> f64 {
        let place: usize = index.iter().zip(&self.layout.strides).map(|(i, step)| i * step).sum();
        assert!(place < self.memory.len());
        // SAFETY: just checked.
        with_number!(self.dtype, T => unsafe { *self.address.cast::<T>().add(place) }.cast())
    }

    fn values(&self) -> Vec<f64> {
        indices(&self.layout.shape).map(|index| self.at(&index)).collect()
    }
}

/// Dense both ways, with gaps, per channel and per pixel.
fn layouts(dtype: DType, shape: [usize; 4]) -> [Array; 5] {
    let [n, c, h, w] = shape;
    let broadcast = |layout: &Layout| layout.broadcast_to(&shape).unwrap();
    [
        Array::new(dtype, &shape, &NCHW),
        Array::new(dtype, &shape, &NHWC),
        Array::new(dtype, &[n, c, h, 2 * w], &NCHW).relaid(|layout| layout.slice(3, 0, w, 2)),
        Array::new(dtype, &[1, c, 1, 1], &NCHW).relaid(broadcast),
        Array::new(dtype, &[n, 1, h, w], &NCHW).relaid(broadcast),
    ]
}

#[track_caller]
fn assert_close(got: &[f64], want: &[f64], tolerance: f64) {
    assert_eq!(got.len(), want.len());
    for (place, (got, want)) in got.iter().zip(want).enumerate() {
        let close = got == want || (got - want).abs() <= tolerance * want.abs().max(1.0);
        assert!(close, "{got} is not {want}, at {place}");
    }
}

#[test]
fn copies_and_maps_take_any_strides_and_dtypes() {
    use DType::{F32, F64, I64, U8};
    for shape in SHAPES {
        for (from, to) in [(F32, F32), (U8, F32), (I64, I64), (F32, F64)] {
            for input in layouts(from, shape) {
                let values = input.values();
                let tripled: Vec<_> = values.iter().map(|value| 3.0 * value).collect();
                for output in &layouts(to, shape)[..3] {
                    let (input, two) = (Source::View(input.view()), Source::Scalar(Scalar::Int(2)));
                    Cpu.copy(input, output.out()).unwrap();
                    assert_close(&output.values(), &values, 0.0);
                    let inputs = [Source::View(output.view()), input, two];
                    Cpu.map(Pointwise::AddScaled, to, &inputs, output.out()).unwrap();
                    assert_close(&output.values(), &tripled, 0.0);
                }
            }
        }
    }
}

#[test]
fn copies_take_stacks_of_small_tiles() {
    let orders = [[0, 1, 2], [0, 2, 1], [1, 0, 2]];
    let sizes = [[2, 24], [3, 17], [2, 5], [3, 3], [4, 9], [1, 12], [16, 16]];
    for (dtype, [rows, columns]) in
        [DType::U8, DType::F32, DType::I64].into_iter().flat_map(|x| sizes.map(|size| (x, size)))
    {
        // The gaps keep the tiles of a stack from merging into one.
        let stack = |order: &[usize]| {
            let twice = Array::new(dtype, &[14, rows, columns], order);
            twice.relaid(|layout| layout.slice(0, 0, 7, 2))
        };
        for (from, to) in orders.into_iter().flat_map(|from| orders.map(|to| (from, to))) {
            let (input, output) = (stack(&from), stack(&to).with(|_| 9.0));
            Cpu.copy(Source::View(input.view()), output.out()).unwrap();
            assert_close(&output.values(), &input.values(), 0.0);
            let whole = output.relaid(|_| Layout::dense(&[14, rows, columns], &to).unwrap());
            let untouched = whole.values().iter().filter(|&&value| value == 9.0).count();
            assert_eq!(untouched, 7 * rows * columns);
        }
    }
}

#[test]
fn a_chain_gives_the_bits_of_its_links_one_by_one() {
    use Pointwise::{Add, Addcmul, Clamp, Mul, Normalize, Relu, Sigmoid, Sub, Tanh};
    let mut random = Random(1);
    let more = [[1, 256, 1, 7], [1, 16, 33, 3], [1, 600, 2, 2], [2, 40, 1, 32], [2, 24, 51, 47]];
    // The inputs and outputs to pick from: 0 to 4 are the `layouts`, 5 is `sliced` and 6 is `gate`.
    // Rows are joined only if no operand crosses them. Tiles merge in the last three kinds: across,
    // down, and down each image.
    let kinds: [[&[usize]; 2]; 5] = [
        [&[0, 1, 2, 3, 4, 5, 6], &[0, 1, 2, 5]],
        [&[1, 1, 3, 4, 5], &[1, 5]],
        [&[1], &[1]],
        [&[1, 3], &[1]],
        [&[1, 3, 6], &[1]],
    ];
    let mut unused: Vec<_> = COMPOSITES.iter().collect();
    let draws = |shape| [kinds; 3].into_iter().flatten().map(move |kind| (shape, kind));
    for (shape, [inputs, outputs]) in SHAPES.into_iter().chain(more).flat_map(draws) {
        let sliced = || {
            let wider = [shape[0], shape[1] + 5, shape[2], shape[3]];
            Array::new(DType::F32, &wider, &NHWC).relaid(|layout| layout.slice(1, 0, shape[1], 1))
        };
        let gate = || {
            let own = Array::new(DType::F32, &[shape[0], shape[1], 1, 1], &NHWC);
            own.relaid(|layout| layout.broadcast_to(&shape).unwrap())
        };
        let arrays = || layouts(DType::F32, shape).into_iter().chain([sliced(), gate()]);
        let all: Vec<_> = arrays().collect();
        let output = arrays().nth(random.pick(outputs)).unwrap();
        let inputs: Vec<_> =
            (0..random.between(1, 9)).map(|_| all[random.pick(inputs)].view()).collect();
        let (mut chain, mut results) = (Chain::default(), Vec::<Array>::new());
        // Each formula, with the operand that takes the result before.
        let mut formulas = vec![];
        while formulas.len() < Chain::MOST_LINKS {
            let composite = &COMPOSITES[random.between(0, COMPOSITES.len() - 1)];
            let single =
                random.pick(&[Add, Sub, Mul, Tanh, Relu, Sigmoid, Clamp, Addcmul, Normalize]);
            match random.between(0, 1) {
                0 => formulas.push((single, 0)),
                _ => formulas.extend([(composite.first, 0)].iter().chain(composite.later)),
            }
        }
        formulas.truncate(random.between(1, Chain::MOST_LINKS));
        for (index, (op, onward)) in formulas.into_iter().enumerate() {
            let term = |place: usize| match random.between(0, 3) {
                _ if place == onward && index > 0 => Term::Link(index - 1),
                0 if index > 0 => Term::Link(random.between(0, index - 1)),
                1 => Term::Number(Constant(random.pick(&[0.3, -2.0]))),
                _ => Term::Input(random.between(0, inputs.len() - 1)),
            };
            let link = Link { op, terms: (0..op.inputs().len()).map(term).collect() };
            let source = |term: &Term| match *term {
                Term::Input(input) => Source::View(inputs[input]),
                Term::Number(number) => Source::Scalar(number.0.into()),
                Term::Link(earlier) => Source::View(results[earlier].view()),
            };
            let result = Array::new(DType::F32, &shape, &NHWC);
            let sources: Vec<_> = link.terms.iter().map(source).collect();
            Cpu.map(op, DType::F32, &sources, result.out()).unwrap();
            results.push(result);
            chain.links.push(link);
        }
        Cpu.chain(&chain, &inputs, output.out()).unwrap();
        let bits = |array: &Array| {
            array.values().iter().map(|x| (!x.is_nan()).then(|| x.to_bits())).collect::<Vec<_>>()
        };
        assert!(bits(&output) == bits(&results[results.len() - 1]), "{shape:?}: {chain:?}");
        let mut start = 0;
        while start < chain.links.len() {
            let used = Composite::at(&chain, start);
            unused.retain(|&other| used.is_none_or(|used| !std::ptr::eq(used, other)));
            start += used.map_or(1, Composite::links);
        }
    }
    assert!(unused.is_empty(), "{:?} never ran as one loop", unused[0].later);
}

#[test]
fn moments_keep_the_spread_beside_a_large_mean() {
    for (rows, columns, gap) in [(1, 1, 0), (7, 33, 2), (1025, 16, 0), (9000, 40, 24)] {
        for mean in [0.0, -3e4] {
            let input = Array::new(DType::F32, &[rows, columns + gap], &[0, 1])
                .with(|place| mean + f64::from(philox(KEY, place as u64)[0] % 1000) / 300.0)
                .relaid(|layout| layout.slice(1, 0, columns, 1));
            let sums = Array::new(DType::F64, &[2, columns], &[0, 1]);
            Cpu.moments(input.view(), sums.out()).unwrap();
            let results = Array::new(DType::F32, &[6, columns], &[0, 1]);
            Cpu.statistics_of_moments(sums.view(), [rows, 1], 0.01, [None; 2], results.out());
            let of_column = |column| {
                let values = || (0..rows).map(|row| input.at(&[row, column]));
                let mean = values().sum::<f64>() / rows as f64;
                let variance = values().map(|x| (x - mean).powi(2)).sum::<f64>() / rows as f64;
                (mean, (variance + 0.01).powf(-0.5))
            };
            let (means, inv_stds): (Vec<_>, Vec<_>) = (0..columns).map(of_column).unzip();
            assert_close(&results.values()[..2 * columns], &[means, inv_stds].concat(), 1e-6);
        }
    }
}

#[test]
fn every_set_of_axes_reduces() {
    for shape in SHAPES {
        for (from, to) in [(DType::F32, DType::F32), (DType::U8, DType::I64)] {
            for input in layouts(from, shape) {
                let values = input.values();
                for reduced in 0..16 {
                    let kept =
                        NCHW.map(|axis| if reduced >> axis & 1 == 1 { 1 } else { shape[axis] });
                    let places = Layout::contiguous(&kept).unwrap().broadcast_to(&shape).unwrap();
                    let mut want = vec![0.0; kept.iter().product()];
                    for (index, value) in indices(&shape).zip(&values) {
                        want[(0..4).map(|i| index[i] * places.strides[i]).sum::<usize>()] += value;
                    }
                    let output = Array::new(to, &kept, &NCHW);
                    Cpu.reduce(Reduction::Sum, input.view(), output.out()).unwrap();
                    assert_close(&output.values(), &want, 0.0);
                }
            }
        }
    }
}

#[test]
fn long_sums_keep_their_digits() {
    for width in [1, 3, 40] {
        let rows = (1 << 22) / width;
        let input = Array::new(DType::F32, &[rows, width], &[0, 1]).with(|_| 0.1);
        let output = Array::new(DType::F32, &[1, width], &[0, 1]);
        Cpu.reduce(Reduction::Sum, input.view(), output.out()).unwrap();
        assert_close(&output.values(), &vec![0.1 * rows as f64; width], 5e-7);
    }
}

#[test]
fn nan_wins_a_maximum_and_sorts_last() {
    for (len, nan) in [(3, 1), (45, 7), (45, 44), (5000, 2000)] {
        let input = Array::vector(len).with(|i| if i == nan { f64::NAN } else { -(i as f64) });
        let (value, place) = (Array::vector(1), Array::new(DType::I64, &[1], &[0]));
        let order = Array::new(DType::I64, &[len], &[0]);
        Cpu.reduce(Reduction::Max, input.view(), value.out()).unwrap();
        Cpu.arg_extreme(false, input.view(), 0, place.out()).unwrap();
        Cpu.arg_sort(true, 2, input.view(), order.out()).unwrap();
        assert!(value.at(&[0]).is_nan());
        assert_eq!([place.at(&[0]), order.at(&[0]), order.at(&[1])], [nan as f64, nan as f64, 0.0]);
    }
}

#[test]
fn scatter_is_the_transpose_of_gather() {
    let shape = [40, 7, 20, 16];
    for index in layouts(DType::I64, shape) {
        let [input, picked, sums] = [(); 3].map(|()| Array::new(DType::F32, &shape, &NCHW));
        Cpu.gather(input.view(), 1, index.view(), picked.out()).unwrap();
        Cpu.scatter(picked.view(), 1, index.view(), true, sums.out()).unwrap();
        let mut want = input.values();
        for at in indices(&shape) {
            let chosen = [at[0], index.at(&at) as usize, at[2], at[3]];
            assert_eq!(picked.at(&at), input.at(&chosen));
            want[(0..4).map(|i| chosen[i] * input.layout.strides[i]).sum::<usize>()] +=
                picked.at(&at);
        }
        assert_close(&sums.values(), &want, 0.0);
        let index = index.with(|_| -1.0);
        let error = Cpu.gather(input.view(), 1, index.view(), picked.out()).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Index);
    }
}

#[test]
fn pools_and_their_gradients_follow_the_windows() {
    for channels in [1, 6, 12, 40] {
        let shape = [3, channels, 23, 18];
        let sliding = |stride, dilation| {
            let options =
                PoolOptions { kernel: [3, 2], stride, padding: [1, 1], dilation, ceil_mode: true };
            ParamsPool::sliding("pool", &shape, &options).unwrap()
        };
        let adaptive = ParamsPool::adaptive("pool", &shape, [5, 25]).unwrap();
        for params in [sliding([2, 3], [1, 1]), sliding([1, 2], [2, 3]), adaptive] {
            let pooled = |dtype| Array::new(dtype, &params.output_shape(), &NHWC);
            let [x, dx] = [(); 2].map(|()| Array::new(DType::F32, &shape, &NHWC));
            let (y, g) = (pooled(DType::F32), pooled(DType::F32));
            let [mut maxima, mut means] = [vec![], vec![]];
            let [mut routed, mut spread] = [(); 2].map(|()| vec![0.0; x.layout.numel()]);
            let values = x.values();
            for at in indices(&params.output_shape()) {
                let [rows, columns] = [0, 1].map(|i| {
                    let (taps, start) = params.axes[i].window(at[2 + i]);
                    (0..taps.len()).map(move |tap| start + tap * params.axes[i].dilation)
                });
                let plane = (at[0] * channels + at[1]) * 23 * 18;
                let places: Vec<_> =
                    rows.flat_map(|i| columns.clone().map(move |j| plane + i * 18 + j)).collect();
                let best = *places.iter().min_by_key(|&&place| -values[place] as i64).unwrap();
                maxima.push(values[best]);
                routed[best] += g.at(&at);
                means.push(places.iter().map(|&i| values[i]).sum::<f64>() / places.len() as f64);
                places.iter().for_each(|&i| spread[i] += g.at(&at) / places.len() as f64);
            }
            for winners in [pooled(DType::U8), pooled(DType::I64)] {
                Cpu.max_pool(&params, x.view(), y.out(), Some(winners.out())).unwrap();
                Cpu.max_pool_grad(&params, g.view(), winners.view(), dx.out()).unwrap();
                assert_close(&y.values(), &maxima, 0.0);
                assert_close(&dx.values(), &routed, 0.0);
            }
            if params.axes[0].dilation == 1 {
                Cpu.avg_pool(&params, Divisor::Inside, false, x.view(), y.out()).unwrap();
                Cpu.avg_pool(&params, Divisor::Inside, true, g.view(), dx.out()).unwrap();
                assert_close(&y.values(), &means, 1e-6);
                assert_close(&dx.values(), &spread, 1e-6);
            }
        }
    }
}

#[test]
fn batch_statistics_survive_a_large_mean_and_an_outlier() {
    for (rows, channels) in [(2, 1), (90_001, 1), (30_011, 3), (4001, 24), (70, 2048)] {
        // The outlier sits in a row that the first guess at the mean looks at.
        let value = |i: usize| if i == rows / 9 * channels { 3e7 } else { 2e4 + (i % 11) as f64 };
        let x = Array::new(DType::F32, &[rows, channels], &[0, 1]).with(value);
        let (mean, inv_std) = (Array::vector(channels), Array::vector(channels));
        Cpu.batch_statistics(x.view(), 1e-5, mean.out(), inv_std.out(), None).unwrap();
        for channel in 0..channels {
            let column = || (0..rows).map(|row| value(row * channels + channel));
            let center = column().sum::<f64>() / rows as f64;
            let variance = column().map(|x| (x - center).powi(2)).sum::<f64>() / rows as f64;
            let got = [mean.at(&[channel]), inv_std.at(&[channel]) * (variance + 1e-5).sqrt()];
            assert_close(&got, &[center, 1.0], 1e-6);
        }
    }
}

#[test]
fn softmax_rows_of_any_length_sum_to_one() {
    for len in [1, 10, 33, 5000] {
        let [x, y, logs] = [(); 3].map(|()| Array::vector(70 * len));
        Cpu.softmax(false, len, x.view(), y.out()).unwrap();
        Cpu.softmax(true, len, x.view(), logs.out()).unwrap();
        let mut want = vec![];
        for row in x.values().chunks(len) {
            let sum: f64 = row.iter().map(|x| x.exp()).sum();
            want.extend(row.iter().map(|x| x.exp() / sum));
        }
        assert_close(&y.values(), &want, 1e-6);
        assert_close(&logs.values(), &want.iter().map(|p| p.ln()).collect::<Vec<_>>(), 1e-6);
    }
}

#[test]
fn random_elements_take_the_documented_words() {
    let len = 20_001;
    let word = |i: usize| philox(KEY, i as u64 / 4)[i % 4];
    let fraction = |i: usize| f64::from(word(i) >> 8) / f64::from(1 << 24);
    let (output, ones) = (Array::vector(len), Array::vector(len).with(|_| 1.0));
    let check = |want: &dyn Fn(usize) -> f64, tolerance| {
        assert_close(&output.values(), &(0..len).map(want).collect::<Vec<_>>(), tolerance);
    };
    Cpu.random(Distribution::Uniform { low: 0.0, high: 1.0 }, KEY, output.out()).unwrap();
    check(&fraction, 0.0);
    Cpu.dropout(0.75, KEY, ones.view(), output.out()).unwrap();
    check(&|i| if fraction(i) < 0.75 { 0.0 } else { 4.0 }, 0.0);
    Cpu.random(Distribution::Normal { mean: 0.0, std: 1.0 }, KEY, output.out()).unwrap();
    let normal = |i: usize| {
        let (sin, cos) = (std::f64::consts::TAU * fraction(i | 1)).sin_cos();
        (-2.0 * (1.0 - fraction(i & !1)).ln()).sqrt() * [cos, sin][i % 2]
    };
    check(&normal, 1e-6);
}
