//! Guesses how many images and rows each task has, where its shapes do not say.
//!
//! A wrong guess does no harm: `Bands::new` checks that the tasks agree on what they pass on.

use smallvec::SmallVec;

use super::stage::side_of;
use super::window::Window;
use crate::plan::task::{Kernel, Place, Task};

/// The images that a task must take one by one.
pub fn fixed_images(task: &Task) -> Option<usize> {
    match task.kernel {
        Kernel::Matmul | Kernel::Sums { .. } => {
            Some(task.inputs[0].layout.shape[0]).filter(|&images| images > 1)
        }
        _ => Window::of(task).and(task.params()).map(|params| params.batch()),
    }
}

/// `None` if the tasks disagree.
pub fn count_images(tasks: &[Task]) -> Option<usize> {
    // A chain keeps its images apart if it has an operand for each.
    let of_chain = |task: &Task| {
        let shape = &task.outputs[0].layout.shape;
        task.chain().filter(|_| shape.len() > 2).map(|_| shape[0])
    };
    let mut fixed = tasks.iter().filter_map(fixed_images);
    match fixed.next() {
        Some(images) => fixed.all(|other| other == images).then_some(images),
        None => Some(tasks.iter().find_map(of_chain).unwrap_or(1)),
    }
}

/// For each task, the rows of one image on both sides. Windows decide them where they can, and
/// elsewhere each pixel is a row.
pub fn count_rows(tasks: &[Task], images: usize) -> Option<SmallVec<[[usize; 2]; 8]>> {
    let mut rows: SmallVec<[_; 8]> =
        tasks.iter().map(|task| Window::of(task).map(|window| window.rows())).collect();
    spread(tasks, &mut rows);
    for (index, task) in tasks.iter().enumerate() {
        if rows[index].is_none() && task.chain().is_none() {
            let pixels: usize = task.inputs[0].layout.shape.iter().rev().skip(1).product();
            rows[index] = Some([(pixels / images).max(1); 2]);
            spread(tasks, &mut rows);
        }
    }
    rows.into_iter().collect()
}

/// Passes the rows that are known on to the tasks that use the same buffers.
fn spread(tasks: &[Task], rows: &mut [Option<[usize; 2]>]) {
    let (mut known, all) = (SmallVec::<[(usize, usize); 16]>::new(), 0..tasks.len());
    for index in all.clone().chain(all.clone().rev()).chain(all) {
        let task = &tasks[index];
        let unrepeated = task.places().enumerate().filter(|(_, place)| {
            task.chain().is_none() || place.distinct() == place.layout.numel()
        });
        rows[index] = rows[index].or_else(|| {
            let find = |(_, place): (_, &Place)| known.iter().find(|x| x.0 == place.buffer);
            unrepeated.clone().find_map(find).map(|&(_, count)| [count; 2])
        });
        if let Some(own) = rows[index] {
            known.extend(unrepeated.map(|(i, place)| (place.buffer, own[side_of(i)])));
        }
    }
}
