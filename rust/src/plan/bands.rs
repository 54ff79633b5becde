//! Tiles that are some whole images, or a band of the rows of one image.
//!
//! Each value has its own number of rows. A tile owns a share of those of each result that leaves
//! the segment, and computes of the others what those need. So where a window reaches across the
//! edge of a band, two tiles compute the same rows.

use std::ops::Range;

use smallvec::{SmallVec, smallvec};

use super::draft::reshaped;
use super::segment::{Part, Segment};
use super::task::{Kernel, Place, Task};
use crate::base::{ConvAxis, Dims, Layout};
use crate::cpu::lookahead::Runs;
use crate::cpu::share;

/// What a tile takes of an operand.
#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Whole,
    /// Its images, along the first axis.
    Images,
    /// The rows that its windows read, or else its own.
    Rows {
        is_source: bool,
        axes: RowAxes,
    },
    /// It gives a term of a sum.
    Partial,
}

/// Where an operand has its images and rows.
#[derive(Clone, Copy, PartialEq)]
pub enum RowAxes {
    /// Both along this axis.
    Flat(usize),
    /// Along the first two.
    Nested,
}

#[derive(Clone)]
pub struct Stage {
    pub task: Task,
    pub roles: SmallVec<[Role; 5]>,
    /// The rows of one image, in its source and in all else.
    rows: [usize; 2],
    /// Whether a result leaves the segment.
    owns: bool,
}

/// For each stage, the rows of its source and its own.
pub type Spans = SmallVec<[[Range<usize>; 2]; 8]>;

#[derive(Clone)]
pub struct Bands {
    pub stages: Vec<Stage>,
    pub images: usize,
    /// The most bands that an image can be cut into.
    pub most_bands: usize,
    /// The buffers of which a tile has its own part.
    kept: SmallVec<[usize; 8]>,
    /// How many groups the images form, and the spans of each band of a group.
    groups: usize,
    spans: Vec<Spans>,
}

/// The axis of a convolution that is cut, unless all its pixels are alike.
fn window(task: &Task) -> Option<(usize, ConvAxis)> {
    let axes = task.params().filter(|params| !params.is_pointwise())?.axes();
    let index = usize::from(axes[0].input.max(axes[0].output) == 1);
    Some((index, axes[index]))
}

fn is_transposed(task: &Task) -> bool {
    matches!(&task.kernel, Kernel::Conv(conv) if conv.transposed)
}

/// The images that a task must take one by one.
fn fixed_images(task: &Task) -> Option<usize> {
    match task.kernel {
        Kernel::Matmul | Kernel::Sums { .. } => {
            Some(task.inputs[0].layout.shape[0]).filter(|&images| images > 1)
        }
        _ => window(task).and(task.params()).map(|params| params.batch()),
    }
}

