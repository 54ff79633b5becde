//! A list of tasks while it is being rewritten, and who uses each buffer.

use smallvec::SmallVec;

use super::task::{Buffer, Origin, Place, Task};
use crate::base::{CollectFew, Dims, Layout};

pub type Users = SmallVec<[usize; 4]>;

pub struct Draft<'a> {
    pub buffers: &'a [Buffer],
    /// In the order in which they run. One that has been merged away leaves a hole.
    tasks: Vec<Option<Task>>,
    /// By buffer, the tasks in their order, once each.
    readers: Vec<Users>,
    writers: Vec<Users>,
}

impl<'a> Draft<'a> {
    pub fn new(tasks: &[Task], buffers: &'a [Buffer]) -> Self {
        let nobody = vec![Users::new(); buffers.len()];
        let holes = vec![None; tasks.len()];
        let mut draft = Self { buffers, tasks: holes, readers: nobody.clone(), writers: nobody };
        for (index, task) in tasks.iter().enumerate() {
            draft.replace(index, Some(task.clone()));
        }
        draft
    }

    pub fn len(&self) -> usize {
        self.tasks.len()
    }

    pub fn get(&self, index: usize) -> Option<&Task> {
        self.tasks[index].as_ref()
    }

    /// One that is listed as the user of a buffer.
    pub fn task(&self, index: usize) -> &Task {
        self.get(index).expect("a removed task uses nothing")
    }

    pub fn readers(&self, buffer: usize) -> &Users {
        &self.readers[buffer]
    }

    pub fn writers(&self, buffer: usize) -> &Users {
        &self.writers[buffer]
    }

    /// Whether it is all of a buffer that nobody outside sees, with each element once.
    pub fn is_whole_and_internal(&self, place: &Place) -> bool {
        let Buffer { bytes, origin } = self.buffers[place.buffer];
        origin == Origin::Internal
            && place.layout.numel() * place.dtype.size() == bytes
            && place.layout.is_dense()
    }

    pub fn replace(&mut self, index: usize, task: Option<Task>) -> Option<Task> {
        let task = task.map(with_fewest_axes);
        let old = std::mem::replace(&mut self.tasks[index], task);
        for (task, is_new) in [(&old, false), (&self.tasks[index], true)] {
            let Some(Task { inputs, outputs, .. }) = task else { continue };
            for (places, users) in [(&inputs[..], &mut self.readers), (outputs, &mut self.writers)]
            {
                for place in places {
                    let users = &mut users[place.buffer];
                    match users.binary_search(&index) {
                        Err(position) if is_new => users.insert(position, index),
                        Ok(position) if !is_new => _ = users.remove(position),
                        _ => {}
                    }
                }
            }
        }
        old
    }

    /// The tasks, with each chain that waits for no other kernel just before its first reader.
    pub fn into_tasks(mut self) -> Vec<Task> {
        let mut floats = vec![false; self.len()];
        for (index, task) in self.tasks.iter().enumerate() {
            let Some(task) = task else { continue };
            let is_ready = |input: &Place| self.writers[input.buffer].iter().all(|&w| floats[w]);
            floats[index] = task.chain().is_some() && task.inputs.iter().all(is_ready);
        }
        let mut ordered = Vec::with_capacity(self.len());
        let (anchored, floating): (Vec<_>, Vec<_>) = (0..self.len()).partition(|&i| !floats[i]);
        for last in anchored.into_iter().chain(floating) {
            let mut stack = vec![last];
            while let Some(&index) = stack.last() {
                let inputs = self.tasks[index].iter().flat_map(|task| &task.inputs);
                let mut writers = inputs.flat_map(|input| &self.writers[input.buffer]);
                match writers.find(|&&writer| writer < index && self.tasks[writer].is_some()) {
                    Some(&writer) => stack.push(writer),
                    None => ordered.extend(stack.pop().and_then(|done| self.tasks[done].take())),
                }
            }
        }
        ordered
    }
}

/// Gives a chain its axes in the order of its output's memory, and merges all that can be.
fn with_fewest_axes(mut task: Task) -> Task {
    if task.chain().is_none() {
        return task;
    }
    let output = &task.outputs[0].layout;
    let order: Dims = output.order().into_iter().filter(|&i| output.shape[i] > 1).collect_few();
    let (mut shape, mut kept) = (Dims::new(), Dims::new());
    for axis in order {
        let size = output.shape[axis];
        let continues = |outer: usize| {
            task.places().all(|x| x.layout.strides[outer] == size * x.layout.strides[axis])
        };
        match kept.last_mut().zip(shape.last_mut()) {
            Some((outer, merged)) if continues(*outer) => {
                (*outer, *merged) = (axis, *merged * size)
            }
            _ => {
                kept.push(axis);
                shape.push(size);
            }
        }
    }
    for Place { layout, .. } in task.places_mut() {
        *layout = Layout { shape: shape.clone(), ..layout.permute(&kept) };
    }
    task
}

/// The shape of a view of dense memory, with each axis split where it crosses from one axis of
/// `whole` to the next.
pub fn split_as(view: &Layout, whole: &Layout) -> Dims {
    let mut shape = Dims::new();
    for (&(mut size), &stride) in view.shape.iter().zip(&view.strides) {
        for axis in whole.order().into_iter().filter(|&axis| whole.shape[axis] > 1) {
            let boundary = whole.strides[axis];
            if stride > 0 && boundary.is_multiple_of(stride) {
                let inner = boundary / stride;
                if 1 < inner && inner < size && size.is_multiple_of(inner) {
                    shape.push(size / inner);
                    size = inner;
                }
            }
        }
        shape.push(size);
    }
    shape
}

/// What a view of the dense memory `from` shows, if those values lie at `to`, which has that shape.
pub fn moved(view: &Layout, from: &Layout, to: &Place) -> Option<Place> {
    let layout = view.moved(from, &to.layout)?;
    Some(to.with_layout(Layout { offset: layout.offset + to.layout.offset, ..layout }))
}

/// A chain whose axes are split into `shape`.
pub fn reshaped(task: &Task, shape: &[usize]) -> Option<Task> {
    let mut task = task.clone();
    for place in task.places_mut() {
        place.layout = place.layout.reshape(shape)?;
    }
    Some(task)
}
