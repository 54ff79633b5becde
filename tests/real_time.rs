//! A prepared stream allocates nothing, whichever ops its model has.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use faltung::internal::{self, Fourier, Recorder, RecorderOptions, Sweep, Transform};
use faltung::internal::{GridFilter, GridPadding, GridSample, Sampling, apply, apply_all};
use faltung::{BatchNormOptions, ConvOptions, DType, Device, Divisor, ErrorKind, Frozen, PadMode};
use faltung::{Padding, PoolOptions, ResizeMode, ResizeOptions, Result, Stream, Tensor};

thread_local!(static CALLS: Cell<usize> = const { Cell::new(0) });

struct Counting;

// SAFETY: it only counts, and leaves the work to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        CALLS.set(CALLS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, address: *mut u8, layout: Layout) {
        CALLS.set(CALLS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(address, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

const LONGEST: usize = 48;
const LENGTH: usize = 600;
/// The elements in one frame of the signal `(1, 4, 6, time)`.
const FRAME: usize = 24;

/// Takes the signal, and a control `(1, 4)`.
type Model = fn(&Tensor, &Tensor) -> Result<Tensor>;

fn wave(shape: &[usize]) -> Result<Tensor> {
    let values: Vec<_> = (0..shape.iter().product()).map(|i: usize| (i as f32).sin()).collect();
    Tensor::from_slice(&values, shape)
}

fn frozen(model: Model) -> Result<Frozen> {
    let inputs = [wave(&[1, 4, 6, 60])?, wave(&[1, 4])?];
    let (locate, identify) = (Box::new(String::new), Box::new(|| None));
    let options =
        RecorderOptions { feature: "test".into(), fixed: vec![], ops: None, locate, identify };
    let recorder = Recorder::new(&inputs, options);
    let output = recorder.run(|| model(&inputs[0], &inputs[1])?.to_dtype(DType::F32))?;
    let recorded = recorder.finish(&[output], "0", &[])?;
    Frozen::from_parts(&recorded.graph, recorded.constants, Device::Cpu)
}

fn conv(x: &Tensor, weight: &[usize], groups: usize) -> Result<Tensor> {
    let padding = Padding::Sides([[1, 1], [9, 2]]);
    x.conv2d(
        &wave(weight)?,
        None,
        &ConvOptions { stride: [1, 2], padding, dilation: [1, 3], groups },
    )
}

fn upsampled(x: &Tensor, mode: ResizeMode) -> Result<Tensor> {
    x.resize(None, &ResizeOptions { mode, scales: Some(vec![1.5, 2.0]), ..Default::default() })
}

fn pool() -> PoolOptions<2> {
    PoolOptions { stride: [2, 2], padding: [1, 1], ceil_mode: true, ..PoolOptions::new([3, 3]) }
}

/// Along the first axis of `(steps, batch, 4)`.
fn recur(x: &Tensor, cell: internal::Cell) -> Result<Tensor> {
    let (gates, batch) = (cell.gates() * 5, x.sizes()[1].clone());
    let state = Tensor::filled(
        [batch, 5.into()].into_iter().collect(),
        Some(0.into()),
        DType::F32,
        Device::Cpu,
    )?;
    let (given, weight) = (x.linear(&wave(&[gates, 4])?, None)?, wave(&[gates, 5])?.mul(0.2)?);
    let memory = (cell == internal::Cell::Lstm).then_some(&state);
    let inputs = [(&given).into(), (&state).into(), memory.into(), (&weight).into()];
    Ok(apply_all(&mut Sweep::new(cell, false, None)?, &inputs)?.remove(0))
}

/// There and back, in windows of a prime length.
fn spectrum(x: &Tensor) -> Result<Tensor> {
    let op = |transform| Fourier { transform, length: 37.into(), mirrored: true };
    let parts = apply(op(Transform::FromReal), &[(&x.unfold(3, 37, 5)?).into()])?;
    apply(op(Transform::ToReal), &[(&parts.select(0, 0)?).into(), (&parts.select(0, 1)?).into()])
}

const MODELS: &[(&str, Model)] = &[
    ("elementwise", |x, _| x.tanh()?.mul(&x.gt(0)?)?.add(&wave(&[6, 1])?)),
    ("other dtypes", |x, _| x.to_dtype(DType::BF16)?.exp()?.to_dtype(DType::I32)?.mul(3)),
    ("control", |x, k| x.mul(&k.linear(&wave(&[6, 4])?, None)?.softmax(1)?.unsqueeze(2)?)),
    ("expand", |x, k| {
        Tensor::cat(&[x.clone(), k.unsqueeze(2)?.unsqueeze(2)?.expand_to(x.sizes())?], 1)
    }),
    ("reduce", |x, _| x.var(&[1], 1.0, true)?.add(&x.amax(&[2], true)?)),
    ("argmax", |x, _| x.argmax(Some(1), false)),
    ("cumsum", |x, _| x.cumsum(1)?.cumsum(3)),
    ("sort", |x, _| x.gather(2, &x.argsort(2, true)?)),
    ("scatter", |x, _| x.scatter_add(1, &x.argsort(1, false)?, x)),
    ("embedding", |x, _| {
        wave(&[6, 3])?.index_select(0, &x.select(1, 0)?.argmax(Some(1), false)?.flatten(0, 1)?)
    }),
    ("grid", |x, _| {
        let sampling = Sampling {
            filter: GridFilter::Linear,
            padding: GridPadding::Border,
            align_corners: true,
        };
        let grid = x.narrow(1, 0, 2)?.permute(&[0, 2, 3, 1])?;
        apply(GridSample { sampling }, &[(&wave(&[1, 3, 4, 5])?).into(), (&grid).into()])
    }),
    ("softmax", |x, _| x.log_softmax(1)),
    ("fourier", |x, _| spectrum(x)),
    ("reshape", |x, _| x.permute(&[0, 3, 1, 2])?.reshape(&[1, -1, 16])),
    ("slice", |x, _| x.slice_between(3, 5, -3, 2)),
    ("overwrite", |x, _| x.sin().and_then(|y| y.narrow(1, 0, 2)?.copy_from(3).map(|()| y))),
    ("cat", |x, _| Tensor::cat(&[wave(&[1, 4, 6, 5])?, x.clone(), wave(&[1, 4, 6, 2])?], 3)),
    ("constant pad", |x, _| x.pad(&[[1, 0], [300, 7]], 1)),
    ("reflect", |x, _| {
        x.add(&x.pad_with(&[[2, -2], [50, 0]], PadMode::Reflect)?.slice_between(3, 0, -50, 1)?)
    }),
    ("replicate", |x, _| x.pad_with(&[[3, 3]], PadMode::Replicate)),
    ("nearest", |x, _| upsampled(x, ResizeMode::Nearest)),
    ("linear", |x, _| upsampled(x, ResizeMode::Linear)),
    ("matmul", |x, _| x.permute(&[0, 3, 1, 2]).and_then(|y| y.matmul(&y.transpose(2, 3)?))),
    ("conv", |x, _| conv(x, &[70, 4, 3, 3], 1)?.relu()),
    ("depthwise", |x, _| conv(x, &[4, 1, 3, 3], 4)),
    ("transposed", |x, _| {
        let options = ConvOptions { stride: [2, 3], ..Default::default() };
        x.conv_transpose2d(&wave(&[4, 2, 3, 5])?, None, &options, [0, 1])
    }),
    ("max pool", |x, _| x.max_pool(&pool())),
    ("average pool", |x, _| x.avg_pool(&pool(), Divisor::Padded)),
    ("adaptive pool", |x, _| x.transpose(2, 3)?.select(0, 0)?.adaptive_avg_pool([4])),
    ("batch norm", |x, _| {
        let running = (&wave(&[4])?, &wave(&[4])?.exp()?);
        x.batch_norm(&BatchNormOptions {
            running: Some(running),
            training: false,
            ..Default::default()
        })
    }),
    ("layer norm", |x, _| x.transpose(1, 3)?.layer_norm(1, Some(&wave(&[4])?), None, 0.1)),
    ("group norm", |x, _| {
        x.select(0, 0)?.permute(&[2, 0, 1])?.group_norm(Some(2), None, None, 0.1)
    }),
    ("lstm", |x, _| recur(&x.select(0, 0)?.permute(&[2, 1, 0])?, internal::Cell::Lstm)),
    ("gru across", |x, _| recur(&x.select(0, 0)?.permute(&[1, 2, 0])?, internal::Cell::Gru)),
];

#[test]
fn no_op_allocates_from_the_first_push_on() -> Result<()> {
    let (signal, knobs) = (wave(&[1, 4, 6, LENGTH])?, wave(&[1, 4])?);
    let sizes = [LONGEST, 1, 0, 7, LONGEST, 16].repeat(5);
    let chunks =
        signal.split(&sizes, 3)?.iter().map(Tensor::to_vec).collect::<Result<Vec<Vec<f32>>>>()?;
    let values = knobs.to_vec::<f32>()?;
    for (name, model) in MODELS {
        let mut stream = Stream::new(&frozen(*model)?, &[Some(3), None]).expect(name);
        stream.prepare(LONGEST)?;
        let (_, mut shape, axis) = stream.outputs().remove(0);
        let frame: usize = shape.iter().product();
        let mut rooms = vec![vec![0f32; frame * stream.most_frames(LONGEST)?[0]]; chunks.len() + 1];
        let mut counts = vec![0; rooms.len()];

        let before = CALLS.get();
        for is_whole in [false, true] {
            for (turn, chunk) in chunks.iter().enumerate() {
                counts[turn] = stream.push_into([&chunk[..], &values], [&mut rooms[turn][..]])?[0];
            }
            match is_whole {
                true => {
                    counts[chunks.len()] = stream.flush_into([&mut rooms[chunks.len()][..]])?[0]
                }
                false => stream.reset(),
            }
        }
        assert_eq!(CALLS.get() - before, 0, "{name}");

        let part = |(room, &count): (&Vec<f32>, &usize)| {
            shape[axis] = count;
            Tensor::from_slice(&room[..count * frame], &shape)
        };
        let parts = rooms.iter().zip(&counts).map(part).collect::<Result<Vec<_>>>()?;
        let (actual, expected) = (Tensor::cat(&parts, axis as isize)?, model(&signal, &knobs)?);
        let largest = |x: &Tensor| x.abs()?.amax(&[], false)?.item().map(|x| x.to_f64());
        assert_eq!(actual.shape(), expected.shape(), "{name}");
        assert!(largest(&actual.sub(&expected)?)? <= 2e-5 * largest(&expected)?, "{name}");
    }
    Ok(())
}

#[test]
fn memory_that_does_not_fit_changes_nothing() -> Result<()> {
    let mut stream = Stream::new(&frozen(|x, _| x.cumsum(3))?, &[Some(3), None])?;
    let (ones, knobs, mut room) = ([1f32; 2 * FRAME], [0f32; 4], [0f32; 2 * FRAME]);
    let mut kind = |inputs: &[&[f32]], len: usize| {
        stream.push_into(inputs.iter().copied(), [&mut room[..len]]).err().map(|error| error.kind())
    };
    assert_eq!(kind(&[&ones, &knobs], 2 * FRAME), None);
    assert_eq!(kind(&[&ones], 2 * FRAME), Some(ErrorKind::Type));
    assert_eq!(kind(&[&ones[1..], &knobs], 2 * FRAME), Some(ErrorKind::Value));
    assert_eq!(kind(&[&ones, &knobs[1..]], 2 * FRAME), Some(ErrorKind::Value));
    assert_eq!(kind(&[&ones, &knobs], 2 * FRAME - 1), Some(ErrorKind::Value));
    assert_eq!(kind(&[&ones, &knobs], 2 * FRAME), None);
    assert_eq!(room[..2], [3.0, 4.0]);
    Ok(())
}
