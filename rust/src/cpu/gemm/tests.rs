use super::matmul::Matmul;
use super::{Dim, Gemm};
use crate::base::Layout;
use crate::cpu::simd::Ptr;
use crate::cpu::simd::testing::{Array, Random, Sample, isas, relative_error};

fn check<T: Sample>(random: &mut Random, [batch, rows, depth, columns]: [usize; 4]) {
    let b_batch = random.pick(&[1, batch]);
    let (a, b) = (random.noise(batch * rows * depth), random.noise(b_batch * depth * columns));
    let bias = random.pick(&[true, false]).then(|| random.noise(columns));
    let mut expected = Vec::new();
    for (index, row) in a.chunks(depth).enumerate() {
        let b = &b[index / rows % b_batch * depth * columns..];
        expected.extend((0..columns).map(|j| {
            let sum: f64 = row.iter().enumerate().map(|(k, x)| x * b[k * columns + j]).sum();
            sum + bias.as_ref().map_or(0.0, |bias| bias[j])
        }));
    }

    let front = random.pick(&[true, false, false]);
    let dense = |shape: &[usize], values: &[f64]| {
        Array::<T>::new(Layout::contiguous(shape).unwrap(), values, front)
    };
    let a_layout = random.layout(&[batch, rows, depth]);
    let b_layout = random.layout(&[b_batch, depth, columns]);
    let b_layout = b_layout.broadcast_to(&[batch, depth, columns]).unwrap();
    let case = format!("{a_layout:?} times {b_layout:?}");
    let (a, b) = (Array::<T>::new(a_layout, &a, front), Array::<T>::new(b_layout, &b, front));
    let bias = bias.map(|bias| dense(&[columns], &bias));
    for isa in isas() {
        let mut output = dense(&[batch, rows, columns], &[]);
        let bias = bias.as_ref().map(Array::view);
        Matmul::<T>::new(isa, a.view(), b.view(), bias, &output.view_mut()).run().unwrap();
        let error = relative_error(&output.into_values(), &expected, depth);
        assert!(error <= T::TOLERANCE, "{isa:?} is off by {error} on {case}");
    }
}

#[test]
fn matmul_matches_the_plain_sums_for_any_strides() {
    let mut random = Random(1);
    for case in 0..600 {
        let mut size = |most| {
            let most = random.pick(&[1, 8, 40, most]);
            random.between(1, most)
        };
        let shape = [size(3).min(3), size(150), size(500), size(150)];
        if case % 4 == 0 {
            check::<f64>(&mut random, shape)
        } else {
            check::<f32>(&mut random, shape)
        }
    }
}

#[test]
fn matmul_cuts_large_matrices_into_blocks() {
    let mut random = Random(2);
    let few_rows = [[1, 1, 7000, 19], [1, 2, 900, 300], [1, 8, 400, 96], [1, 11, 100, 160]];
    for shape in few_rows.into_iter().chain([[2, 5, 70, 160], [1, 600, 20, 70], [1, 9, 800, 410]]) {
        (0..6).for_each(|_| check::<f32>(&mut random, shape));
    }
}

#[test]
fn matmul_takes_pairs_of_steps_for_few_columns() {
    let mut random = Random(4);
    for (columns, depth) in [(2, 16), (8, 19), (9, 22), (16, 17), (67, 20), (77, 401)] {
        (0..8).for_each(|case| check::<f32>(&mut random, [1, 9 + case, depth, columns]));
    }
}

fn check_rearranging<T: Sample>(random: &mut Random) {
    let shape = [(); 3].map(|()| random.pick(&[1, 3, 9, 16, 17, 40]));
    let [from, to] = [(); 2].map(|()| random.layout(&shape));
    let dims = [0, 1, 2].map(|axis| Dim::new(shape[axis], from.strides[axis], to.strides[axis]));
    let (values, front) = (random.noise(from.numel()), random.pick(&[true, false]));
    let source = Array::<T>::new(from, &values, front);
    for isa in isas() {
        let (gemm, mut target): (Gemm<T>, _) =
            (T::kernels(isa), Array::<T>::new(to.clone(), &[], front));
        // SAFETY: both arrays span their layouts.
        unsafe { gemm.rearrange(Ptr::of(&source.view()), Ptr::of(&target.view_mut()), dims) };
        assert!(target.into_values() == values, "{isa:?} fails on {dims:?}");
    }
}

#[test]
fn a_block_is_rearranged_between_any_orders_and_nothing_else_is_touched() {
    let mut random = Random(3);
    (0..600).for_each(|_| check_rearranging::<f32>(&mut random));
    (0..150).for_each(|_| check_rearranging::<f64>(&mut random));
}
