//! What users are promised about errors, non-finite values, causality and threads.

use super::case::{Case, PASSES, params, random_params};
use super::{BOUND, algorithms, check};
use crate::base::ConvAlgorithm;
use crate::cpu::conv::plan::Pass;
use crate::cpu::simd::testing::{Random, isas};
use crate::cpu::{Isa, num_threads, set_num_threads};

#[test]
fn every_winograd_plan_keeps_the_error_bound() {
    let (mut random, isa) = (Random(3), Isa::current());
    for params in [
        params([1, 1, 63, 63], [16, 16], [3, 3], [1, 1]),
        params([1, 1, 64, 64], [16, 16], [3, 3], [1, 1]),
        params([1, 1, 1024, 16], [12, 12], [3, 3], [1, 1]),
        params([40, 1, 16, 16], [24, 24], [3, 3], [1, 1]),
        params([2, 1, 128, 16], [12, 12], [5, 5], [1, 1]),
        params([2, 1, 128, 32], [28, 28], [3, 3], [2, 1]),
        params([1, 1, 48, 16], [1, 300], [1, 128], [1, 1]),
    ] {
        for is_rectified in [false, true] {
            let mut case = Case::new(params, &mut random);
            if is_rectified {
                case.input.iter_mut().for_each(|x| *x = x.max(0.0));
            }
            for pass in [Pass::Forward, Pass::WeightGrad] {
                let expected = case.expected(pass);
                for algorithm in algorithms::<f32>(&case, pass, isa, &mut random, usize::MAX) {
                    let actual = case.run::<f32>(pass, isa, &|_| algorithm);
                    let error = case.error(pass, &actual, &expected);
                    assert!(
                        error <= BOUND,
                        "{pass:?} by {algorithm:?} is off by {error}: {params:?}"
                    );
                }
            }
        }
    }
}

/// If it wrongly reported a NaN, the results would still be right, but slower than plain sums.
#[test]
fn winograd_does_not_fall_back_on_finite_data() {
    let mut random = Random(4);
    let case = Case::new(params([2, 1, 9, 19], [7, 13], [3, 5], [1, 1]), &mut random);
    for (pass, isa) in PASSES.into_iter().flat_map(|pass| isas().map(move |isa| (pass, isa))) {
        let plain = case.run::<f32>(pass, isa, &|problem| problem.choose(ConvAlgorithm::Direct));
        let mut plans = algorithms::<f32>(&case, pass, isa, &mut random, 8);
        plans.retain(|algorithm| algorithm.family() == ConvAlgorithm::Winograd);
        assert_eq!(plans.len(), 8);
        for plan in plans {
            assert!(case.run::<f32>(pass, isa, &|_| plan)[..500] != plain[..500], "{plan:?}");
        }
    }
}

#[test]
fn a_nan_or_an_infinity_stays_in_its_windows() {
    let mut random = Random(5);
    for _ in 0..100 {
        let mut case = Case::new(random_params(&mut random), &mut random);
        let at = random.between(0, case.input.len() - 1);
        case.input[at] = random.pick(&[f64::NAN, f64::INFINITY]);
        // Times the zeros of the padding, a bad gradient rightly spoils every tap.
        if case.params.axes().iter().all(|axis| axis.padding == [0; 2]) {
            let at = random.between(0, case.output.len() - 1);
            case.output[at] = random.pick(&[f64::NAN, f64::NEG_INFINITY]);
        }
        check::<f32>(&case, &mut random);
    }
}

#[test]
fn a_bad_gradient_stays_in_its_windows_despite_padding() {
    let (mut random, isa, pass) = (Random(6), Isa::current(), Pass::InputGrad);
    for _ in 0..100 {
        let mut case = Case::new(random_params(&mut random), &mut random);
        let at = random.between(0, case.output.len() - 1);
        case.output[at] = f64::NAN;
        let expected = case.expected(pass);
        for algorithm in algorithms::<f32>(&case, pass, isa, &mut random, 3) {
            let error = case.error(pass, &case.run::<f32>(pass, isa, &|_| algorithm), &expected);
            assert!(error <= BOUND, "{algorithm:?} is off by {error}: {:?}", case.params);
        }
    }
}

#[test]
fn direct_outputs_depend_on_their_own_window_alone() {
    let mut random = Random(7);
    for channels in [[1, 1, 32, 32], [1, 32, 1, 1], [1, 1, 64, 1], [1, 1, 1, 1]] {
        let (len, taps) = (2000, 9);
        let mut case = Case::new(params(channels, [1, len], [1, taps], [1, 1]), &mut random);
        let run = |case: &Case, isa| {
            case.run::<f32>(Pass::Forward, isa, &|problem| problem.choose(ConvAlgorithm::Direct))
        };
        let before: Vec<_> = isas().map(|isa| run(&case, isa)).collect();
        case.input.chunks_mut(len).for_each(|channel| channel[41 + taps / 2..].fill(1e6));
        for (isa, before) in isas().zip(before) {
            for (before, after) in before.chunks(len).zip(run(&case, isa).chunks(len)) {
                assert_eq!(before[..41], after[..41]);
                assert_ne!(before[41], after[41]);
            }
        }
    }
}

#[test]
fn the_bits_do_not_depend_on_the_number_of_threads() {
    let (mut random, isa, threads) = (Random(8), Isa::current(), num_threads());
    for params in [
        params([5, 1, 24, 40], [29, 31], [3, 3], [1, 1]),
        params([1, 1, 130, 150], [9, 9], [3, 3], [2, 1]),
        params([3, 1, 3, 32], [70, 90], [5, 5], [2, 1]),
        params([2, 1, 40, 2], [1, 9000], [1, 7], [1, 1]),
        params([4, 50, 1, 1], [33, 35], [3, 3], [1, 1]),
        params([2, 9, 12, 12], [20, 20], [3, 3], [1, 2]),
        params([2, 1, 40, 150], [21, 23], [1, 1], [1, 1]),
        params([1, 1, 96, 200], [14, 14], [3, 3], [1, 1]),
        params([1, 1, 128, 64], [20, 20], [3, 3], [1, 1]),
    ] {
        let case = Case::new(params, &mut random);
        for pass in PASSES {
            for algorithm in algorithms::<f32>(&case, pass, isa, &mut random, 4) {
                let run = |threads| {
                    set_num_threads(threads).unwrap();
                    case.run::<f32>(pass, isa, &|_| algorithm)
                };
                let alone = run(1);
                assert!(
                    run(3) == alone && run(16) == alone,
                    "{pass:?} by {algorithm:?}: {params:?}"
                );
            }
        }
    }
    set_num_threads(threads).unwrap();
}
