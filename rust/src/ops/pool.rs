//! Max and average pooling, sliding or adaptive. The batch axis is optional.

use super::conv::per_axis;
use super::pool_grad::{AvgPoolGrad, MaxPoolGrad, note_activation};
use super::pool_volume::{ACROSS, VolumeStages, WITHIN};
use super::prelude::*;
use super::queued;
use crate::backend::Divisor;
use crate::base::{ParamsPool, PoolOptions};

/// [`PoolOptions`] for any number of axes, and for sizes with formulas.
#[derive(Clone, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Sliding {
    pub kernel: Sizes,
    pub stride: Sizes,
    pub padding: Dims,
    pub dilation: Dims,
    pub ceil_mode: bool,
}

/// Where the windows of a pool are.
#[derive(Clone, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Windows {
    /// A stride apart.
    Sliding(Sliding),
    /// Spread evenly.
    Adaptive {
        /// How many, along each axis.
        sizes: Sizes,
    },
}

impl<const D: usize> From<&PoolOptions<D>> for Windows {
    fn from(options: &PoolOptions<D>) -> Self {
        let (kernel, stride) = (Size::each(&options.kernel), Size::each(&options.stride));
        let (padding, dilation) = (options.padding[..].into(), options.dilation[..].into());
        Self::Sliding(Sliding { kernel, stride, padding, dilation, ceil_mode: options.ceil_mode })
    }
}

impl Windows {
    /// `None` if they are adaptive.
    pub fn sliding(&self) -> Option<&Sliding> {
        if let Self::Sliding(sliding) = self { Some(sliding) } else { None }
    }

