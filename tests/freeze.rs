//! Freezing a Rust closure.

use faltung::{
    BatchNormOptions, ConvOptions, DType, Device, Distribution, ErrorKind, Frozen, Generator,
    PoolOptions, Result, Tensor, freeze,
};

type Forward<'a> = &'a dyn Fn(&Tensor) -> Result<Tensor>;

const EXAMPLE: [usize; 3] = [2, 3, 8];
const OTHERS: [[usize; 3]; 4] = [[1, 3, 8], [5, 3, 8], [2, 3, 13], [3, 3, 6]];

fn normal(shape: &[usize]) -> Result<Tensor> {
    let generator = Generator::new(shape.iter().product::<usize>() as u64);
    let distribution = Distribution::Normal { mean: 0.0, std: 1.0 };
    Tensor::random(distribution, shape, DType::F32, Device::Cpu, &generator)
}

/// Freezes a function of one tensor, and sends it through a file.
fn reloaded(mut forward: impl FnMut(&Tensor) -> Result<Tensor>) -> Result<Frozen> {
    let model = freeze(&[normal(&EXAMPLE)?], |inputs| Ok(vec![forward(&inputs[0])?]))?;
    Frozen::from_bytes(&model.to_bytes()?, Device::Cpu)
}

fn assert_agrees(name: &str, model: &Frozen, forward: Forward, shape: &[usize]) -> Result<()> {
    let input = normal(shape)?;
    let (expected, got) = (forward(&input)?, model.run(&[input])?.remove(0));
    assert_eq!(got.shape(), expected.shape(), "{name} of {shape:?}");
    let errors = got.sub(&expected)?.to_vec::<f32>()?;
    assert!(errors.iter().all(|error| error.abs() < 1e-5), "{name} of {shape:?}: {errors:?}");
    Ok(())
}

fn kind<T>(outcome: Result<T>) -> Option<ErrorKind> {
    outcome.err().map(|error| error.kind())
}

#[test]
fn other_sizes_give_what_the_closure_gives() -> Result<()> {
    let (weight, mean) = (normal(&[4, 3, 3])?.into_parameter()?, normal(&[3])?);
    let variance = mean.square()?.add(1)?;
    let same = ConvOptions { stride: [2], padding: faltung::Padding::Same, ..Default::default() };
    let norm = BatchNormOptions {
        weight: None,
        bias: Some(&mean),
        running: Some((&mean, &variance)),
        training: false,
        momentum: 0.1,
        eps: 1e-5,
    };
    let cases: [(&str, Forward); 10] = [
        ("conv", &|x| x.batch_norm(&norm)?.conv1d(&weight, None, &same)?.relu()),
        ("max_pool", &|x| x.max_pool(&PoolOptions::new([2]))),
        ("adaptive_avg_pool", &|x| x.adaptive_avg_pool([3])),
        ("mean", &|x| x.sub(&x.mean(&[0, 2], true)?)),
        ("flatten", &|x| x.flatten(1, -1)?.unsqueeze(0)?.softmax(-1)),
        ("reshape", &|x| x.transpose(1, 2)?.reshape(&[-1, 3])),
        ("narrow", &|x| x.narrow(2, -3, 2)),
        ("cat", &|x| Tensor::cat(&[x.zeros_like()?, x.cumsum(2)?], 2)),
        ("identity", &|x| Ok(x.clone())),
        ("write", &|x| {
            let copy = x.duplicate()?;
            copy.select(2, -1)?.add_in_place(1).map(|()| copy)
        }),
    ];
    for (name, forward) in cases {
        let model = reloaded(forward)?;
        OTHERS.iter().try_for_each(|shape| assert_agrees(name, &model, forward, shape))?;
    }
    Ok(())
}

