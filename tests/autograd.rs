//! The crate on its own, with no Python: training, the graph, and memory that is shared.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use faltung::autograd::{BackwardOptions, custom_op, grad};
use faltung::optim::{Adam, AdamOptions, Sgd, SgdOptions};
use faltung::{
    BatchNormOptions, ClassLossOptions, ConvOptions, DType, Device, Distribution, ErrorKind,
    Generator, PoolOptions, Result, Tensor, no_grad,
};

fn noise(shape: &[usize], seed: u64) -> Result<Tensor> {
    let normal = Distribution::Normal { mean: 0.0, std: 1.0 };
    Tensor::random(normal, shape, DType::F64, Device::Cpu, &Generator::new(seed))
}

fn vector(values: &[f64]) -> Result<Tensor> {
    Tensor::from_slice(values, &[values.len()])
}

fn gradient(tensor: &Tensor) -> Result<Vec<f64>> {
    tensor.grad().expect("a gradient").to_vec()
}

fn dot(a: &Tensor, b: &Tensor) -> Result<f64> {
    Ok(a.mul(b)?.sum(&[], false)?.item()?.to_f64())
}

#[test]
fn a_small_network_learns_its_batch() -> Result<()> {
    let (images, labels) =
        (noise(&[8, 2, 8, 6], 0)?, Tensor::from_slice(&[0i64, 1, 2, 0, 1, 2, 0, 1], &[8])?);
    let filters = noise(&[6, 2, 3, 3], 1)?.into_parameter()?;
    let head = noise(&[3, 36], 2)?.mul(0.1)?.into_parameter()?;
    let mut adam =
        Adam::new([filters.clone(), head.clone()], AdamOptions { lr: 0.05, ..Default::default() });
    let scores = || {
        let maps = images.conv2d(&filters, None, &ConvOptions::default())?;
        let maps = maps.batch_norm(&BatchNormOptions::default())?.relu()?;
        maps.max_pool(&PoolOptions::new([2, 2]))?.view(&[8, -1])?.linear(&head, None)
    };
    for _ in 0..40 {
        adam.zero_grad()?;
        scores()?.cross_entropy(&labels, &ClassLossOptions::default())?.backward()?;
        adam.step()?;
    }
    assert_eq!(scores()?.argmax(Some(1), false)?.to_vec::<i64>()?, labels.to_vec::<i64>()?);
    Ok(())
}

#[test]
fn the_three_passes_of_a_convolution_are_adjoint() -> Result<()> {
    let x = noise(&[2, 6, 9, 11], 0)?.into_parameter()?;
    let w = noise(&[4, 3, 2, 3], 1)?.into_parameter()?;
    let padding = faltung::Padding::Sides([[0, 3], [2, 1]]);
    let y =
        x.conv2d(&w, None, &ConvOptions { stride: [2, 3], padding, dilation: [3, 1], groups: 2 })?;
    let g = noise(&y.shape(), 2)?;
    let inputs = [x, w];
    for (input, gradient) in
        inputs.iter().zip(grad(&[(&y, Some(&g))], &inputs, Default::default())?)
    {
        assert!((dot(input, &gradient.unwrap())? - dot(&y, &g)?).abs() < 1e-10);
    }
    Ok(())
}

#[test]
fn only_the_gradients_asked_for_are_computed() -> Result<()> {
    let (a, b) = (vector(&[2.0])?.into_parameter()?, vector(&[3.0])?.into_parameter()?);
    let calls = Arc::new(AtomicUsize::new(0));
    let counter = calls.clone();
    let same = std::slice::from_ref(&b);
    let watched = custom_op("watched", same, same, move |grads, _| {
        counter.fetch_add(1, Relaxed);
        Ok(grads.to_vec())
    })?;
    assert_ne!(watched[0].storage_id(), b.storage_id());
    let y = a.mul(&watched[0])?;
    let options = BackwardOptions { retain_graph: true, ..Default::default() };
    let found = grad(&[(&y, None)], std::slice::from_ref(&a), options)?;
    assert_eq!((found[0].as_ref().unwrap().to_vec::<f64>()?, calls.load(Relaxed)), (vec![3.0], 0));
    assert!(a.grad().is_none());
    y.backward()?;
    assert_eq!((gradient(&b)?, calls.load(Relaxed)), (vec![2.0], 1));
    Ok(())
}

