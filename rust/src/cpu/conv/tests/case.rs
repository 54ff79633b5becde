//! One convolution with its data, a slow reference, and a way to run any algorithm on it.

use crate::backend::{ConvFusion, PackedWeights, Pointwise};
use crate::base::{ConvOptions, Layout, Padding, ParamsConv2D};
use crate::cpu::Isa;
use crate::cpu::conv::Call;
use crate::cpu::conv::plan::{Algorithm, Pass, Problem};
use crate::cpu::simd::testing::{Array, Random, Sample, relative_error};

pub const PASSES: [Pass; 3] = [Pass::Forward, Pass::InputGrad, Pass::WeightGrad];

/// `channels` are those of one group; all axes are alike but for their size.
pub fn params(
    [batch, groups, inputs, outputs]: [usize; 4],
    size: [usize; 2],
    kernel: [usize; 2],
    [stride, dilation]: [usize; 2],
) -> ParamsConv2D {
    let options = ConvOptions {
        stride: [stride; 2],
        padding: Padding::Same,
        dilation: [dilation; 2],
        groups,
    };
    let weight = [groups * outputs, inputs, kernel[0], kernel[1]];
    ParamsConv2D::new(&[batch, groups * inputs, size[0], size[1]], &weight, &options).unwrap()
}

/// A small geometry that is ragged in every way.
pub fn random_params(random: &mut Random) -> ParamsConv2D {
    loop {
        let (groups, inputs, outputs) = match random.between(0, 5) {
            0 => (random.between(1, 40), 1, 1),
            1 => (random.between(1, 12), random.between(1, 5), random.between(1, 5)),
            2 => (1, random.between(1, 4), random.between(1, 70)),
            3 => (1, random.between(1, 70), random.between(1, 4)),
            _ => (random.pick(&[1, 1, 2]), random.between(1, 36), random.between(1, 36)),
        };
        let flat = random.between(0, 2) == 0;
        let mut axis = |is_unit: bool| {
            let (far, most_taps) =
                (random.pick(&[3, 7, i32::MAX as usize]), if flat { 13 } else { 5 });
            if is_unit {
                return (1, 1, 1, 1, [0; 2]);
            }
            let size = random.between(1, if flat { 150 } else { 19 });
            let taps = random.between(1, most_taps);
            let padding = [(); 2].map(|()| random.pick(&[0, 0, 1, taps / 2, taps + 2, far]));
            (
                size,
                taps,
                random.pick(&[1, 1, 1, 2, 2, far]),
                random.pick(&[1, 1, 1, 1, 2, far]),
                padding,
            )
        };
        let (y, x) = (axis(flat), axis(false));
        let options = ConvOptions {
            stride: [y.2, x.2],
            dilation: [y.3, x.3],
            padding: Padding::Sides([y.4, x.4]),
            groups,
        };
        let (batch, weight) = (random.between(1, 3), [groups * outputs, inputs, y.1, x.1]);
        let params = if random.between(0, 3) > 0 {
            ParamsConv2D::new(&[batch, groups * inputs, y.0, x.0], &weight, &options)
        } else {
            let extra = [y, x].map(|axis| random.between(0, axis.2.max(axis.3).min(4) - 1));
            ParamsConv2D::transposed(&[batch, groups * outputs, y.0, x.0], &weight, &options, extra)
        };
        let is_small = |params: &ParamsConv2D| {
            let [y, x] = params.axes();
            y.input.max(y.output).saturating_mul(x.input.max(x.output)) <= 700
        };
        if let Some(params) = params.ok().filter(is_small) {
            return params;
        }
    }
}

/// Values are in row-major order. `output` is the gradient that the backward passes start from.
pub struct Case {
    pub params: ParamsConv2D,
    pub input: Vec<f64>,
    pub output: Vec<f64>,
    pub weight: Vec<f64>,
    /// Long enough for either direction.
    bias: Option<Vec<f64>>,
    /// Bounds for the results of a forward pass or an input gradient, applied as they are stored.
    pub clamp: Option<[f64; 2]>,
    /// It is ignored unless `clamp` is set.
    pub activation: Option<Pointwise>,
    /// The unused elements after each pixel of the input, and of the output.
    pub gaps: [usize; 2],
    weight_layout: Layout,
    gradient_layout: Layout,
    fence_in_front: bool,
}

fn channels_last(shape: &[usize], gap: usize) -> Layout {
    let wider = [shape[0], shape[1] + gap, shape[2], shape[3]];
    Layout::dense(&wider, &[0, 2, 3, 1]).unwrap().slice(1, 0, shape[1], 1)
}

impl Case {
    pub fn new(params: ParamsConv2D, random: &mut Random) -> Self {
        let shape = params.weight_shape();
        let layouts =
            [Layout::contiguous(&shape).unwrap(), channels_last(&shape, 0), random.layout(&shape)];
        let channels = params.in_channels().max(params.out_channels());
        Self {
            params,
            input: random.noise(params.input_shape().iter().product()),
            output: random.noise(params.output_shape().iter().product()),
            weight: random.noise(shape.iter().product()),
            bias: random.pick(&[true, true, false]).then(|| random.noise(channels)),
            clamp: None,
            activation: None,
            gaps: [0; 2],
            weight_layout: layouts[random.between(0, 2)].clone(),
            gradient_layout: layouts[random.between(0, 1)].clone(),
            fence_in_front: random.pick(&[true, false, false]),
        }
    }

