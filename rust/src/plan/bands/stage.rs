//! One task of a segment, and what a tile takes of each of its operands.

use std::ops::Range;

use smallvec::{SmallVec, smallvec};

use super::window::Window;
use crate::base::{Dims, Layout};
use crate::plan::draft::reshaped;
use crate::plan::task::{Kernel, Place, Task};

/// A stage has two sides: the source that its windows read, and all else. Pairs are in this order.
pub const SOURCE: usize = 0;
pub const OWN: usize = 1;

pub fn side_of(operand: usize) -> usize {
    if operand == 0 { SOURCE } else { OWN }
}

/// What a tile takes of an operand.
#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Whole,
    /// Its images, along the first axis.
    Images,
    Rows(Rows),
    /// It gives a term of a sum.
    Partial,
}

/// How an operand divides into rows.
#[derive(Clone, Copy, PartialEq)]
pub struct Rows {
    pub side: usize,
    pub images: usize,
    /// The rows of one image.
    pub height: usize,
    axes: RowAxes,
}

/// Where an operand has its images and rows.
#[derive(Clone, Copy, PartialEq)]
enum RowAxes {
    /// Both along this axis.
    Flat(usize),
    /// Along the first two.
    Nested,
}

impl Rows {
    /// Those of all images.
    pub fn count(&self) -> usize {
        self.images * self.height
    }

    fn divide(&self, shape: &[usize]) -> bool {
        match self.axes {
            RowAxes::Flat(axis) => shape[axis].is_multiple_of(self.count()),
            RowAxes::Nested => shape[0] == self.images && shape[1].is_multiple_of(self.height),
        }
    }

    /// Some whole images, or some rows of one image.
    pub fn cut(&self, layout: &Layout, images: &Range<usize>, rows: &Range<usize>) -> Layout {
        match self.axes {
            RowAxes::Flat(axis) => {
                let unit = layout.shape[axis] / self.count();
                let first = images.start * self.height + rows.start;
                layout.slice(axis, first * unit, images.len() * rows.len() * unit, 1)
            }
            RowAxes::Nested => {
                let unit = layout.shape[1] / self.height;
                let some = layout.slice(0, images.start, images.len(), 1);
                some.slice(1, rows.start * unit, rows.len() * unit, 1)
            }
        }
    }

    /// Whether each row of the layout lies within the same row of a buffer of so many elements.
    pub fn follow_buffer(&self, layout: &Layout, elements: usize) -> bool {
        let len = elements / self.count();
        let is_in_place = |image: usize, row: usize| {
            let (image, row) = (image.min(self.images - 1), row.min(self.height - 1));
            let own = self.cut(layout, &(image..image + 1), &(row..row + 1));
            let start = (image * self.height + row) * len;
            own.offset == layout.offset + start && own.end() <= start + len
        };
        // Strides repeat, so one step along each axis stands for all.
        elements.is_multiple_of(self.count()) && is_in_place(0, 1) && is_in_place(1, 0)
    }
}

#[derive(Clone)]
pub struct Stage {
    pub task: Task,
    pub window: Option<Window>,
    /// The rows of one image, on both sides.
    pub heights: [usize; 2],
    roles: SmallVec<[Role; 5]>,
}

impl Stage {
    /// `None` if its operands do not divide into so many images and rows.
    pub fn new(task: &Task, images: usize, heights: [usize; 2]) -> Option<Self> {
        use Role::{Images, Partial, Whole};
        let rows = |side, axes| Role::Rows(Rows { side, images, height: heights[side], axes });
        let [source, own] = [SOURCE, OWN].map(|side| rows(side, RowAxes::Flat(0)));
        let nested = rows(OWN, RowAxes::Nested);
        let is_single = task.inputs[0].layout.shape.first() == Some(&1);
        let stacked = if is_single { rows(OWN, RowAxes::Flat(1)) } else { nested };
        let count = task.places().count();
        let with_whole = |whole: Range<usize>, first: Role| {
            let role = |i| if whole.contains(&i) { Whole } else { [first, own][side_of(i)] };
            (0..count).map(role).collect()
        };
        let roles = match &task.kernel {
            Kernel::Chain(_) => smallvec![nested; count],
            Kernel::Conv(conv) => with_whole(1..2 + usize::from(conv.has_bias), source),
            Kernel::WeightGrad(_) => [source, own, Partial, Partial][..count].into(),
            Kernel::Pool { .. } => [source, own, own][..count].into(),
            Kernel::Matmul => smallvec![stacked, if is_single { Whole } else { Images }, stacked],
            Kernel::Softmax { .. } | Kernel::LayerNorm { .. } => {
                with_whole(1..task.inputs.len(), own)
            }
            Kernel::Sums { .. } => smallvec![stacked, Partial],
            Kernel::Moments => smallvec![own, Partial],
            Kernel::GradientSums => smallvec![own, own, Whole, Partial],
            Kernel::Statistics { .. } | Kernel::NormGradients { .. } | Kernel::Opaque(_) => {
                return None;
            }
        };
        let task = match task.chain() {
            Some(_) => reshaped(
                task,
                &with_leading(&task.outputs[0].layout.shape, [images, heights[OWN]])?,
            )?,
            None => task.clone(),
        };
        let stage = Self { window: Window::of(&task), task, heights, roles };
        let fits = stage.in_rows().all(|(place, rows)| rows.divide(&place.layout.shape));
        fits.then_some(stage)
    }

    /// The inputs, and then the outputs.
    pub fn operands(&self) -> impl Iterator<Item = (&Place, Role)> {
        self.task.places().zip(self.roles.iter().copied())
    }

    /// The operands of which a tile takes some rows.
    pub fn in_rows(&self) -> impl Iterator<Item = (&Place, Rows)> {
        self.operands().filter_map(|(place, role)| match role {
            Role::Rows(rows) => Some((place, rows)),
            _ => None,
        })
    }

    /// The results of which a tile gives a term.
    pub fn partials(&self) -> impl Iterator<Item = &Place> {
        self.operands().filter(|(_, role)| *role == Role::Partial).map(|(place, _)| place)
    }
}

/// A shape whose first two sizes are these, in which the other axes stay as they are.
fn with_leading(shape: &[usize], leading: [usize; 2]) -> Option<Dims> {
    let mut rest = Dims::from_slice(shape);
    let mut count = leading[0] * leading[1];
    while count > 1 {
        match *rest.first()? {
            size if count.is_multiple_of(size) => count /= rest.remove(0),
            size if size.is_multiple_of(count) => (rest[0], count) = (size / count, 1),
            _ => return None,
        }
    }
    Some(leading.into_iter().chain(rest).collect())
}