#[test]
fn parameters_and_gradients_can_move_into_flat_buffers() -> Result<()> {
    let parameters =
        [vector(&[1.0, 2.0])?.into_parameter()?, vector(&[3.0, 4.0])?.into_parameter()?];
    let flat = no_grad(|| Tensor::cat(&parameters, 0))?;
    let flat_grad = flat.zeros_like()?;
    for (parameter, start) in parameters.iter().zip([0, 2]) {
        parameter.set_data(&flat.narrow(0, start, 2)?)?;
        parameter.pin_grad(Some(&flat_grad.narrow(0, start, 2)?))?;
    }
    for _ in 0..2 {
        parameters[0].mul(&parameters[1])?.sum(&[], false)?.backward()?;
    }
    assert_eq!(flat_grad.to_vec::<f64>()?, [6.0, 8.0, 2.0, 4.0]);
    flat.add_in_place(&flat_grad.mul(-0.5)?)?;
    assert_eq!(parameters[1].to_vec::<f64>()?, [2.0, 2.0]);
    parameters[0].set_grad(None)?;
    assert_eq!(flat_grad.to_vec::<f64>()?, [0.0, 0.0, 2.0, 4.0]);
    Ok(())
}

#[test]
fn values_and_gradients_are_shared_independently() -> Result<()> {
    let [a, same_value, same_grad] =
        [1.0, 0.0, 5.0].map(|v| vector(&[v])?.into_parameter()).map(Result::unwrap);
    same_value.set_data(&a)?;
    a.pin_grad(Some(&a.zeros_like()?))?;
    same_grad.pin_grad(a.grad().as_ref())?;
    a.mul(1.0)?.add(&same_value.mul(10.0)?)?.add(&same_grad.mul(100.0)?)?.backward()?;
    assert_eq!((gradient(&a)?, gradient(&same_value)?), (vec![101.0], vec![10.0]));
    Sgd::new([a.clone(), same_value], SgdOptions { lr: 1.0, ..Default::default() }).step()?;
    assert_eq!((a.to_vec::<f64>()?, same_grad.to_vec::<f64>()?), (vec![-110.0], vec![5.0]));
    Ok(())
}

#[test]
fn a_write_through_a_view_reaches_the_history_of_its_base_and_siblings() -> Result<()> {
    let (x, z) = (vector(&[1.0, 2.0, 3.0])?.into_parameter()?, vector(&[4.0])?.into_parameter()?);
    let base = x.mul(2.0)?;
    let sibling = base.narrow(0, 1, 2)?;
    base.narrow(0, 1, 1)?.copy_from(&z)?;
    sibling.square()?.sum(&[], false)?.backward()?;
    assert_eq!((gradient(&x)?, gradient(&z)?), (vec![0.0, 0.0, 24.0], vec![8.0]));
    Ok(())
}

#[test]
fn changing_a_kept_value_is_an_error_and_no_wrong_gradient() -> Result<()> {
    let x = vector(&[3.0])?.into_parameter()?;
    let y = x.square()?;
    no_grad(|| x.add_in_place(1.0))?;
    assert_eq!(y.backward().unwrap_err().kind(), ErrorKind::Autograd);
    Ok(())
}

#[test]
fn a_long_chain_is_walked_and_freed_without_recursion() -> Result<()> {
    let x = vector(&[0.0])?.into_parameter()?;
    let y = (0..200_000).try_fold(x.clone(), |y, _| y.add(1.0))?;
    y.backward()?;
    drop(y);
    assert_eq!(gradient(&x)?, [1.0]);
    Ok(())
}

#[test]
fn threads_add_into_one_gradient_without_losing_any() -> Result<()> {
    let x = vector(&[1.0; 3])?.into_parameter()?;
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                (0..500).try_for_each(|_| x.mul(&x)?.sum(&[], false)?.backward()).unwrap()
            });
        }
    });
    assert_eq!(gradient(&x)?, [4000.0; 3]);
    Ok(())
}

#[test]
fn a_layout_that_was_put_together_by_hand_is_checked() -> Result<()> {
    let values = vector(&[1.0, 2.0])?;
    for strides in [&[usize::MAX][..], &[]] {
        let (shape, strides) = ([2][..].into(), strides.into());
        assert!(values.strided(faltung::internal::Layout { shape, strides, offset: 0 }).is_err());
    }
    Ok(())
}

#[test]
fn an_op_finds_the_data_and_the_history_of_one_moment() -> Result<()> {
    let ones = |shape: &[usize]| Tensor::full(shape, 1, DType::F32, Device::Cpu);
    let (leaf, forms) = (ones(&[3])?.into_parameter()?, [ones(&[3, 3])?, ones(&[3])?]);
    std::thread::scope(|scope| {
        let swaps = scope
            .spawn(|| forms.iter().cycle().take(100_000).try_for_each(|form| leaf.set_data(form)));
        while !swaps.is_finished() {
            let total = leaf.select(0, 0)?.sum(&[], false)?;
            let found = grad(&[(&total, None)], std::slice::from_ref(&leaf), Default::default())?;
            // The leaf has a new node if it was swapped since.
            for gradient in found.iter().flatten() {
                assert_eq!(gradient.sum(&[], false)?.item()?, total.item()?);
            }
        }
        swaps.join().unwrap()
    })
}
