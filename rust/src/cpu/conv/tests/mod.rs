mod case;
mod planning;
mod promises;

use std::cell::RefCell;

use self::case::{Case, PASSES, params, random_params};
use super::plan::{Algorithm, Pass};
use crate::backend::Pointwise;
use crate::cpu::ACTIVATIONS;
use crate::cpu::Isa;
use crate::cpu::simd::testing::{Random, Sample, isas};

/// What is promised of the fast algorithms in float32.
const BOUND: f64 = 2e-5;

/// Every algorithm that takes the case. Of many Winograd plans, `most` are drawn.
fn algorithms<T: Sample>(
    case: &Case,
    pass: Pass,
    isa: Isa,
    random: &mut Random,
    most: usize,
) -> Vec<Algorithm> {
    let all = RefCell::new(Vec::new());
    case.run::<T>(pass, isa, &|problem| {
        all.replace(problem.candidates());
        Algorithm::Direct
    });
    let all = all.into_inner().into_iter().map(|(algorithm, _)| algorithm);
    let (mut plans, others): (Vec<_>, Vec<_>) =
        all.partition(|a| matches!(a, Algorithm::Winograd(_)));
    while plans.len() > most {
        plans.swap_remove(random.between(0, plans.len() - 1));
    }
    if others.is_empty() { vec![Algorithm::Direct] } else { [others, plans].concat() }
}

/// Compares the algorithms with the reference, in all passes and on every instruction set.
fn check<T: Sample>(case: &Case, random: &mut Random) {
    for pass in PASSES {
        let expected = case.expected(pass);
        for isa in isas() {
            for algorithm in algorithms::<T>(case, pass, isa, random, 3) {
                let error = case.error(pass, &case.run::<T>(pass, isa, &|_| algorithm), &expected);
                let bound = if algorithm.is_exact() { T::TOLERANCE } else { BOUND };
                assert!(
                    error <= bound,
                    "{pass:?} by {algorithm:?} on {isa:?} is off by {error}: {:?}",
                    case.params
                );
            }
        }
    }
}

#[test]
fn every_algorithm_matches_the_reference_on_ragged_geometries() {
    let mut random = Random(1);
    for index in 0..400 {
        let case = Case::new(random_params(&mut random), &mut random);
        if index % 5 == 0 {
            check::<f64>(&case, &mut random)
        } else {
            check::<f32>(&case, &mut random)
        }
    }
}

#[test]
fn every_algorithm_matches_the_reference_across_blocks() {
    let mut random = Random(2);
    for params in [
        params([2, 1, 70, 140], [9, 10], [3, 3], [1, 1]),
        params([3, 1, 20, 24], [31, 53], [3, 3], [2, 1]),
        params([2, 1, 400, 150], [13, 13], [1, 1], [1, 1]),
        params([2, 2, 17, 9], [1, 1500], [1, 7], [1, 300]),
        params([2, 37, 1, 1], [30, 75], [3, 3], [1, 1]),
        params([2, 19, 4, 4], [9, 20], [3, 3], [2, 1]),
        params([1, 1, 3, 20], [150, 160], [3, 3], [1, 1]),
        params([2, 2, 1, 1], [1, 3000], [1, 129], [1, 1]),
    ] {
        check::<f32>(&Case::new(params, &mut random), &mut random);
    }
}

/// The gaps hold NaN, which must neither be read nor be replaced.
#[test]
fn every_algorithm_takes_pixels_with_gaps() {
    let mut random = Random(10);
    let ragged: Vec<_> = (0..100).map(|_| random_params(&mut random)).collect();
    for params in ragged.into_iter().chain([
        params([2, 1, 20, 40], [17, 21], [3, 3], [1, 1]),
        params([2, 37, 1, 1], [9, 75], [3, 3], [2, 1]),
        params([1, 1, 32, 70], [21, 21], [1, 1], [1, 1]),
    ]) {
        let mut case = Case::new(params, &mut random);
        case.gaps = random.pick(&[[0, 1], [1, 0], [3, 16], [16, 5], [0, 70], [70, 0]]);
        check::<f32>(&case, &mut random);
    }
}

#[test]
fn depthwise_layers_take_any_taps_in_tiles_of_either_width() {
    let mut random = Random(13);
    for taps in [1, 2, 3, 4, 5, 6, 7, 8, 15] {
        for (outputs, stride) in [(8, 1), (13, 2), (14, 1), (16, 2), (41, 1), (70, 1), (81, 1)] {
            let size = [3, (outputs - 1) * stride + 1];
            let case = Case::new(params([1, 19, 1, 1], size, [2, taps], [stride, 1]), &mut random);
            check::<f32>(&case, &mut random);
        }
    }
}

