mod case;

use case::{Case, PASSES, params, random_params};

use super::geometry::Geometry;
use super::plan::{Pass, candidates};
use crate::cpu::Isa;
use crate::cpu::simd::testing::{Random, Sample};

/// Runs every algorithm that takes the case, on every instruction set.
fn check<T: Sample>(case: &Case) {
    for pass in PASSES {
        let expected = case.expected(pass);
        for isa in Isa::available() {
            for algorithm in candidates(&Geometry::forward(&case.params), pass) {
                let error = case.error(pass, &case.run::<T>(pass, isa, Some(algorithm)), &expected);
                assert!(
                    error <= T::TOLERANCE,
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
    for index in 0..500 {
        let case = Case::new(random_params(&mut random), &mut random);
        if index % 5 == 0 { check::<f64>(&case) } else { check::<f32>(&case) }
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
    ] {
        check::<f32>(&Case::new(params, &mut random));
    }
}
