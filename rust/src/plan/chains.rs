//! Joins elementwise tasks into chains.

use super::draft::{Draft, moved, reshaped, split_as};
use super::task::{Kernel, Place, Task};
use crate::backend::{Chain, Link, Term};

pub fn join(draft: &mut Draft) {
    for index in (0..draft.len()).rev() {
        while draft.get(index).is_some_and(|task| task.chain().is_some()) {
            let inputs = 0..draft.task(index).inputs.len();
            if !inputs.into_iter().any(|input| absorb(draft, index, input)) {
                break;
            }
        }
    }
}

/// Lets a chain compute one of its inputs itself, if that saves a pass over memory.
fn absorb(draft: &mut Draft, index: usize, input: usize) -> bool {
    let reader = draft.task(index);
    let place = &reader.inputs[input];
    let &[writer] = &draft.writers(place.buffer)[..] else { return false };
    let (producer, readers) = (draft.task(writer), draft.readers(place.buffer));
    let Some(chain) = producer.chain() else { return false };
    let len = producer.outputs[0].layout.numel();
    // One cheap step on one large input costs less than reading its result would.
    let is_trivial = chain.weight() == 1
        && producer.inputs.iter().filter(|input| 2 * input.distinct() > len).count() <= 1
        && producer.inputs.iter().all(|input| input.layout.strides.last() <= Some(&1))
        && readers.iter().all(|&other| draft.task(other).chain().is_some());
    let reads_once = reader.inputs.iter().filter(|other| other.buffer == place.buffer).count() == 1;
    if !draft.is_whole_and_internal(&producer.outputs[0])
        || place.distinct() != place.layout.numel()
        || !(is_trivial || (readers.len() == 1 && reads_once))
    {
        return false;
    }
    let (buffer, Some(joined)) = (place.buffer, inlined(reader, input, producer)) else {
        return false;
    };
    draft.replace(index, Some(joined));
    if draft.readers(buffer).is_empty() {
        draft.replace(writer, None);
    }
    true
}

/// The chain `reader`, with the links of `maker` in the place of one input.
fn inlined(reader: &Task, input: usize, producer: &Task) -> Option<Task> {
    let made = &producer.outputs[0].layout;
    let reader = reshaped(reader, &split_as(&reader.inputs[input].layout, made))?;
    let (view, first, second) = (&reader.inputs[input].layout, producer.chain()?, reader.chain()?);
    let mut joined = Task { inputs: Default::default(), ..reader.clone() };
    let mut add = |place: Place| {
        let known = joined.inputs.iter().position(|known| *known == place);
        Term::Input(known.unwrap_or_else(|| {
            joined.inputs.push(place);
            joined.inputs.len() - 1
        }))
    };
    let sources = producer.inputs.iter().map(|source| moved(view, made, source).map(&mut add));
    let sources = sources.collect::<Option<Vec<_>>>()?;
    let result = first.links.len().checked_sub(1).map_or_else(|| sources[0], Term::Link);
    let own = reader.inputs.iter().enumerate();
    let own: Vec<_> =
        own.map(|(i, place)| if i == input { result } else { add(place.clone()) }).collect();

    let rewired = |link: &Link, inputs: &[Term], shift: usize| {
        let term = |term: &Term| match *term {
            Term::Input(input) => inputs[input],
            Term::Link(link) => Term::Link(link + shift),
            number => number,
        };
        Link { op: link.op, terms: link.terms.iter().map(term).collect() }
    };
    let earlier = first.links.iter().map(|link| rewired(link, &sources, 0));
    let later = second.links.iter().map(|link| rewired(link, &own, first.links.len()));
    let chain = Chain { links: earlier.chain(later).collect() };
    let fits = chain.links.len() <= Chain::MOST_LINKS
        && joined.inputs.len() + chain.numbers().len() <= Chain::MOST_SOURCES;
    fits.then(|| Task { kernel: Kernel::Chain(chain), ..joined })
}
