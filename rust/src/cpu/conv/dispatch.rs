//! Runs a pass with the algorithm that the planner chose.

use super::cost::Machine;
use super::job::Job;
use super::partial_sums::bias_grad;
use super::plan::{Algorithm, Pass, Problem};
use super::{depthwise, direct, direct_grad, pointwise_grad, scatter, toeplitz, winograd};
use crate::base::{ConvAlgorithm, DType, Result};
use crate::cpu::simd::Float;

/// `forward` is the job as the forward pass sees it, whatever the pass.
pub fn run<T: Float>(
    forward: &Job<T>,
    pass: Pass,
    choose: &dyn Fn(&Problem) -> Algorithm,
) -> Result<()> {
    let transposed = (pass == Pass::InputGrad).then(|| forward.geometry.transposed());
    let job = transposed.as_ref().map_or(*forward, |geometry| forward.transposed(geometry));
    if job.geometry.pixels() == 0 {
        job.fill_target();
        job.finish_target();
        return Ok(());
    }
    let machine = Machine {
        lanes: job.gemm.lanes,
        tile_columns: job.gemm.tile_columns,
        is_single_precision: T::DTYPE == DType::F32,
        keeps_weights: job.kept.is_some(),
    };
    let problem = Problem { machine, pass, forward: forward.geometry, geometry: job.geometry };
    let algorithm = choose(&problem);
    if pass == Pass::InputGrad
        && (!job.geometry.covers_target() || matches!(algorithm, Algorithm::Toeplitz { .. }))
    {
        job.fill_target();
    }
    if !attempt(forward, &job, pass, algorithm)? {
        // A NaN or an infinity may have spread beyond its windows.
        let exact = if pass == Pass::WeightGrad {
            Algorithm::Direct
        } else {
            problem.choose(ConvAlgorithm::Direct)
        };
        if pass == Pass::InputGrad && !job.geometry.covers_target() {
            job.fill_target();
        }
        attempt(forward, &job, pass, exact)?;
    }
    Ok(())
}

/// Returns whether the results stand.
fn attempt<T: Float>(
    forward: &Job<T>,
    job: &Job<T>,
    pass: Pass,
    algorithm: Algorithm,
) -> Result<bool> {
    let is_weight_grad = pass == Pass::WeightGrad;
    if is_weight_grad
        && !matches!(algorithm, Algorithm::Direct | Algorithm::Depthwise)
        && job.bias.is_some()
    {
        bias_grad(job)?;
        return attempt(&forward.without_bias(), &job.without_bias(), pass, algorithm);
    }
    let finishes_its_results = job.geometry.covers_target()
        && matches!(algorithm, Algorithm::Direct | Algorithm::Depthwise | Algorithm::Winograd(_));
    if !job.epilogue.is_none() && !finishes_its_results {
        let stand = attempt(&forward.without_epilogue(), &job.without_epilogue(), pass, algorithm)?;
        job.finish_target();
        return Ok(stand);
    }
    match algorithm {
        Algorithm::Direct if is_weight_grad => direct_grad::run(job).map(|_| true),
        Algorithm::Direct => direct::run(job).map(|()| true),
        Algorithm::Pointwise if job.weights.input_step == 1 => {
            pointwise_grad::run(job).map(|()| true)
        }
        Algorithm::Pointwise => direct_grad::run(job).map(|_| true),
        Algorithm::Depthwise if is_weight_grad => depthwise::run_grad(job),
        Algorithm::Depthwise => depthwise::run(job).map(|()| true),
        Algorithm::Scatter if pass == Pass::InputGrad => scatter::run(forward).map(|()| true),
        Algorithm::Scatter => {
            scatter::run(&job.transposed(&job.geometry.transposed())).map(|()| true)
        }
        Algorithm::Mirrored => direct_grad::run(&job.transposed(&job.geometry.transposed())),
        Algorithm::Winograd(plan) if const { matches!(T::DTYPE, DType::F32) } => {
            if is_weight_grad {
                winograd::run_grad(job, &plan)
            } else {
                winograd::run(job, &plan)
            }
        }
        Algorithm::Winograd(_) => unreachable!("Winograd is planned for float32 only"),
        Algorithm::Toeplitz { cell } => toeplitz::run(forward, pass, cell, &|folded| {
            run(folded, pass, &|cells| cells.choose_for_cells())
        }),
    }
}
