//! Tiles that are some channels of all pixels. They suit small images with many channels, where the
//! weights are the larger part.

use smallvec::{SmallVec, smallvec};

use super::draft::reshaped;
use super::segment::{Part, Segment};
use super::task::{Kernel, Packed, Place, Task};
use crate::base::Layout;
use crate::cpu::share;

/// Cuts fall between whole vectors.
pub const UNIT: usize = 16;

#[derive(Clone)]
pub struct Stage {
    pub task: Task,
    /// For each operand, the axis that is cut, if any.
    pub axes: SmallVec<[Option<usize>; 5]>,
    /// Whether the input channels of its convolution are cut, and the output channels.
    sides: [bool; 2],
}

#[derive(Clone)]
pub struct Slices {
    pub stages: Vec<Stage>,
    pub channels: usize,
    pub tiles: usize,
    tile_local: SmallVec<[usize; 8]>,
}

fn last_size(place: &Place) -> usize {
    place.layout.shape.last().copied().unwrap_or(1)
}

impl Stage {
    fn new(segment: &Segment, task: &Task, channels: usize) -> Option<Self> {
        let (mut task, mut sides) = (task.clone(), [true; 2]);
        let count = task.places().count();
        let is_depthwise = task.params().is_some_and(|params| {
            [params.groups(), params.in_channels(), params.out_channels()] == [channels; 3]
        });
        (is_depthwise || task.params().is_none_or(|params| params.groups() == 1)).then_some(())?;
        let axes: SmallVec<_> = match &task.kernel {
            Kernel::Chain(_) => {
                let mut shape = task.outputs[0].layout.shape.clone();
                let last = shape.pop().filter(|last| last.is_multiple_of(channels))?;
                shape.extend([last / channels, channels]);
                task = reshaped(&task, &shape)?;
                smallvec![Some(shape.len() - 1); count]
            }
            Kernel::Conv(conv) if !conv.has_residual => {
                let mut axes = smallvec![Some(0); count];
                (axes[0], axes[count - 1]) = (is_depthwise.then_some(1), Some(1));
                if !is_depthwise {
                    (axes[1], sides) =
                        (Some(conv.transposed.into()), [conv.transposed, !conv.transposed]);
                }
                axes
            }
            Kernel::WeightGrad(_) if is_depthwise => [1, 1, 0, 0].map(Some)[..count].into(),
            Kernel::WeightGrad(params) => {
                let by_outputs =
                    params.out_channels() == channels && !segment.writes(task.inputs[0].buffer);
                sides = [!by_outputs, by_outputs];
                let axes = [[Some(1), None, Some(1), None], [None, Some(1), Some(0), Some(0)]];
                axes[usize::from(by_outputs)][..count].into()
            }
            Kernel::Sums { .. } => smallvec![Some(2); 2],
            Kernel::Moments => smallvec![Some(1); 2],
            Kernel::GradientSums => [1, 1, 0, 1].map(Some)[..].into(),
            _ => return None,
        };
        let fits = |(place, axis): (&Place, &Option<usize>)| match axis {
            Some(axis) => place.layout.shape[*axis] == channels,
            None => true,
        };
        let fits = task.places().zip(&axes).all(fits);
        fits.then_some(Self { task, axes, sides })
    }
}

impl Slices {
    /// As one tile, or `None` if the tasks cannot be cut alike.
    pub fn new(segment: &Segment) -> Option<Self> {
        let task = segment.tasks.iter().find(|task| task.chain().is_none())?;
        let sides = match task.kernel {
            Kernel::WeightGrad(_) => [&task.inputs[1], &task.inputs[0]],
            _ => [&task.outputs[0]; 2],
        };
        let mut widths = SmallVec::from(sides.map(last_size));
        widths.dedup();
        widths.into_iter().find_map(|channels| Self::of_width(segment, channels))
    }

    fn of_width(segment: &Segment, channels: usize) -> Option<Self> {
        (channels >= 4 * UNIT).then_some(())?;
        let stages = segment.tasks.iter().map(|task| Stage::new(segment, task, channels));
        let stages: Vec<_> = stages.collect::<Option<_>>()?;
        // All who use what is passed on must mean the same elements by a channel.
        let (mut tile_local, mut seen) = (SmallVec::new(), SmallVec::<[(usize, Layout); 8]>::new());
        for (place, axis) in stages.iter().flat_map(|stage| stage.task.places().zip(&stage.axes)) {
            let Place { buffer, layout, .. } = place;
            if !(segment.writes(*buffer) && segment.reads(*buffer)) {
                continue;
            }
            (*axis == Some(layout.rank() - 1)).then_some(())?;
            let rows = layout.reshape(&[layout.numel() / channels, channels])?;
            let differs = |(other, theirs): &(usize, Layout)| {
                other == buffer && !(theirs.matches(&rows) && theirs.offset == rows.offset)
            };
            (!seen.iter().any(differs)).then_some(())?;
            let is_whole = rows.is_contiguous() && rows.numel() == segment.elements(place);
            if is_whole && segment.is_private(*buffer) && !tile_local.contains(buffer) {
                tile_local.push(*buffer);
            }
            seen.push((*buffer, rows));
        }
        Some(Self { stages, channels, tiles: 1, tile_local })
    }

    pub fn is_tile_local(&self, buffer: usize) -> bool {
        self.tile_local.contains(&buffer)
    }

    /// Of a tile-local buffer of so many bytes, the most that a tile has.
    pub fn held_bytes(&self, bytes: usize) -> usize {
        bytes / self.channels * self.channels.div_ceil(UNIT).div_ceil(self.tiles) * UNIT
    }

    pub fn part(&self, index: usize, tile: usize) -> Part {
        let (stage, units) =
            (&self.stages[index], share(self.channels.div_ceil(UNIT), tile, self.tiles));
        let channels = units.start * UNIT..self.channels.min(units.end * UNIT);
        let mut part = Part::whole(&stage.task);
        for (place, axis) in part.places.iter_mut().zip(&stage.axes) {
            let Some(axis) = *axis else { continue };
            place.layout = place.layout.slice(axis, channels.start, channels.len(), 1);
            if self.is_tile_local(place.buffer) {
                place.layout = Layout::contiguous(&place.layout.shape).expect("a part of a buffer");
            }
        }
        // A result that is not cut, the gradient of a bias, is left to the first tile.
        if tile > 0 && stage.axes.last() == Some(&None) {
            part.places.pop();
        }
        part.params = part.params.map(|params| {
            let size = |is_cut: bool, whole: usize| if is_cut { channels.len() } else { whole };
            let [inputs, outputs] = stage.sides;
            params.with_channels([
                size(inputs, params.in_channels()),
                size(outputs, params.out_channels()),
                size(inputs && outputs, 1),
            ])
        });
        part.packed = part.packed.map(|Packed(forms)| Packed(forms.part(channels)));
        part
    }
}