    /// Calls `visit` with the indices of the input, the weight and the output of every product
    /// whose input is not padding.
    fn each_product(&self, mut visit: impl FnMut(usize, usize, usize)) {
        let (params, [y, x]) = (self.params, self.params.axes());
        let links = params.axes().map(|axis| {
            let pairs = (0..axis.output).flat_map(|o| (0..axis.kernel).map(move |t| (o, t)));
            let position = |o: usize, t: usize| {
                (o * axis.stride + t * axis.dilation).checked_sub(axis.padding[0])
            };
            let link = |(o, t)| Some((position(o, t).filter(|&i| i < axis.input)?, t, o));
            pairs.filter_map(link).collect::<Vec<_>>()
        });
        let (inputs, outputs) = (params.weight_shape()[1], params.out_channels() / params.groups());
        for plane in 0..params.batch() * params.out_channels() {
            let (n, filter) = (plane / params.out_channels(), plane % params.out_channels());
            for channel in 0..inputs {
                let source = n * params.in_channels() + filter / outputs * inputs + channel;
                for &(row, tap_row, out_row) in &links[0] {
                    for &(column, tap, out) in &links[1] {
                        visit(
                            (source * y.input + row) * x.input + column,
                            ((filter * inputs + channel) * y.kernel + tap_row) * x.kernel + tap,
                            (plane * y.output + out_row) * x.output + out,
                        );
                    }
                }
            }
        }
    }

    /// What the pass should give. A weight gradient is followed by the bias gradient.
    pub fn expected(&self, pass: Pass) -> Vec<f64> {
        let biased = |shape: &[usize]| -> Vec<f64> {
            let bias = |i: usize| {
                self.bias.as_ref().map_or(0.0, |b| b[i / (shape[2] * shape[3]) % shape[1]])
            };
            (0..shape.iter().product()).map(bias).collect()
        };
        let Self { input, output, weight, params, .. } = self;
        let mut result;
        match pass {
            Pass::Forward => {
                result = biased(&params.output_shape());
                self.each_product(|i, w, o| result[o] += input[i] * weight[w]);
            }
            Pass::InputGrad => {
                result = biased(&params.input_shape());
                self.each_product(|i, w, o| result[i] += output[o] * weight[w]);
            }
            Pass::WeightGrad => {
                result = vec![0.0; weight.len()];
                self.each_product(|i, w, o| result[w] += input[i] * output[o]);
                if self.bias.is_some() {
                    let (shape, mut sums) =
                        (params.output_shape(), vec![0.0; params.out_channels()]);
                    for (index, plane) in output.chunks(shape[2] * shape[3]).enumerate() {
                        sums[index % shape[1]] += plane.iter().sum::<f64>();
                    }
                    result.extend(sums);
                }
            }
        }
        result
    }

    pub fn error(&self, pass: Pass, actual: &[f64], expected: &[f64]) -> f64 {
        let products = self.output.len() * self.weight.len() / self.params.out_channels();
        let results = if pass == Pass::WeightGrad { self.weight.len() } else { expected.len() };
        relative_error(actual, expected, products.div_ceil(results))
    }

    /// Runs the pass into memory that is full of NaN.
    pub fn run<T: Sample>(
        &self,
        pass: Pass,
        isa: Isa,
        choose: &dyn Fn(&Problem) -> Algorithm,
    ) -> Vec<f64> {
        let params = &self.params;
        let array = |layout: Layout, values: &[f64], written_by: Pass| {
            Array::<T>::new(
                layout,
                if pass == written_by { &[] } else { values },
                self.fence_in_front,
            )
        };
        let input =
            array(channels_last(&params.input_shape(), self.gaps[0]), &self.input, Pass::InputGrad);
        let output =
            array(channels_last(&params.output_shape(), self.gaps[1]), &self.output, Pass::Forward);
        let layout =
            if pass == Pass::WeightGrad { &self.gradient_layout } else { &self.weight_layout };
        let weight = array(layout.clone(), &self.weight, Pass::WeightGrad);
        let channels =
            if pass == Pass::InputGrad { params.in_channels() } else { params.out_channels() };
        let layout = Layout::contiguous(&[channels]).unwrap();
        let bias = self.bias.as_ref().map(|bias| array(layout, bias, Pass::WeightGrad));
        let packed = PackedWeights::default();
        let fusion = |clamp| ConvFusion {
            transposed: pass == Pass::InputGrad,
            bias: bias.as_ref().map(Array::view),
            residual: None,
            clamp: Some(clamp),
            activation: self.activation,
            packed: Some(&packed),
        };
        let call = Call {
            fusion: self.clamp.map(fusion),
            pass,
            params,
            input: input.view(),
            output: output.view(),
            weight: weight.view(),
            bias: bias.as_ref().map(Array::view),
        };
        call.run_as::<T>(isa, choose).unwrap();
        match pass {
            Pass::Forward => output.into_values(),
            Pass::InputGrad => input.into_values(),
            Pass::WeightGrad => {
                [weight].into_iter().chain(bias).flat_map(Array::into_values).collect()
            }
        }
    }
}
