//! Convolution, pooling, normalisation and losses.

use faltung::internal::{
    AvgPool, CtcPaths, Fourier, MaxPool, Sliding, Transform, WeightNorm, Windows, apply, apply_all,
};
use faltung::{
    BatchNormOptions, ClassLossOptions, ConvOptions, Dims, Divisor, LossReduction, Neighbourhood,
    PoolNoise, ResponseNormOptions,
};
use smallvec::smallvec;

use crate::args::{Extent, Extents, Float, Int, Ints, PaddingArg, bad_value};
use crate::autocast::{Full, FullOnGpu, Low};
use crate::call::functions;
use crate::tensor::T;

fn conv_options<const D: usize>(
    op: &str,
    stride: &Ints,
    padding: &PaddingArg,
    dilation: &Ints,
    groups: Int,
) -> faltung::Result<ConvOptions<D>> {
    Ok(ConvOptions {
        stride: stride.per_axis(op, "stride")?,
        padding: padding.resolve(op)?,
        dilation: dilation.per_axis(op, "dilation")?,
        groups: groups.size(op, "groups")?,
    })
}

/// The name of an op over `rank` axes.
fn named(rank: usize, names: [&'static str; 3]) -> &'static str {
    names[rank.clamp(1, 3) - 1]
}

/// Windows over `rank` axes. Without a stride they lie side by side.
fn sliding(
    op: &str,
    rank: usize,
    (kernel, stride): (&Extents, &Option<Extents>),
    [padding, dilation]: [&Ints; 2],
    ceil_mode: bool,
) -> faltung::Result<Windows> {
    let stride = stride.as_ref().filter(|stride| !stride.0.is_empty()).unwrap_or(kernel);
    let each = |values: &Ints, name| match rank {
        1 => values.per_axis::<1>(op, name).map(|all| Dims::from_slice(&all)),
        2 => values.per_axis::<2>(op, name).map(|all| Dims::from_slice(&all)),
        _ => values.per_axis::<3>(op, name).map(|all| Dims::from_slice(&all)),
    };
    Ok(Windows::Sliding(Sliding {
        kernel: kernel.per_axis(rank, op, "kernel_size")?,
        stride: stride.per_axis(rank, op, "stride")?,
        padding: each(padding, "padding")?,
        dilation: each(dilation, "dilation")?,
        ceil_mode,
    }))
}

/// The values, and perhaps their positions.
fn maxima(input: &T, windows: Windows, with_indices: bool) -> faltung::Result<(T, Option<T>)> {
    let mut results = apply_all(&mut MaxPool::new(windows, with_indices), &[(&**input).into()])?;
    Ok((T(results.remove(usize::from(with_indices))), results.pop().map(T)))
}

functions! {
    fn matmul(a: Low, b: Low) -> T { a.matmul(&b) }
    fn linear(input: Low, weight: Low, bias: Option<Low>) -> T {
        input.linear(&weight, bias.as_deref())
    }
    fn softmax(input: FullOnGpu, dim: Int) -> T { input.softmax(dim.0) }
    fn log_softmax(input: FullOnGpu, dim: Int) -> T { input.log_softmax(dim.0) }
    fn fourier(kind: &str, real: Full, imag: Option<Full>, length: Extent, mirrored: bool) -> T {
        let transform = match kind {
            "forward" => Transform::Forward,
            "inverse" => Transform::Inverse,
            "from_real" => Transform::FromReal,
            "to_real" => Transform::ToReal,
            _ => return Err(bad_value(format!("fft: there is no transform '{kind}'"))),
        };
        apply(Fourier { transform, length: length.0, mirrored }, &[(&*real).into(), imag.as_deref().into()])
    }
    fn dropout(input: T, p: Float) -> T { input.dropout(p.0) }

    fn conv(
        rank: usize, input: Low, weight: Low, bias: Option<Low>, stride: Ints, padding: PaddingArg,
        dilation: Ints, groups: Int
    ) -> T {
        let bias = bias.as_deref();
        if rank == 1 {
            input.conv1d(&weight, bias, &conv_options("conv1d", &stride, &padding, &dilation, groups)?)
        } else if rank == 2 {
            input.conv2d(&weight, bias, &conv_options("conv2d", &stride, &padding, &dilation, groups)?)
        } else {
            input.conv3d(&weight, bias, &conv_options("conv3d", &stride, &padding, &dilation, groups)?)
        }
    }

    fn conv_transpose(
        rank: usize, input: Low, weight: Low, bias: Option<Low>, stride: Ints, padding: PaddingArg,
        output_padding: Ints, dilation: Ints, groups: Int
    ) -> T {
        let (bias, extra) = (bias.as_deref(), "output_padding");
        if rank == 1 {
            let op = "conv_transpose1d";
            let options = conv_options(op, &stride, &padding, &dilation, groups)?;
            input.conv_transpose1d(&weight, bias, &options, output_padding.per_axis(op, extra)?)
        } else if rank == 2 {
            let op = "conv_transpose2d";
            let options = conv_options(op, &stride, &padding, &dilation, groups)?;
            input.conv_transpose2d(&weight, bias, &options, output_padding.per_axis(op, extra)?)
        } else {
            let op = "conv_transpose3d";
            let options = conv_options(op, &stride, &padding, &dilation, groups)?;
            input.conv_transpose3d(&weight, bias, &options, output_padding.per_axis(op, extra)?)
        }
    }

    fn max_pool(
        rank: usize, input: T, kernel: Extents, stride: Option<Extents>, padding: Ints, dilation: Ints,
        ceil_mode: bool, return_indices: bool
    ) -> (T, Option<T>) {
        let op = named(rank, ["max_pool1d", "max_pool2d", "max_pool3d"]);
        maxima(&input, sliding(op, rank, (&kernel, &stride), [&padding, &dilation], ceil_mode)?, return_indices)
    }

    fn avg_pool(
        rank: usize, input: T, kernel: Extents, stride: Option<Extents>, padding: Ints, ceil_mode: bool,
        count_include_pad: bool, divisor: Option<Int>
    ) -> T {
        let divisor = match divisor {
            Some(Int(divisor)) => Divisor::Fixed(divisor as i64),
            None if count_include_pad => Divisor::Padded,
            None => Divisor::Inside,
        };
        let op = named(rank, ["avg_pool1d", "avg_pool2d", "avg_pool3d"]);
        let windows = sliding(op, rank, (&kernel, &stride), [&padding, &Ints(smallvec![1])], ceil_mode)?;
        apply(AvgPool::new(windows, Some(divisor)), &[(&*input).into()])
    }

    fn network_input(input: T) -> T { input.as_network_input() }

    fn local_conv2d(
        input: Low, weight: Low, bias: Option<Low>, stride: Ints, padding: PaddingArg
    ) -> T {
        let op = "local_conv2d";
        input.local_conv2d(&weight, bias.as_deref(), stride.per_axis(op, "stride")?, padding.resolve(op)?)
    }

    fn prob_max_pool2d(input: T, kernel: Ints, stride: Ints, gumbel: bool, draws: Option<T>) -> T {
        let op = "prob_max_pool2d";
        let (kernel, stride) = (kernel.per_axis(op, "kernel_size")?, stride.per_axis(op, "stride")?);
        let noise = if gumbel { PoolNoise::Gumbel } else { PoolNoise::Exponential };
        input.prob_max_pool2d(kernel, stride, noise, draws.as_deref())
    }

    fn ctc_paths(scores: T, may_skip: T, frames: T) -> T {
        apply(CtcPaths, &[(&*scores).into(), (&*may_skip).into(), (&*frames).into()])
    }

    fn weight_norm(direction: T, length: T) -> T {
        apply(WeightNorm, &[(&*direction).into(), (&*length).into()])
    }

    fn response_norm(
        input: T, cross_map: bool, blocked: bool, size: Int, offset: Float, scale: Float, power: Float
    ) -> T {
        let neighbourhood = match (cross_map, blocked) {
            (false, _) => Neighbourhood::Map,
            (true, false) => Neighbourhood::Channels,
            (true, true) => Neighbourhood::Blocks,
        };
        let (size, offset, scale, power) = (size.size("response_norm", "size")?, offset.0, scale.0, power.0);
        input.response_norm(&ResponseNormOptions { neighbourhood, size, offset, scale, power })
    }

    fn adaptive_max_pool(rank: usize, input: T, size: Extents, return_indices: bool) -> (T, Option<T>) {
        let op = named(rank, ["adaptive_max_pool1d", "adaptive_max_pool2d", "adaptive_max_pool3d"]);
        maxima(&input, Windows::Adaptive { sizes: size.per_axis(rank, op, "output_size")? }, return_indices)
    }

    fn adaptive_avg_pool(rank: usize, input: T, size: Extents) -> T {
        let op = named(rank, ["adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d"]);
        let windows = Windows::Adaptive { sizes: size.per_axis(rank, op, "output_size")? };
        apply(AvgPool::new(windows, None), &[(&*input).into()])
    }

    fn group_norm(input: T, groups: Option<Int>, weight: Option<T>, bias: Option<T>, eps: Float) -> T {
        let groups = groups.map(|groups| groups.size("group_norm", "num_groups")).transpose()?;
        input.group_norm(groups, weight.as_deref(), bias.as_deref(), eps.0)
    }

    fn layer_norm(input: T, axes: usize, weight: Option<T>, bias: Option<T>, eps: Float) -> T {
        input.layer_norm(axes, weight.as_deref(), bias.as_deref(), eps.0)
    }

    fn batch_norm(
        input: T, running_mean: Option<T>, running_var: Option<T>, weight: Option<T>,
        bias: Option<T>, training: bool, momentum: Float, eps: Float
    ) -> T {
        if running_mean.is_some() != running_var.is_some() {
            return Err(bad_value("batch_norm: give both running statistics, or neither".into()));
        }
        input.batch_norm(&BatchNormOptions {
            weight: weight.as_deref(),
            bias: bias.as_deref(),
            running: running_mean.as_deref().zip(running_var.as_deref()),
            training,
            momentum: momentum.0,
            eps: eps.0,
        })
    }

    fn class_loss(
        logits: bool, input: Full, target: T, weight: Option<Full>, ignore_index: Int,
        reduction: &str, label_smoothing: Float
    ) -> T {
        let reduction = match reduction {
            "mean" => LossReduction::Mean,
            "sum" => LossReduction::Sum,
            "none" => LossReduction::None,
            other => {
                let op = if logits { "cross_entropy" } else { "nll_loss" };
                let choices = "use 'mean', 'sum' or 'none'";
                return Err(bad_value(format!("{op}: unknown reduction '{other}'; {choices}")));
            }
        };
        let options = ClassLossOptions {
            weight: weight.as_deref(),
            ignore_index: ignore_index.0 as i64,
            reduction,
            label_smoothing: label_smoothing.0,
        };
        if logits { input.cross_entropy(&target, &options) } else { input.nll_loss(&target, &options) }
    }
}