/// The rows of each task, as far as windows and shared buffers decide them.
fn count_rows(tasks: &[Task], images: usize) -> Option<SmallVec<[[usize; 2]; 8]>> {
    let of_window = |task: &Task| {
        let (_, ConvAxis { input, output, .. }) = window(task)?;
        Some(if is_transposed(task) { [output, input] } else { [input, output] })
    };
    let mut rows: SmallVec<[_; 8]> = tasks.iter().map(of_window).collect();
    let spread = |rows: &mut [Option<[usize; 2]>]| {
        let mut known = SmallVec::<[(usize, usize); 16]>::new();
        for index in (0..tasks.len()).chain((0..tasks.len()).rev()).chain(0..tasks.len()) {
            let len = tasks[index].inputs[0].layout.numel();
            let large = |(_, place): &(usize, &Place)| {
                tasks[index].chain().is_none() || place.distinct() == len
            };
            let mut places = tasks[index].places().enumerate().filter(large);
            match rows[index] {
                Some(own) => known.extend(places.map(|(i, place)| (place.buffer, own[i.min(1)]))),
                None => {
                    let find = |(_, place): (_, &Place)| known.iter().find(|x| x.0 == place.buffer);
                    rows[index] = places.find_map(find).map(|&(_, count)| [count; 2]);
                }
            }
        }
    };
    spread(&mut rows);
    while let Some(index) =
        (0..tasks.len()).find(|&i| rows[i].is_none() && tasks[i].chain().is_none())
    {
        let shape = &tasks[index].inputs[0].layout.shape;
        let pixels: usize = shape[..shape.len() - 1].iter().product();
        rows[index] = Some([(pixels / images).max(1); 2]);
        spread(&mut rows);
    }
    rows.into_iter().collect()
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

impl Stage {
    fn new(task: &Task, images: usize, rows: [usize; 2]) -> Option<Self> {
        use Role::{Images, Partial, Whole};
        let of = |is_source, axes| Role::Rows { is_source, axes };
        let (source, own) = (of(true, RowAxes::Flat(0)), of(false, RowAxes::Flat(0)));
        let (nested, mut task) = (of(false, RowAxes::Nested), task.clone());
        let is_single = task.inputs[0].layout.shape.first() == Some(&1);
        let in_batch = if is_single { of(false, RowAxes::Flat(1)) } else { nested };
        let (inputs, count) = (task.inputs.len(), task.places().count());
        let roles = match &task.kernel {
            Kernel::Chain(_) => {
                let shape = with_leading(&task.outputs[0].layout.shape, [images, rows[1]])?;
                task = reshaped(&task, &shape)?;
                smallvec![nested; count]
            }
            Kernel::Conv(conv) => {
                let fixed = 1..2 + usize::from(conv.has_bias);
                let role = |i| if fixed.contains(&i) { Whole } else { [source, own][i.min(1)] };
                (0..count).map(role).collect()
            }
            Kernel::WeightGrad(_) => [source, own, Partial, Partial][..count].into(),
            Kernel::Matmul => smallvec![in_batch, if is_single { Whole } else { Images }, in_batch],
            Kernel::Softmax { .. } | Kernel::LayerNorm { .. } => {
                (0..count).map(|i| if (1..inputs).contains(&i) { Whole } else { own }).collect()
            }
            Kernel::Sums { .. } => smallvec![in_batch, Partial],
            Kernel::Moments => smallvec![own, Partial],
            Kernel::GradientSums => smallvec![own, own, Whole, Partial],
            Kernel::Opaque(_) => return None,
        };
        let stage = Self { task, roles, rows, owns: false };
        let divides = |(place, is_source, axes): (&Place, bool, RowAxes)| {
            let (shape, rows) = (&place.layout.shape, stage.rows[usize::from(!is_source)]);
            match axes {
                RowAxes::Flat(axis) => shape[axis].is_multiple_of(images * rows),
                RowAxes::Nested => shape[0] == images && shape[1].is_multiple_of(rows),
            }
        };
        let fits = stage.cut_places().all(divides);
        fits.then_some(stage)
    }

    fn cut_places(&self) -> impl Iterator<Item = (&Place, bool, RowAxes)> {
        self.task.places().zip(&self.roles).filter_map(|(place, role)| match *role {
            Role::Rows { is_source, axes } => Some((place, is_source, axes)),
            _ => None,
        })
    }

    /// The rows of the source that some of its own need.
    fn source_of(&self, rows: &Range<usize>) -> Range<usize> {
        let Some((_, axis)) = window(&self.task) else { return rows.clone() };
        let (reach, before) = ((axis.kernel - 1) * axis.dilation, axis.padding[0]);
        let (first, last) = match is_transposed(&self.task) {
            true => (
                (rows.start + before).saturating_sub(reach).div_ceil(axis.stride),
                (rows.end - 1 + before) / axis.stride,
            ),
            false => (
                (rows.start * axis.stride).saturating_sub(before),
                ((rows.end - 1) * axis.stride + reach).saturating_sub(before),
            ),
        };
        first.min(self.rows[0] - 1)..last.min(self.rows[0] - 1) + 1
    }

    /// Whether every band of its own rows has one of its source, from which it is a convolution.
    fn takes_bands(&self) -> bool {
        window(&self.task).is_none_or(|(_, axis)| {
            let reach = (axis.kernel - 1) * axis.dilation;
            axis.padding.iter().all(|&side| side <= reach)
                && (!is_transposed(&self.task) || axis.stride <= reach + 1)
        })
    }
}

/// Some rows of some images, of which each has `total` rows. They are whole, or of one image.
fn cut(
    layout: &Layout,
    axes: RowAxes,
    [images, rows]: [&Range<usize>; 2],
    total: [usize; 2],
) -> Layout {
    match axes {
        RowAxes::Flat(axis) => {
            let unit = layout.shape[axis] / (total[0] * total[1]);
            let first = (images.start * total[1] + rows.start) * unit;
            layout.slice(axis, first, images.len() * rows.len() * unit, 1)
        }
        RowAxes::Nested => {
            let (unit, some) =
                (layout.shape[1] / total[1], layout.slice(0, images.start, images.len(), 1));
            some.slice(1, rows.start * unit, rows.len() * unit, 1)
        }
    }
}

impl Bands {
    /// As one tile, or `None` if the tasks cannot be cut alike.
    pub fn new(segment: &Segment) -> Option<Self> {
        let tasks = segment.tasks;
        // A chain keeps its images apart if it has an operand for each.
        let of_chain = |task: &Task| {
            let shape = &task.outputs[0].layout.shape;
            task.chain().filter(|_| shape.len() > 2).map(|_| shape[0])
        };
        let images =
            tasks.iter().find_map(fixed_images).or_else(|| tasks.iter().find_map(of_chain));
        let images = images.unwrap_or(1);
        tasks.iter().filter_map(fixed_images).all(|own| own == images).then_some(())?;
        let stages = tasks.iter().zip(count_rows(tasks, images)?);
        let stages = stages.map(|(task, rows)| Stage::new(task, images, rows));
        let (stages, kept) = (stages.collect::<Option<_>>()?, smallvec![]);
        let mut bands =
            Self { stages, images, most_bands: usize::MAX, kept, groups: 1, spans: vec![] };
        bands.check_buffers(segment)?;
        bands.limit_bands();
        Some(bands)
    }

    /// What is passed on must lie row after row, for all who use it.
    fn check_buffers(&mut self, segment: &Segment) -> Option<()> {
        let mut heights = SmallVec::<[(usize, usize); 8]>::new();
        for stage in &mut self.stages {
            for (index, (place, role)) in stage.task.places().zip(&stage.roles).enumerate() {
                let (is_output, is_kept) =
                    (index >= stage.task.inputs.len(), segment.keeps(place.buffer));
                stage.owns |= is_output && (!is_kept || *role == Role::Partial);
                let Role::Rows { is_source, axes } = *role else {
                    (is_output || !segment.writes(place.buffer)).then_some(())?;
                    // A sum is not there until all tiles have run.
                    let mut inputs = segment.tasks.iter().flat_map(|task| &task.inputs);
                    (!is_output || inputs.all(|input| input.buffer != place.buffer))
                        .then_some(())?;
                    continue;
                };
                if !segment.passes_on(place.buffer) {
                    continue;
                }
                let total = [self.images, stage.rows[usize::from(!is_source)]];
                let row = |image: usize, row: usize| {
                    let (image, row) = (image.min(total[0] - 1), row.min(total[1] - 1));
                    let layout =
                        cut(&place.layout, axes, [&(image..image + 1), &(row..row + 1)], total);
                    let (len, index) = (segment.elements(place), image * total[1] + row);
                    let row_len = len / (total[0] * total[1]);
                    len.is_multiple_of(total[0] * total[1])
                        && layout.offset == place.layout.offset + index * row_len
                        && layout.end() <= (index + 1) * row_len
                };
                let other =
                    |&(buffer, rows): &(usize, usize)| buffer == place.buffer && rows != total[1];
                (row(0, 1) && row(1, 0) && !heights.iter().any(other)).then_some(())?;
                heights.push((place.buffer, total[1]));
                if is_kept && !self.kept.contains(&place.buffer) {
                    self.kept.push(place.buffer);
                }
            }
        }
        Some(())
    }

    /// Two tiles must never write the same row of a result that leaves the segment.
    fn limit_bands(&mut self) {
        let mut overlapping = SmallVec::<[usize; 8]>::new();
        for stage in self.stages.iter().rev() {
            let overlaps = stage.task.outputs.iter().any(|out| overlapping.contains(&out.buffer));
            let slides = window(&stage.task).is_some_and(|(_, axis)| !axis.is_pointwise());
            let takes_bands = stage.takes_bands() && !(overlaps && stage.owns);
            self.most_bands = self.most_bands.min(if takes_bands { stage.rows[1] } else { 1 });
            let count = if overlaps { stage.task.inputs.len() } else { usize::from(slides) };
            overlapping.extend(stage.task.inputs[..count].iter().map(|input| input.buffer));
        }
    }

    /// What each stage reads and computes for one band.
    pub fn spans(&self, band: usize, bands: usize) -> Spans {
        let whole = |stage: &Stage| stage.rows.map(|rows| 0..rows);
        let mut spans: Spans = self.stages.iter().map(whole).collect();
        let mut needs = SmallVec::<[(usize, Range<usize>); 16]>::new();
        for (stage, span) in self.stages.iter().zip(&mut spans).rev().filter(|_| bands > 1) {
            let own = share(stage.rows[1], band, bands);
            let is_made = |buffer| stage.task.outputs.iter().any(|output| output.buffer == buffer);
            let needed = needs.iter().filter(|(buffer, _)| is_made(*buffer) && !stage.owns);
            let rows = needed.map(|(_, rows)| rows.clone()).reduce(hull).unwrap_or(own);
            *span = [stage.source_of(&rows), rows];
            for (index, input) in stage.task.inputs.iter().enumerate() {
                needs.push((input.buffer, span[index.min(1)].clone()));
            }
        }
        spans
    }

    /// Only a group of one image can have several bands.
    pub fn cut_into(&mut self, groups: usize, bands: usize) {
        assert!(bands <= self.most_bands && (bands == 1 || groups == self.images));
        (self.groups, self.spans) =
            (groups, (0..bands).map(|band| self.spans(band, bands)).collect());
    }

    pub fn tiles(&self) -> usize {
        self.groups * self.spans.len()
    }

    pub fn is_kept(&self, buffer: usize) -> bool {
        self.kept.contains(&buffer)
    }

    /// The rows of a kept buffer that a band has, and those of an image.
    fn held(&self, buffer: usize, spans: &Spans) -> (Range<usize>, usize) {
        let of_stage = |(stage, span): (&Stage, &[Range<usize>; 2])| {
            let writes = stage.task.outputs.iter().any(|output| output.buffer == buffer);
            writes.then(|| (span[1].clone(), stage.rows[1]))
        };
        let all = self.stages.iter().zip(spans).filter_map(of_stage);
        all.reduce(|a, b| (hull(a.0, b.0), a.1)).expect("a kept buffer has a writer")
    }

    /// Of a kept buffer of so many bytes, the most that a tile has.
    pub fn held_bytes(&self, buffer: usize, bytes: usize) -> usize {
        let of_band = |spans| {
            let (rows, total) = self.held(buffer, spans);
            bytes / (self.images * total) * rows.len() * self.images.div_ceil(self.groups)
        };
        self.spans.iter().map(of_band).max().unwrap_or(0)
    }

    /// How many terms each result of a partial sum has. Sums by image are cut only by bands.
    pub fn terms(&self, stage: usize) -> usize {
        if self.sums_by_image(stage) { self.spans.len() } else { self.tiles() }
    }

    fn sums_by_image(&self, stage: usize) -> bool {
        let task = &self.stages[stage].task;
        matches!(task.kernel, Kernel::Sums { .. }) && fixed_images(task).is_some()
    }

    /// The bytes of whole buffers that a tile reads or writes, without those that have wide gaps.
    pub fn memory_of(&self, tile: usize, addresses: &[usize]) -> Runs {
        let (images, spans) = (
            share(self.images, tile / self.spans.len(), self.groups),
            &self.spans[tile % self.spans.len()],
        );
        let (mut runs, mut seen) = (Runs::new(), SmallVec::<[usize; 8]>::new());
        for (stage, span) in self.stages.iter().zip(spans) {
            for (place, is_source, axes) in stage.cut_places() {
                let is_large =
                    place.distinct() == place.layout.numel() && !self.is_kept(place.buffer);
                if !is_large || seen.contains(&place.buffer) {
                    continue;
                }
                let side = usize::from(!is_source);
                let layout = cut(
                    &place.layout,
                    axes,
                    [&images, &span[side]],
                    [self.images, stage.rows[side]],
                );
                if layout.span() < 2 * layout.numel() {
                    let [start, end] =
                        [layout.offset, layout.end()].map(|at| at * place.dtype.size());
                    runs.push(addresses[place.buffer] + start..addresses[place.buffer] + end);
                }
                seen.push(place.buffer);
            }
        }
        runs
    }

    /// The terms of a partial sum follow each other, each as long as the sum's buffer.
    pub fn part(&self, index: usize, tile: usize, elements: impl Fn(&Place) -> usize) -> Part {
        let (stage, bands) = (&self.stages[index], self.spans.len());
        let (images, spans) =
            (share(self.images, tile / bands, self.groups), &self.spans[tile % bands]);
        let mut part = Part::whole(&stage.task);
        for (place, role) in part.places.iter_mut().zip(&stage.roles) {
            match *role {
                Role::Whole => {}
                Role::Images => place.layout = place.layout.slice(0, images.start, images.len(), 1),
                Role::Partial if self.sums_by_image(index) => {
                    place.layout = place.layout.slice(0, images.start, images.len(), 1);
                    place.layout.offset += tile % bands * elements(place);
                }
                Role::Partial => place.layout.offset += tile * elements(place),
                Role::Rows { is_source, axes } => {
                    let side = usize::from(!is_source);
                    let (rows, total) = (&spans[index][side], [self.images, stage.rows[side]]);
                    place.layout = cut(&place.layout, axes, [&images, rows], total);
                    if self.is_kept(place.buffer) {
                        let first =
                            images.start * total[1] + self.held(place.buffer, spans).0.start;
                        place.layout.offset -= first * (elements(place) / (total[0] * total[1]));
                    }
                }
            }
        }
        part.params = part.params.map(|params| match window(&stage.task) {
            None => {
                let pixels = part.places[0].layout.shape[0];
                let [input, output] = [pixels; 2];
                let line = params.resized(1, 1, ConvAxis { input, output, ..ConvAxis::UNIT });
                line.resized(1, 0, ConvAxis::UNIT)
            }
            Some((along, axis)) => {
                let [source, own] = &spans[index];
                let [input, output] =
                    if is_transposed(&stage.task) { [own, source] } else { [source, own] };
                let before = axis.padding[0] + input.start - output.start * axis.stride;
                let (input, output, padding) =
                    (input.len(), output.len(), [before, axis.padding[1]]);
                params.resized(images.len(), along, ConvAxis { input, output, padding, ..axis })
            }
        });
        part
    }
}

fn hull(a: Range<usize>, b: Range<usize>) -> Range<usize> {
    a.start.min(b.start)..a.end.max(b.end)
}
