//! Random lists of tasks on small images.

use smallvec::{SmallVec, smallvec};

use crate::backend::{Chain, Constant, Link, Pointwise, Term};
use crate::base::{ConvOptions, DType, Layout, Padding, ParamsConv2D};
use crate::cpu::ACTIVATIONS;
use crate::cpu::testing::Random;
use crate::plan::{Buffer, Conv, Kernel, Origin, Place, Task};

pub struct Network {
    pub tasks: Vec<Task>,
    pub buffers: Vec<Buffer>,
    /// Each is `(N, H, W, C)`.
    values: Vec<Place>,
    random: Random,
    widths: [usize; 2],
}

fn shape_of(place: &Place) -> [usize; 4] {
    place.layout.shape[..].try_into().unwrap()
}

fn with_shape(place: &Place, shape: &[usize]) -> Place {
    place.with_layout(place.layout.reshape(shape).unwrap())
}

fn pixels(place: &Place) -> Place {
    let [n, h, w, c] = shape_of(place);
    with_shape(place, &[n * h * w, c])
}

impl Network {
    pub fn new(seed: u64) -> Self {
        let mut random = Random(seed);
        let widths = random.pick(&[[1, 3], [4, 17], [8, 16], [64, 64], [5, 83], [96, 96]]);
        let side = if widths[1] < 64 { 12 } else { 5 };
        let [n, h, w] = [3, side, side].map(|most| random.between(1, most));
        let mut network = Self { tasks: vec![], buffers: vec![], values: vec![], random, widths };
        let input = network.buffer(&[n, h, w, widths[0]], Origin::Given);
        network.values.push(input);
        (0..network.random.between(3, 9)).for_each(|_| network.grow());
        // What nobody reads is wanted, and so are a few of the others.
        for (number, buffer) in network.buffers.iter_mut().enumerate() {
            let mut inputs = network.tasks.iter().flat_map(|task| &task.inputs);
            let is_wanted =
                inputs.all(|input| input.buffer != number) || network.random.between(0, 7) == 0;
            if is_wanted && buffer.origin == Origin::Internal {
                buffer.origin = Origin::Wanted;
            }
        }
        network
    }

    fn buffer(&mut self, shape: &[usize], origin: Origin) -> Place {
        let layout = Layout::contiguous(shape).unwrap();
        self.buffers.push(Buffer { bytes: 4 * layout.numel(), origin });
        Place { buffer: self.buffers.len() - 1, layout, dtype: DType::F32 }
    }

    fn value(&mut self, shape: &[usize]) -> Place {
        let value = self.buffer(shape, Origin::Internal);
        self.values.push(value.clone());
        value
    }

    fn push(&mut self, kernel: Kernel, inputs: &[Place], outputs: &[Place]) {
        self.tasks.push(Task { kernel, inputs: inputs.into(), outputs: outputs.into() });
    }

    /// Any value that has the first sizes of this shape.
    fn like(&mut self, shape: &[usize]) -> Option<Place> {
        let all: Vec<_> =
            self.values.iter().filter(|x| x.layout.shape.starts_with(shape)).collect();
        (!all.is_empty()).then(|| self.random.pick(&all).clone())
    }

    fn map(&mut self, op: Pointwise, inputs: &[Place]) {
        let output = self.value(&inputs[0].layout.shape);
        let links = vec![Link { op, terms: (0..inputs.len()).map(Term::Input).collect() }];
        self.push(Kernel::Chain(Chain { links }), inputs, &[output]);
    }

    fn copy(&mut self, from: Place, to: Place) {
        self.push(Kernel::Chain(Chain::default()), &[from], &[to]);
    }

