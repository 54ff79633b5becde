use super::case::{PASSES, params};
use crate::base::{ConvAlgorithm, ParamsConv2D};
use crate::cpu::conv::cost::Machine;
use crate::cpu::conv::geometry::Geometry;
use crate::cpu::conv::plan::{Algorithm, Pass, Problem};

const MACHINES: [Machine; 3] = [machine(4, 16), machine(8, 16), machine(16, 64)];

const fn machine(lanes: usize, tile_columns: usize) -> Machine {
    Machine { lanes, tile_columns, is_single_precision: true, keeps_weights: false }
}

fn choose(machine: Machine, params: &ParamsConv2D, pass: Pass, wanted: ConvAlgorithm) -> Algorithm {
    let forward = Geometry::forward(params);
    let geometry = if pass == Pass::InputGrad { forward.transposed() } else { forward.clone() };
    Problem { machine, pass, forward: &forward, geometry: &geometry }.choose(wanted)
}

#[test]
fn typical_layers_and_their_neighbours_get_their_family() {
    for (machine, pass) in
        MACHINES.into_iter().flat_map(|machine| PASSES.map(|pass| (machine, pass)))
    {
        for (channels, size) in [(127, 27), (128, 28), (129, 29)] {
            let family = |shape, size, kernel| {
                choose(machine, &params(shape, size, kernel, [1, 1]), pass, ConvAlgorithm::Auto)
                    .family()
            };
            let (dense, depthwise) = ([8, 1, channels, channels], [8, channels, 1, 1]);
            assert_eq!(family(dense, [size; 2], [3, 3]), ConvAlgorithm::Winograd);
            assert_eq!(family(dense, [1, 40 * size], [1, 7]), ConvAlgorithm::Winograd);
            assert_eq!(family(dense, [size; 2], [1, 1]), ConvAlgorithm::Gemm);
            assert_eq!(family(depthwise, [size; 2], [3, 3]), ConvAlgorithm::Depthwise);
            assert_eq!(
                family([2, 1, 1, 1], [1, 999 * size], [1, 8 * channels]),
                ConvAlgorithm::Toeplitz
            );
        }
    }
}

#[test]
fn the_strided_first_layer_of_a_small_network_gets_a_product_for_its_weights() {
    for outputs in [8, 16, 24] {
        let stem = params([8, 1, 3, outputs], [130, 130], [3, 3], [2, 1]);
        assert_eq!(
            choose(MACHINES[2], &stem, Pass::WeightGrad, ConvAlgorithm::Auto),
            Algorithm::Direct
        );
    }
}

#[test]
fn a_family_can_be_forced_where_it_applies() {
    use ConvAlgorithm::{Depthwise, Direct, Gemm, Thin, Toeplitz, Winograd};
    let (small, wide) = (
        params([1, 1, 2, 2], [6, 9], [3, 3], [1, 1]),
        params([8, 1, 128, 128], [28, 28], [3, 3], [1, 1]),
    );
    for (machine, pass) in
        MACHINES.into_iter().flat_map(|machine| PASSES.map(|pass| (machine, pass)))
    {
        for family in [Gemm, Depthwise, Thin, Winograd, Toeplitz] {
            assert_eq!(choose(machine, &small, pass, family).family(), family);
        }
        assert_eq!(choose(machine, &wide, pass, Depthwise).family(), Winograd);
        assert_eq!(choose(machine, &wide, pass, Direct), Algorithm::Direct);
        let double = Machine { is_single_precision: false, ..machine };
        assert_eq!(choose(double, &wide, pass, Winograd), Algorithm::Direct);
    }
}