    /// One of six names: sliding for each rank, and then adaptive.
    fn name(&self, names: [[&'static str; 3]; 2]) -> &'static str {
        names[usize::from(self.sliding().is_none())][self.rank().clamp(1, 3) - 1]
    }

    /// The number of axes that they move along.
    pub fn rank(&self) -> usize {
        let (Self::Sliding(Sliding { kernel: sizes, .. }) | Self::Adaptive { sizes }) = self;
        sizes.len()
    }

    pub(super) fn geometry(&self, op: &str, input: &Spec) -> Result<Geometry> {
        let params = match self.rank() {
            1 => self.params::<1>(op, input.shape())?,
            2 => self.params::<2>(op, input.shape())?,
            _ => self.params::<3>(op, input.shape())?,
        };
        check::float(op, input)?;
        Ok(Geometry { params, is_batched: input.rank() == params.rank + 2 })
    }

    fn params<const D: usize>(&self, op: &str, input: &[usize]) -> Result<ParamsPool> {
        let counts = |sizes: &[Size], name| per_axis::<_, D>(&Size::counts(sizes, op, name)?);
        match self {
            Self::Adaptive { sizes } => {
                ParamsPool::adaptive(op, input, counts(sizes, "output_size")?)
            }
            Self::Sliding(sliding) => {
                let (kernel, stride) =
                    (counts(&sliding.kernel, "kernel_size")?, counts(&sliding.stride, "stride")?);
                let (padding, dilation) =
                    (per_axis(&sliding.padding)?, per_axis(&sliding.dilation)?);
                let ceil_mode = sliding.ceil_mode;
                ParamsPool::sliding(
                    op,
                    input,
                    &PoolOptions { kernel, stride, padding, dilation, ceil_mode },
                )
            }
        }
    }

    /// The windows of one stage of a 3-D pool.
    fn stage(&self, axes: [Option<usize>; 2], stages: &VolumeStages) -> Self {
        fn pick<T: Clone>(all: &[T], axes: [Option<usize>; 2], plain: T) -> SmallVec<[T; 4]> {
            axes.iter().map(|axis| axis.map_or(&plain, |axis| &all[axis]).clone()).collect()
        }
        match self {
            Self::Adaptive { sizes } => {
                Self::Adaptive { sizes: pick(sizes, axes, stages.pixels().into()) }
            }
            Self::Sliding(sliding) => Self::Sliding(Sliding {
                kernel: pick(&sliding.kernel, axes, 1.into()),
                stride: pick(&sliding.stride, axes, 1.into()),
                padding: pick(&sliding.padding, axes, 0),
                dilation: pick(&sliding.dilation, axes, 1),
                ceil_mode: sliding.ceil_mode,
            }),
        }
    }

    fn sizes(&mut self) -> Vec<&mut Size> {
        match self {
            Self::Sliding(sliding) => {
                sliding.kernel.iter_mut().chain(&mut sliding.stride).collect()
            }
            Self::Adaptive { sizes } => sizes.iter_mut().collect(),
        }
    }
}

/// Windows that are known to fit an input.
#[derive(Clone, Copy)]
pub(super) struct Geometry {
    pub params: ParamsPool,
    is_batched: bool,
}

impl Geometry {
    /// The shape of the input, or of the output if `pooled`.
    pub fn shape(&self, pooled: bool) -> Dims {
        let shape = if pooled { self.params.output_shape() } else { self.params.input_shape() };
        dims_of(&shape[usize::from(!self.is_batched)..])
    }

    /// Channels last.
    pub fn order(&self) -> Dims {
        let channels = usize::from(self.is_batched);
        Layout::innermost(channels, channels + 1 + self.params.rank)
    }

    pub fn maps(&self, pooled: bool, like: &Spec) -> Result<Spec> {
        like.sibling(&self.shape(pooled), &self.order())
    }

    fn stages(&self) -> VolumeStages {
        VolumeStages::new(&self.shape(false), &self.shape(true))
    }

    pub fn maxima(
        &self,
        op: &str,
        input: &Array,
        output: &Array,
        winners: Option<&Array>,
    ) -> Result<()> {
        let batched = |maps| check::batched(maps, self.params.rank);
        let (x, y, winners) = (batched(input), batched(output), winners.map(batched));
        launch(op, (&*x, Out(&y), winners.as_deref().map(Out)), |backend, (x, y, winners)| {
            kernel!(backend.max_pool(&self.params, x, y, winners))
        })
    }
}

/// The largest element of each window. For its gradient it saves the winners.
#[derive(Clone, Serialize, Deserialize)]
pub struct MaxPool {
    /// Where they are.
    #[serde(flatten)]
    pub windows: Windows,
    /// The results are the winners' positions, and then their values.
    pub indices: bool,
    #[serde(skip)]
    geometry: Option<Geometry>,
}

impl MaxPool {
    /// The op, with or without the positions.
    pub fn new(windows: Windows, indices: bool) -> Self {
        Self { windows, indices, geometry: None }
    }

    fn geometry(&self) -> Geometry {
        self.geometry.expect("infer has run")
    }
}

impl Operator for MaxPool {
    fn name(&self) -> &str {
        self.windows.name([
            ["max_pool1d", "max_pool2d", "max_pool3d"],
            ["adaptive_max_pool1d", "adaptive_max_pool2d", "adaptive_max_pool3d"],
        ])
    }

    fn infer(&mut self, inputs: &Inputs<&Spec>) -> Result<Outputs> {
        let geometry = *self.geometry.insert(self.windows.geometry(self.name(), inputs.get(0)?)?);
        let (values, [rows, columns]) =
            (geometry.maps(true, inputs.get(0)?)?, geometry.params.axes);
        // The number of a tap says where a winner is only in windows that are evenly spaced.
        let by_tap = self.windows.sliding().is_some() && rows.kernel * columns.kernel <= 256;
        let dtype = if by_tap && !self.indices { DType::U8 } else { DType::I64 };
        let winners = || values.clone().of(dtype);
        let positions = self.indices.then(|| Output::New(winners()));
        let saved = inputs.is_differentiated.then(|| Output::Saved(winners()));
        Ok([positions, Some(Output::New(values)), saved].into_iter().flatten().collect_few())
    }

    fn has_kernel(&self, _: &Inputs<&Spec>) -> bool {
        self.windows.rank() < 3
    }

    fn arrange(&self, inputs: &mut Inputs<Array>) -> Result<()> {
        inputs.arrange(0, &self.geometry().order())
    }

    fn save(&self, saving: &mut Saving) {
        if !self.indices {
            note_activation(saving);
        }
    }

    fn run(&self, inputs: &Inputs<Array>, outputs: &[Array]) -> Result<()> {
        let is_queued =
            !self.indices && queued::pool(&self.geometry().params, None, inputs.get(0)?, outputs)?;
        if is_queued || postpone(self, inputs, outputs)? {
            return Ok(());
        }
        let values = usize::from(self.indices);
        let winners = outputs.get(1 - values);
        self.geometry().maxima(self.name(), inputs.get(0)?, &outputs[values], winners)?;
        // The gradient must not see what the caller does to the positions.
        outputs.get(2).map_or(Ok(()), |saved| Out(saved).copy_from(&outputs[0]))
    }

    fn gradient(&self, back: &Backward) -> Result<Gradients> {
        back.each(|_| MaxPoolGrad::gradient_of(self.geometry(), back, back.note()))
    }

    /// A 3-D pool as two 2-D ones. Each takes the first of equal maxima, and so does the whole.
    fn decompose(&self, inputs: &Inputs<Tensor>) -> Result<Results> {
        let stages = self.geometry().stages();
        let pool = |axes, images: Tensor| {
            let mut op = Self::new(self.windows.stage(axes, &stages), self.indices);
            apply_all(&mut op, &[(&images).into()])
        };
        let values = usize::from(self.indices);
        if stages.pixels() == 0 {
            let empty = stages.nothing(inputs.get(0)?)?;
            let positions = self.indices.then(|| empty.to_dtype(DType::I64));
            return positions.into_iter().chain([Ok(empty)]).collect();
        }
        let within = pool(WITHIN, stages.slices(inputs.get(0)?)?)?;
        let across = pool(ACROSS, stages.columns(&within[values])?)?;
        let positions = self.indices.then(|| stages.positions(&within[0], &across[0]));
        positions.into_iter().chain([stages.volumes(&across[values])]).collect()
    }

    fn nominal_order(&self) -> NominalOrder {
        NominalOrder::LikeImages
    }

    fn sizes(&mut self) -> Vec<&mut Size> {
        self.windows.sizes()
    }
}

/// The mean of each window.
#[derive(Clone, Serialize, Deserialize)]
pub struct AvgPool {
    /// Where they are.
    #[serde(flatten)]
    pub windows: Windows,
    /// An adaptive pool needs none.
    pub divisor: Option<Divisor>,
    #[serde(skip)]
    geometry: Option<Geometry>,
}

impl AvgPool {
    /// The op. An adaptive pool needs no divisor.
    pub fn new(windows: Windows, divisor: Option<Divisor>) -> Self {
        Self { windows, divisor, geometry: None }
    }

    fn is_global(&self) -> bool {
        let is_one = |size: &Size| size.value().to_i64() == 1;
        matches!(&self.windows, Windows::Adaptive { sizes } if sizes.iter().all(is_one))
    }

    fn transpose(&self) -> AvgPoolGrad {
        let divisor = self.divisor.unwrap_or(Divisor::Inside);
        AvgPoolGrad { geometry: self.geometry.expect("infer has run"), divisor, transposed: true }
    }
}

impl Operator for AvgPool {
    fn name(&self) -> &str {
        self.windows.name([
            ["avg_pool1d", "avg_pool2d", "avg_pool3d"],
            ["adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d"],
        ])
    }

    fn infer(&mut self, inputs: &Inputs<&Spec>) -> Result<Outputs> {
        let op = self.name();
        if let Some(Sliding { dilation, .. }) = self.windows.sliding() {
            let is_dense = dilation.iter().all(|&step| step == 1);
            ensure!(
                is_dense,
                Unsupported,
                "{op}: got dilation {}, but takes none",
                Tuple(dilation)
            );
        }
        ensure!(self.divisor != Some(Divisor::Fixed(0)), Value, "{op}: the divisor must not be 0");
        let geometry = self.windows.geometry(op, inputs.get(0)?)?;
        new_output(self.geometry.insert(geometry).maps(true, inputs.get(0)?)?)
    }

    /// One window for the whole map is a plain mean, whose kernel is faster.
    fn has_kernel(&self, _: &Inputs<&Spec>) -> bool {
        !self.is_global() && self.windows.rank() < 3
    }

    fn arrange(&self, inputs: &mut Inputs<Array>) -> Result<()> {
        self.transpose().arrange(inputs)
    }

    fn run(&self, inputs: &Inputs<Array>, outputs: &[Array]) -> Result<()> {
        AvgPoolGrad { transposed: false, ..self.transpose() }.run(inputs, outputs)
    }

    fn gradient(&self, back: &Backward) -> Result<Gradients> {
        back.each(|_| apply(self.transpose(), &[back.grad().into()]))
    }

    fn decompose(&self, inputs: &Inputs<Tensor>) -> Result<Results> {
        let input = inputs.get(0)?;
        if self.is_global() {
            return one(input.mean(&[-1, -2, -3][..self.windows.rank()], true));
        }
        let stages = self.transpose().geometry.stages();
        if stages.pixels() == 0 {
            return one(stages.nothing(input));
        }
        let pool = |axes, divisor, images: Tensor| {
            apply(Self::new(self.windows.stage(axes, &stages), divisor), &[(&images).into()])
        };
        let divided_once = |divisor| match divisor {
            Divisor::Fixed(_) => Divisor::Fixed(1),
            counted => counted,
        };
        one(input.in_widened(|input| {
            let within = pool(WITHIN, self.divisor.map(divided_once), stages.slices(input)?)?;
            stages.volumes(&pool(ACROSS, self.divisor, stages.columns(&within)?)?)
        }))
    }

    fn nominal_order(&self) -> NominalOrder {
        NominalOrder::LikeImages
    }

    fn sizes(&mut self) -> Vec<&mut Size> {
        self.windows.sizes()
    }
}

impl Tensor {
    /// The largest element of each window, or its first NaN. Padding never wins.
    pub fn max_pool<const D: usize>(&self, options: &PoolOptions<D>) -> Result<Self> {
        apply(MaxPool::new(options.into(), false), &[self.into()])
    }

    /// Like [`max_pool`](Self::max_pool), with the row-major position of each winner in its map.
    pub fn max_pool_with_indices<const D: usize>(
        &self,
        options: &PoolOptions<D>,
    ) -> Result<(Self, Self)> {
        self.winners(options.into())
    }

    /// The largest elements of `size` evenly spread windows, and their positions.
    pub fn adaptive_max_pool<const D: usize>(&self, size: [usize; D]) -> Result<(Self, Self)> {
        self.winners(Windows::Adaptive { sizes: Size::each(&size) })
    }

    fn winners(&self, windows: Windows) -> Result<(Self, Self)> {
        let results = apply_all(&mut MaxPool::new(windows, true), &[self.into()])?;
        Ok((results[1].clone(), results[0].clone()))
    }

    /// The mean of each window.
    pub fn avg_pool<const D: usize>(
        &self,
        options: &PoolOptions<D>,
        divisor: Divisor,
    ) -> Result<Self> {
        apply(AvgPool::new(options.into(), Some(divisor)), &[self.into()])
    }

    /// The means of `size` evenly spread windows.
    pub fn adaptive_avg_pool<const D: usize>(&self, size: [usize; D]) -> Result<Self> {
        apply(AvgPool::new(Windows::Adaptive { sizes: Size::each(&size) }, None), &[self.into()])
    }
}
