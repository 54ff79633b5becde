//! Runs one instruction, in ordinary ops.

use super::conv::Convolution;
use crate::base::{DType, Device, Dims, PadMode, PoolOptions, Result, bail, error};
use crate::ops::{BatchNormOptions, Operand, pointwise};
use crate::storage::{Array, Input as Value};
use crate::tensor::{Instruction, PoolSettings, Size, Span, Summary, Tensor};

/// Runs `$body` with `$D` as the constant 1 or 2.
macro_rules! with_rank {
    ($rank:expr, $D:ident => $body:expr) => {
        if $rank == 1 {
            const $D: usize = 1;
            $body
        } else {
            const $D: usize = 2;
            $body
        }
    };
}

/// What an instruction runs on.
pub struct Call<'a> {
    pub inputs: &'a [Option<Value>],
    /// The size of a value along an axis.
    pub dim: &'a dyn Fn(usize, usize) -> i64,
    /// Those of the result.
    pub dtype: DType,
    pub device: Device,
}

pub fn per_axis<T: Copy, const D: usize>(values: &[T]) -> Result<[T; D]> {
    values
        .try_into()
        .map_err(|_| error!(Value, "an op of the graph has settings for too many axes"))
}

impl Call<'_> {
    pub fn eval(&self, op: &Instruction) -> Result<Value> {
        match op {
            Instruction::Number { value } => value.eval(self.dim).map(Value::Scalar),
            _ => Ok(Value::Array(self.tensor_op(op)?.array())),
        }
    }

    pub fn optional(&self, index: usize) -> Option<&Array> {
        self.inputs.get(index)?.as_ref()?.array()
    }

    pub fn array(&self, index: usize) -> Result<&Array> {
        self.optional(index).ok_or_else(|| error!(Value, "an op of the graph lacks an input"))
    }

    fn tensor(&self, index: usize) -> Result<Tensor> {
        Ok(self.array(index)?.clone().into())
    }

    fn signed(&self, sizes: &[Size]) -> Result<Vec<isize>> {
        sizes.iter().map(|size| Ok(size.eval(self.dim)? as isize)).collect()
    }

    fn unsigned(&self, sizes: &[Size]) -> Result<Dims> {
        let size = |size: &Size| {
            let size = size.eval(self.dim)?;
            usize::try_from(size).map_err(|_| error!(Value, "a size comes out as {size}"))
        };
        sizes.iter().map(size).collect()
    }

    fn pool<const D: usize>(&self, settings: &PoolSettings) -> Result<PoolOptions<D>> {
        Ok(PoolOptions {
            kernel: per_axis(&self.unsigned(&settings.kernel)?)?,
            stride: per_axis(&self.unsigned(&settings.stride)?)?,
            padding: per_axis(&settings.padding)?,
            dilation: per_axis(&settings.dilation)?,
            ceil_mode: settings.ceil_mode,
        })
    }

    fn slice(&self, input: &Tensor, span: &Span) -> Result<Tensor> {
        let (start, stop) = (span.start.eval(self.dim)?, span.stop.eval(self.dim)?);
        input.slice_between(span.axis as isize, start as isize, stop as isize, span.step)
    }

    /// Runs `body` on the inputs as operands.
    pub fn with_operands<R>(&self, body: impl FnOnce(&[Operand]) -> R) -> R {
        let values = || self.inputs.iter().flatten();
        let tensors: Vec<_> =
            values().map(|value| value.array().cloned().map(Tensor::from)).collect();
        let operands = values().zip(&tensors).filter_map(|pair| match pair {
            (Value::Scalar(number), _) => Some(Operand::Scalar(*number)),
            (_, tensor) => tensor.as_ref().map(Operand::Tensor),
        });
        body(&operands.collect::<Vec<_>>())
    }

    fn tensor_op(&self, op: &Instruction) -> Result<Tensor> {
        use Instruction as I;
        let x = || self.tensor(0);
        let optional = |index| self.optional(index).cloned().map(Tensor::from);
        let signed = |axes: &[usize]| axes.iter().map(|&axis| axis as isize).collect::<Vec<_>>();
        let either = |indices: bool, (values, positions)| if indices { positions } else { values };
        match op {
            I::Input | I::Constant { .. } | I::Number { .. } => {
                bail!(Value, "the graph is damaged")
            }
            I::Full { sizes, value } => {
                Tensor::full(&self.unsigned(sizes)?, value.eval(self.dim)?, self.dtype, self.device)
            }
            // One that worked in place kept the dtype of its target.
            I::Pointwise { name } => self
                .with_operands(|operands| pointwise(*name, operands))?
                .to(self.dtype, self.device),
            I::Cast => x()?.to_dtype(self.dtype),
            I::Reduce { name, axes, keep, correction } => {
                let (x, axes, keep) = (x()?, signed(axes), *keep);
                let axis = if let [axis] = axes[..] { Some(axis) } else { None };
                match name {
                    Summary::Sum => x.sum(&axes, keep),
                    Summary::Prod => x.prod(&axes, keep),
                    Summary::Amax => x.amax(&axes, keep),
                    Summary::Amin => x.amin(&axes, keep),
                    Summary::Mean => x.mean(&axes, keep),
                    Summary::Var => x.var(&axes, *correction, keep),
                    Summary::Norm => x.l2_norm(&axes, keep),
                    Summary::Argmax => x.argmax(axis, keep),
                    Summary::Argmin => x.argmin(axis, keep),
                }
            }
            I::Cumsum { axis } => x()?.cumsum(*axis as isize),
            I::Argsort { axis, descending } => x()?.argsort(*axis as isize, *descending),
            I::Softmax { axis, log: false } => x()?.softmax(*axis as isize),
            I::Softmax { axis, log: true } => x()?.log_softmax(*axis as isize),

            I::Reshape { sizes } => x()?.reshape(&self.signed(sizes)?),
            I::Permute { axes } => x()?.permute(&signed(axes)),
            I::Expand { sizes } => x()?.expanded(&self.unsigned(sizes)?),
            I::Slice(span) => self.slice(&x()?, span),
            I::Overwrite(span) => {
                let whole = x()?.duplicate()?;
                self.slice(&whole, span)?.copy_from(&self.tensor(1)?).map(|()| whole)
            }
            I::Select { axis, index } => {
                x()?.select(*axis as isize, index.eval(self.dim)? as isize)
            }
            I::Unfold { axis, size, step } => x()?.unfold(*axis as isize, *size, *step),
            I::Cat { axis } => {
                let parts = (0..self.inputs.len()).map(|index| self.tensor(index));
                Tensor::cat(&parts.collect::<Result<Vec<_>>>()?, *axis as isize)
            }
            I::Pad { sides, mode, value } => {
                let amounts = self.signed(sides.as_flattened())?;
                match mode {
                    PadMode::Constant => x()?.pad(amounts.as_chunks().0, value.eval(self.dim)?),
                    _ => x()?.pad_with(amounts.as_chunks().0, *mode),
                }
            }
            I::Resize { sizes, options } => {
                let sizes = sizes.as_deref().map(|sizes| self.unsigned(sizes)).transpose()?;
                x()?.resize(sizes.as_deref(), options)
            }
            I::Gather { axis } => x()?.gather(*axis as isize, &self.tensor(1)?),
            I::IndexSelect { axis } => x()?.index_select(*axis as isize, &self.tensor(1)?),
            I::Scatter { axis, accumulate } => {
                let (axis, index, source) = (*axis as isize, self.tensor(1)?, self.tensor(2)?);
                match accumulate {
                    true => x()?.scatter_add(axis, &index, &source),
                    false => x()?.scatter(axis, &index, &source),
                }
            }

            I::Matmul => x()?.matmul(&self.tensor(1)?),
            I::Linear => x()?.linear(&self.tensor(1)?, optional(2).as_ref()),
            I::Conv(_) | I::ConvTranspose { .. } => {
                let conv = Convolution::new(op, self.array(1)?, self.optional(2))?;
                conv.run(self.array(0)?, None).map(Tensor::from)
            }
            I::MaxPool { settings, indices } => with_rank!(settings.kernel.len(), D => {
                let options = self.pool::<D>(settings)?;
                if *indices { Ok(x()?.max_pool_with_indices(&options)?.1) } else { x()?.max_pool(&options) }
            }),
            I::AvgPool { settings, divisor } => {
                with_rank!(settings.kernel.len(), D => x()?.avg_pool(&self.pool::<D>(settings)?, *divisor))
            }
            I::AdaptiveMaxPool { sizes, indices } => with_rank!(sizes.len(), D => {
                Ok(either(*indices, x()?.adaptive_max_pool::<D>(per_axis(&self.unsigned(sizes)?)?)?))
            }),
            I::AdaptiveAvgPool { sizes } => {
                with_rank!(sizes.len(), D => x()?.adaptive_avg_pool::<D>(per_axis(&self.unsigned(sizes)?)?))
            }
            I::GroupNorm { groups, eps } => {
                x()?.group_norm(*groups, optional(1).as_ref(), optional(2).as_ref(), *eps)
            }
            I::LayerNorm { axes, eps } => {
                x()?.layer_norm(*axes, optional(1).as_ref(), optional(2).as_ref(), *eps)
            }
            I::BatchNorm { eps } => {
                let [weight, bias, mean, variance] = [1, 2, 3, 4].map(optional);
                let running = mean.as_ref().zip(variance.as_ref());
                x()?.batch_norm(&BatchNormOptions {
                    weight: weight.as_ref(),
                    bias: bias.as_ref(),
                    running,
                    training: running.is_none(),
                    eps: *eps,
                    ..Default::default()
                })
            }
        }
    }
}
