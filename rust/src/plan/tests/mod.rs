//! Every cut that a segment allows, not just the cheapest, against its tasks one by one.

mod random;

use self::random::Network;
use super::bands::{BandTiles, Bands};
use super::cut::Cut;
use super::draft::Draft;
use super::segment::{Segment, uses};
use super::slices::{Slices, UNIT};
use super::step::Step;
use super::{Buffer, Kernel, Origin, Place, Plan, Task, activations, chains, copies};
use crate::backend::{Chain, Link, Pointwise, Term};
use crate::base::{DType, Layout};
use crate::cpu::Scratch;
use crate::cpu::testing::{Array, Random, relative_error};

fn whole(tasks: &[Task]) -> impl Iterator<Item = Cut> {
    tasks.iter().map(|task| Cut::Whole(Box::new(task.clone())))
}

/// The values of the wanted buffers. All that is not given starts as NaN.
fn run(network: &Network, cuts: impl Iterator<Item = Cut>) -> Vec<Vec<f64>> {
    let (buffers, mut random) = (&network.buffers, Random(0));
    let allocate = |&Buffer { bytes, origin }| {
        let len = if origin == Origin::Given { bytes / 4 } else { 0 };
        // Weights this small do not magnify the rounding of earlier layers.
        let values: Vec<_> = random.noise(len).iter().map(|x| x / 8.0).collect();
        Array::<f32>::new(Layout::contiguous(&[bytes / 4]).unwrap(), &values, false)
    };
    let arrays: Vec<_> = buffers.iter().map(allocate).collect();
    let addresses: Vec<_> = arrays.iter().map(|array| array.view().address() as usize).collect();
    for cut in cuts {
        Scratch::<f32>::new(1 << 13).unwrap().fill(f32::NAN);
        // SAFETY: each buffer has its own array.
        unsafe { Step::new(cut, buffers).run(&addresses, buffers) }.unwrap();
    }
    let values = |(buffer, array): (usize, Array<f32>)| {
        let mut outputs = network.tasks.iter().flat_map(|task| &task.outputs);
        if !outputs.any(|output| output.buffer == buffer && output.dtype == DType::F64) {
            return array.into_values();
        }
        let (first, len) = (addresses[buffer] as *const f64, buffers[buffer].bytes / 8);
        // SAFETY: the array has those bytes, and ends at a page.
        unsafe { std::slice::from_raw_parts(first, len) }.to_vec()
    };
    let wanted =
        arrays.into_iter().enumerate().filter(|(i, _)| buffers[*i].origin == Origin::Wanted);
    wanted.map(values).collect()
}

fn cuts(segment: &Segment) -> Vec<Cut> {
    let mut cuts = vec![];
    if let Some(bands) = Bands::new(segment) {
        let (images, most) = (bands.images, bands.most_bands());
        let mut counts = vec![[images.min(2), 1], [images, most.min(2)], [images, most.min(13)]];
        counts.dedup();
        cuts.extend(counts.into_iter().map(|x| Cut::Bands(BandTiles::new(bands.clone(), x))));
    }
    if let Some(mut slices) = Slices::new(segment) {
        slices.tiles = slices.channels.div_ceil(UNIT) / 2;
        cuts.push(Cut::Slices(slices));
    }
    cuts
}

#[test]
fn every_cut_gives_the_results_of_the_tasks_one_by_one() {
    let (mut in_bands, mut in_slices) = (0, 0);
    for seed in 0..150 {
        let network @ Network { buffers, .. } = &Network::new(seed);
        let expected = run(network, whole(&network.tasks));
        assert!(expected.iter().flatten().all(|value| value.is_finite()));
        let mut draft = Draft::new(&network.tasks, buffers);
        activations::absorb(&mut draft);
        copies::remove(&mut draft);
        chains::join(&mut draft);
        let tasks = draft.into_tasks();
        let uses = &uses(&tasks, buffers);
        for (first, end) in (2..=tasks.len()).flat_map(|end| (0..end - 1).map(move |i| (i, end))) {
            for cut in cuts(&Segment { tasks: &tasks[first..end], first, buffers, uses }) {
                *if matches!(cut, Cut::Bands(_)) { &mut in_bands } else { &mut in_slices } += 1;
                let steps = whole(&tasks[..first]).chain([cut]).chain(whole(&tasks[end..]));
                for (actual, expected) in run(network, steps).iter().zip(&expected) {
                    let error = relative_error(actual, expected, 1);
                    assert!(error <= 2e-5, "seed {seed}, tasks {first}..{end}: off by {error}");
                }
            }
        }
    }
    assert!(in_bands > 1000 && in_slices > 100, "{in_bands} in bands, {in_slices} in slices");
}

#[test]
fn opaque_work_may_start_from_a_single_number_or_from_nothing() {
    let place = |buffer, shape: &[usize]| Place {
        buffer,
        layout: Layout::contiguous(shape).unwrap(),
        dtype: DType::F32,
    };
    let buffers = [(4, Origin::Given), (1 << 20, Origin::Internal), (1 << 20, Origin::Wanted)];
    let buffers = buffers.map(|(bytes, origin)| Buffer { bytes, origin });
    let [made, result] = [1, 2].map(|buffer| vec![place(buffer, &[1 << 18])]);
    let links = vec![Link { op: Pointwise::Tanh, terms: [Term::Input(0)][..].into() }];
    let reader = Task {
        kernel: Kernel::Chain(Chain { links }),
        inputs: made[..].into(),
        outputs: result.into(),
    };
    for inputs in [vec![place(0, &[])], vec![]] {
        let maker =
            Task { kernel: Kernel::Opaque(7), inputs: inputs.into(), outputs: made[..].into() };
        let plan = Plan::new(&[maker.clone(), reader.clone()], &buffers);
        assert_eq!((plan.len(), plan.opaque(0)), (2, Some((7, &maker))));
    }
}