#[test]
fn a_size_that_was_read_cannot_change() -> Result<()> {
    let batch_inside = |x: &Tensor| x.transpose(0, 1)?.contiguous()?.transpose(0, 1);
    let cases: [(&str, Forward); 5] = [
        ("shape", &|x| x.mul(x.shape()[2] as f64)),
        ("numel", &|x| x.mul(x.relu()?.numel() as f64)),
        ("storage_len", &|x| x.mul(x.storage_len() as f64)),
        ("stride across the batch", &|x| x.mul(batch_inside(x)?.strides()[1] as f64)),
        ("stride of a gap", &|x| x.mul(batch_inside(x)?.select(0, 0)?.strides()[0] as f64)),
    ];
    for (name, forward) in cases {
        let model = reloaded(forward)?;
        assert_agrees(name, &model, forward, &EXAMPLE)?;
        for shape in OTHERS {
            assert_eq!(kind(model.run(&[normal(&shape)?])), Some(ErrorKind::Unsupported), "{name}");
        }
    }
    Ok(())
}

#[test]
fn what_a_graph_cannot_hold_is_refused() -> Result<()> {
    let (total, calls) = (normal(&EXAMPLE)?, std::cell::Cell::new(0.0));
    let cases: [(&str, Forward); 7] = [
        ("read", &|x| x.mul(x.to_vec::<f64>()?[0])),
        ("ignored error", &|x| x.mul(x.to_vec::<f64>().map_or(1.0, |values| values[0]))),
        ("random", &|x| x.dropout(0.5)),
        ("buffer", &|x| total.add_in_place(x).map(|()| total.clone())),
        ("counter", &|x| x.mul(calls.replace(calls.get() + 1.0))),
        ("thread", &|x| std::thread::scope(|scope| scope.spawn(|| x.relu()).join().unwrap())),
        ("nested", &|x| freeze(std::slice::from_ref(x), |x| Ok(x.to_vec())).map(|_| x.clone())),
    ];
    for (name, forward) in cases {
        assert_eq!(kind(reloaded(forward)), Some(ErrorKind::Unsupported), "{name}");
    }
    Ok(())
}

#[test]
fn the_model_shares_nothing_with_its_weights_or_its_example() -> Result<()> {
    let weight = Tensor::from_slice(&[2f32], &[1])?;
    let example = [Tensor::from_slice(&[1f32, 2.0], &[2])?];
    let model = freeze(&example, |inputs| {
        inputs[0].add_in_place(1)?;
        Ok(vec![inputs[0].mul(&weight)?])
    })?;
    weight.add_in_place(10)?;
    assert_eq!(model.run(&example)?[0].to_vec::<f32>()?, [4.0, 6.0]);
    assert_eq!(example[0].to_vec::<f32>()?, [1.0, 2.0]);
    Ok(())
}

#[test]
fn inputs_and_outputs_keep_their_order() -> Result<()> {
    let ints = |values: &[i64]| Tensor::from_slice(values, &[values.len()]);
    let twice = ints(&[1, 2])?;
    let model = freeze(&[twice.clone(), twice], |x| Ok(vec![x[0].sub(&x[1])?, x[1].clone()]))?;
    let outputs = model.run(&[ints(&[5, 7, 9])?, ints(&[1, 2, 3])?])?;
    assert_eq!(outputs[0].to_vec::<i64>()?, [4, 5, 6]);
    assert_eq!(outputs[1].to_vec::<i64>()?, [1, 2, 3]);
    assert_eq!(model.nesting(), r#"{"tuple":[0,1]}"#);
    Ok(())
}

#[test]
fn bad_examples_and_results_are_errors() -> Result<()> {
    let identity = |inputs: &[Tensor]| Ok(inputs.to_vec());
    let empty = Tensor::zeros(&[0, 3], DType::F32, Device::Cpu)?;
    assert_eq!(kind(freeze(&[], identity)), Some(ErrorKind::Value));
    assert_eq!(kind(freeze(&[empty], identity)), Some(ErrorKind::Value));
    assert_eq!(kind(freeze(&[normal(&[2])?], |_| Ok(vec![]))), Some(ErrorKind::Value));
    assert_eq!(kind(reloaded(|x| x.select(0, 9))), Some(ErrorKind::Index));
    Ok(())
}