    fn grow(&mut self) {
        let back = self.random.pick(&[1, 1, 1, 2, 3]);
        let x = self.values[self.values.len().saturating_sub(back)].clone();
        let shape @ [n, h, w, c] = shape_of(&x);
        match self.random.between(0, 14) {
            0 | 1 => self.map(Pointwise::Tanh, &[x]),
            2 => {
                let other = self.like(&shape).unwrap();
                self.map(Pointwise::Sub, &[x, other]);
            }
            3 | 4 => {
                let axis = self.random.pick(&[3, 3, 3, 0, 1, 2]);
                let other = self.like(&shape[..if axis == 3 { 3 } else { 4 }]).unwrap();
                let (mut joined, more) = (shape, other.layout.shape[axis]);
                joined[axis] += more;
                let all = self.value(&joined);
                self.copy(x, all.with_layout(all.layout.slice(axis, 0, shape[axis], 1)));
                self.copy(other, all.with_layout(all.layout.slice(axis, shape[axis], more, 1)));
            }
            5 => {
                let axis = self.random.pick(&[3, 3, 0, 1, 2]);
                let start = self.random.between(0, shape[axis] - 1);
                let len = self.random.between(1, shape[axis] - start);
                let view = match self.random.between(0, 3) {
                    0 => x.layout.permute(&[0, 2, 1, 3]),
                    _ => x.layout.slice(axis, start, len, 1),
                };
                let copy = self.value(&view.shape);
                self.copy(x.with_layout(view), copy);
            }
            6 => {
                let images = self.random.pick(&[1, n]);
                let (rows, means) =
                    (n / images * h * w, self.buffer(&[images, 1, c], Origin::Internal));
                let all = with_shape(&x, &[images, rows, c]);
                self.push(Kernel::Sums { divisor: rows }, &[all], std::slice::from_ref(&means));
                let spread = means.layout.unsqueeze(1).broadcast_to(&shape).unwrap();
                self.map(Pointwise::Sub, &[x, means.with_layout(spread)]);
            }
            7 => {
                let sums = Place { dtype: DType::F64, ..self.buffer(&[2, c], Origin::Wanted) };
                self.buffers[sums.buffer].bytes *= 2;
                let (grad, mean) = (self.like(&shape).unwrap(), self.buffer(&[c], Origin::Given));
                match self.random.between(0, 1) {
                    0 => self.push(Kernel::Moments, &[pixels(&x)], &[sums]),
                    _ => {
                        self.push(Kernel::GradientSums, &[pixels(&grad), pixels(&x), mean], &[sums])
                    }
                }
            }
            8 => {
                let (y, mut column) =
                    (self.value(&shape), || self.buffer(&[n * h * w, 1], Origin::Internal));
                let outputs = [pixels(&y), column(), column()];
                let norm = Kernel::LayerNorm { eps: Constant(0.1), has_weight: false };
                self.push(norm, &[pixels(&x)], &outputs);
            }
            _ => self.conv(&x),
        }
    }

    fn params(&mut self, x: &Place, transposed: bool) -> ParamsConv2D {
        let ([n, h, w, c], random) = (shape_of(x), &mut self.random);
        let (groups, other) = match random.between(0, 2) {
            0 => (c, c),
            _ => (1, random.pick(&self.widths)),
        };
        loop {
            let is_pointwise = random.between(0, 2) == 0;
            let [y, x] = [(); 2].map(|()| {
                let kernel = random.between(1, 4);
                let sides = [(); 2].map(|()| random.pick(&[0, 1, 1, kernel - 1, kernel + 1]));
                match is_pointwise {
                    true => (1, 1, 1, [0; 2]),
                    false => (kernel, random.pick(&[1, 1, 2, 3]), random.pick(&[1, 1, 2]), sides),
                }
            });
            let (padding, stride, dilation) = (Padding::Sides([y.3, x.3]), [y.1, x.1], [y.2, x.2]);
            let options = ConvOptions { stride, padding, dilation, groups };
            let extra = [y, x].map(|axis| random.between(0, axis.1.max(axis.2) - 1));
            let params = match transposed {
                true => ParamsConv2D::transposed(
                    &[n, c, h, w],
                    &[c, other / groups, y.0, x.0],
                    &options,
                    extra,
                ),
                false => ParamsConv2D::new(&[n, c, h, w], &[other, c / groups, y.0, x.0], &options),
            };
            let is_small =
                |params: &ParamsConv2D| params.axes().iter().all(|x| x.input < 30 || is_pointwise);
            if let Some(params) = params.ok().filter(is_small) {
                return params;
            }
        }
    }

    /// Perhaps with the weight gradient for which the result is a gradient.
    fn conv(&mut self, x: &Place) {
        let [transposed, has_bias, adds, has_gradient] =
            [(); 4].map(|()| self.random.between(0, 2) == 0);
        let params = self.params(x, transposed);
        let result = if transposed { params.input_shape() } else { params.output_shape() };
        let shape = [0, 2, 3, 1].map(|axis| result[axis]);
        let residual = self.like(&shape).filter(|_| adds);
        let mut inputs = vec![pixels(x), self.buffer(&params.weight_shape(), Origin::Given)];
        inputs.extend(has_bias.then(|| self.buffer(&shape[3..], Origin::Given)));
        inputs.extend(residual.as_ref().map(pixels));
        let clamp = Some([-3.0, 3.0].map(Constant));
        let conv = Conv {
            params,
            transposed,
            has_bias,
            has_residual: residual.is_some(),
            clamp,
            activation: None,
            packed: None,
        };
        let y = pixels(&self.value(&shape));
        self.push(Kernel::Conv(conv), &inputs, std::slice::from_ref(&y));
        if self.random.between(0, 2) == 0 {
            let (activation, result) = (self.random.pick(&ACTIVATIONS), self.values.pop().unwrap());
            self.map(activation, &[result]);
        }
        if has_gradient {
            let mut outputs: SmallVec<_> =
                smallvec![self.buffer(&params.weight_shape(), Origin::Wanted)];
            outputs.extend(has_bias.then(|| self.buffer(&[params.out_channels()], Origin::Wanted)));
            let inputs = if transposed { smallvec![y, pixels(x)] } else { smallvec![pixels(x), y] };
            self.tasks.push(Task { kernel: Kernel::WeightGrad(params), inputs, outputs });
        }
    }
}