/// A row takes over the table of the row above, until that has crossed its room.
#[test]
fn depthwise_layers_take_many_rows_of_any_width() {
    let mut random = Random(14);
    for (size, kernel, stride) in [
        ([70, 15], [3, 3], 1),
        ([12, 192], [3, 3], 1),
        ([7, 193], [3, 3], 1),
        ([41, 90], [5, 5], 2),
        ([30, 120], [7, 2], 3),
    ] {
        let case = Case::new(params([2, 5, 1, 1], size, kernel, [stride, 1]), &mut random);
        check::<f32>(&case, &mut random);
    }
}

/// Their pixels are copied to a ring, which must wrap around along rows, columns and images.
#[test]
fn depthwise_layers_take_pixels_that_lie_a_page_apart() {
    let mut random = Random(12);
    let ragged = (0..400).map(|_| random_params(&mut random));
    let ragged: Vec<_> = ragged.filter(|params| params.groups() > 1).take(60).collect();
    for params in ragged.into_iter().chain([
        params([2, 37, 1, 1], [9, 75], [3, 3], [1, 1]),
        params([2, 19, 1, 1], [17, 20], [5, 5], [2, 1]),
        params([2, 9, 2, 2], [15, 14], [3, 3], [1, 2]),
        params([2, 21, 1, 1], [1, 500], [1, 31], [1, 1]),
        params([2, 21, 1, 1], [1, 700], [1, 3], [1, 50]),
        params([2, 8, 1, 2], [1, 900], [1, 9], [4, 1]),
    ]) {
        let channels = [params.in_channels(), params.out_channels()];
        let mut case = Case::new(params, &mut random);
        case.gaps = channels.map(|used| used.next_multiple_of(1024) - used);
        check::<f32>(&case, &mut random);
    }
}

#[test]
fn the_pointwise_gradient_matches_the_reference_across_its_slabs_and_parts() {
    let (mut random, pass) = (Random(11), Pass::WeightGrad);
    for (channels, pixels, gaps) in [
        ([1, 1, 1, 1], 1, [0, 0]),
        ([1, 1, 16, 7], 193, [0, 0]),
        ([1, 1, 32, 200], 800, [0, 9]),
        ([1, 1, 270, 50], 1201, [2, 0]),
        ([2, 3, 17, 33], 1000, [1, 1]),
        // Pixels of the target that lie a page apart are copied.
        ([1, 1, 70, 211], 401, [0, 813]),
        ([1, 2, 67, 512], 9, [0, 0]),
    ] {
        let mut case = Case::new(params(channels, [1, pixels], [1, 1], [1, 1]), &mut random);
        case.gaps = gaps;
        let expected = case.expected(pass);
        for isa in isas() {
            assert!(
                algorithms::<f32>(&case, pass, isa, &mut random, 0).contains(&Algorithm::Pointwise)
            );
            let actual = case.run::<f32>(pass, isa, &|_| Algorithm::Pointwise);
            let error = case.error(pass, &actual, &expected);
            assert!(error <= f32::TOLERANCE, "{isa:?} is off by {error}: {:?}", case.params);
        }
    }
}

#[test]
fn every_algorithm_clamps_and_activates_each_of_its_results_once() {
    let (mut random, isas) = (Random(9), Vec::from_iter(isas()));
    for index in 0..96 {
        let (mut case, isa) =
            (Case::new(random_params(&mut random), &mut random), random.pick(&isas));
        let activation = ACTIVATIONS.get(index / 2 % (ACTIVATIONS.len() + 1)).copied();
        let low = if activation.is_some() { -1.0 } else { 0.0 };
        (case.clamp, case.activation) = (Some([low, f64::INFINITY]), activation);
        case.gaps = [index % 2 * 3; 2];
        let finish = |sum: f64| match (activation, sum.max(low)) {
            (Some(Pointwise::Silu), x) => x / (1.0 + (-x).exp()),
            (Some(Pointwise::Gelu), x) => 0.5 * x * libm::erfc(-x / 2f64.sqrt()),
            (Some(_), x) => x * (x + 3.0).clamp(0.0, 6.0) / 6.0,
            (None, x) => x,
        };
        for pass in [Pass::Forward, Pass::InputGrad] {
            let expected: Vec<_> = case.expected(pass).into_iter().map(finish).collect();
            for algorithm in algorithms::<f32>(&case, pass, isa, &mut random, 3) {
                let error =
                    case.error(pass, &case.run::<f32>(pass, isa, &|_| algorithm), &expected);
                assert!(error <= BOUND, "{algorithm:?} is off by {error}: {:?}", case.params);
            }
        }
    }
}
