//! Removes copies: readers go to the source instead, or writers straight to the destination.

use super::draft::{Draft, moved, reshaped, split_as};
use super::task::{Kernel, Place, Task, is_pixels};

pub fn remove(draft: &mut Draft) {
    for index in 0..draft.len() {
        let Some(copy) = draft.get(index).filter(|task| task.is_copy()) else { continue };
        let (source, destination) = (copy.inputs[0].clone(), copy.outputs[0].clone());
        // Several readers would each repeat a transposition.
        let is_plain = source.layout.strides.last().is_none_or(|&stride| stride <= 1)
            && destination.layout.strides.last().is_none_or(|&stride| stride == 1);
        let has_one_reader = draft.readers(destination.buffer).len() == 1;
        let _ = ((is_plain || has_one_reader) && redirect(draft, index, &destination, &source))
            || (is_plain && redirect(draft, index, &source, &destination));
    }
}

/// Makes all who use the buffer of `old` use `new`, and drops the copy between them, if all can.
fn redirect(draft: &mut Draft, copy: usize, old: &Place, new: &Place) -> bool {
    if !draft.is_whole_and_internal(old) || old.buffer == new.buffer {
        return false;
    }
    let mut users = draft.readers(old.buffer).clone();
    users.extend(draft.writers(old.buffer).iter().copied());
    users.sort();
    users.dedup();
    users.retain(|user| *user != copy);
    let changed = users.iter().map(|&user| redirected(draft.task(user), old, new));
    let Some(changed) = changed.collect::<Option<Vec<_>>>() else { return false };
    draft.replace(copy, None);
    for (user, task) in users.into_iter().zip(changed) {
        draft.replace(user, Some(task));
    }
    true
}

fn redirected(task: &Task, old: &Place, new: &Place) -> Option<Task> {
    let mut changed = task.clone();
    for (index, _) in task.places().enumerate().filter(|(_, place)| place.buffer == old.buffer) {
        let view = changed.places().nth(index)?.layout.clone();
        let shape = split_as(&view, &old.layout);
        let mut place = moved(&view.reshape(&shape)?, &old.layout, new)?;
        if task.chain().is_some() {
            changed = reshaped(&changed, &shape)?;
        } else {
            place.layout = place.layout.reshape(&view.shape)?;
            takes(task, index, &place).then_some(())?;
        }
        *changed.places_mut().nth(index)? = place;
    }
    Some(changed)
}

/// Whether a kernel other than a chain takes this in the place of one of its operands.
fn takes(task: &Task, index: usize, place: &Place) -> bool {
    let is_output = index >= task.inputs.len();
    let is_alike = task.places().nth(index).is_some_and(|own| own.layout.matches(&place.layout));
    match &task.kernel {
        // Those of a sum are cleared and added up as a whole.
        Kernel::Opaque(_) | Kernel::WeightGrad(_) | Kernel::Sums { .. } if is_output => false,
        Kernel::Opaque(_) => false,
        _ if is_alike => true,
        Kernel::Conv(conv) => {
            is_pixels(&place.layout) && (index == 0 || (is_output && !conv.has_residual))
        }
        Kernel::WeightGrad(_) | Kernel::Moments | Kernel::GradientSums => {
            !is_output && is_pixels(&place.layout)
        }
        Kernel::Sums { .. } => place.layout.strides[2] == 1,
        _ => false,
    }
}
