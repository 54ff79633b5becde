//! A filter's weights, in the order in which its kernel reads them.

use std::sync::Arc;

use super::tiles::{RowKernel, Tiles};
use crate::base::{DType, Result};
use crate::cpu::Isa;
use crate::cpu::memory::Buffer;
use crate::cpu::simd::{Float, MAX_LANES};

/// Groups with at most so many outputs and at least so many inputs waste fewer lanes as dot
/// products.
const FEW_OUTPUTS: usize = 2;
const MANY_INPUTS: usize = 16;

/// Any number of filters may share them.
#[derive(Clone)]
pub enum Weights {
    Single(Arc<Packed<f32>>),
    Double(Arc<Packed<f64>>),
}

impl Weights {
    /// `values` are contiguous, and the last size of the weight counts all of its taps.
    pub fn single(values: &[f32], bias: &[f32], shape: Shape) -> Result<Self> {
        Packed::new(values, bias, shape).map(|packed| Self::Single(packed.into()))
    }

    pub fn double(values: &[f64], bias: &[f64], shape: Shape) -> Result<Self> {
        Packed::new(values, bias, shape).map(|packed| Self::Double(packed.into()))
    }

    pub fn dtype(&self) -> DType {
        if matches!(self, Self::Single(_)) { DType::F32 } else { DType::F64 }
    }
}

/// The sizes of a weight as PyTorch has it, the groups, and whether it is transposed.
type Shape = ([usize; 3], usize, bool);

/// A *panel* is what one task computes: some outputs of one group, or in a depthwise filter all.
pub struct Packed<T> {
    pub(super) kernel: RowKernel<T>,
    /// By panel, tap, input and output. A depthwise filter has a row for each tap, in which the
    /// channels repeat, so that a vector may start at any and run on into the next place.
    pub(super) values: Buffer<T>,
    /// By panel, and as wide.
    pub(super) bias: Buffer<T>,
    pub(super) panels: usize,
    pub(super) width: usize,
    pub(super) groups: usize,
    pub(super) taps: usize,
    /// The channels of each group.
    pub(super) inputs: usize,
    pub(super) outputs: usize,
}

impl<T: Float> Packed<T> {
    /// An empty bias stands for zeros.
    fn new(
        values: &[T],
        bias: &[T],
        ([rows, columns, taps], groups, transposed): Shape,
    ) -> Result<Self> {
        let [outputs, inputs] =
            if transposed { [columns, rows / groups] } else { [rows / groups, columns] };
        let is_depthwise = [inputs, outputs] == [1, 1];
        let is_thin = outputs <= FEW_OUTPUTS && inputs >= MANY_INPUTS;
        let mut tiles: Tiles<T> = T::kernels(Isa::current());
        // A half-empty vector takes some processors twice as long as one of half the width.
        if Isa::current() == Isa::Avx512 && !is_depthwise && !is_thin && outputs <= tiles.lanes / 2
        {
            tiles = T::kernels(Isa::Avx2);
        }
        let (kernel, width) = match outputs.div_ceil(tiles.lanes).min(tiles.vectors) {
            _ if is_depthwise => (tiles.depthwise, groups + MAX_LANES),
            _ if is_thin => (tiles.dots, 1),
            vectors => (tiles.products[vectors - 1], vectors * tiles.lanes),
        };
        let each = outputs.div_ceil(width);
        let panels = if is_depthwise { 1 } else { groups * each };
        let mut packed = Self {
            kernel,
            values: Buffer::filled(panels * taps * inputs * width, T::ZERO)?,
            bias: Buffer::filled(panels * width, T::ZERO)?,
            panels,
            width,
            groups,
            taps,
            inputs,
            outputs,
        };
        for (panel, lane) in (0..panels).flat_map(|panel| (0..width).map(move |i| (panel, i))) {
            let (group, output) = match is_depthwise {
                true => (lane % groups, 0),
                false => (panel / each, panel % each * width + lane),
            };
            if output >= outputs {
                continue;
            }
            let shift = bias.get(group * outputs + output).copied();
            packed.bias[panel * width + lane] = shift.unwrap_or(T::ZERO);
            for input in 0..inputs {
                let filter = match transposed {
                    true => (group * inputs + input) * outputs + output,
                    false => (group * outputs + output) * inputs + input,
                };
                for (tap, &value) in values[filter * taps..][..taps].iter().enumerate() {
                    packed.values[((panel * taps + tap) * inputs + input) * width + lane] = value;
                }
            }
        }
        Ok(packed)
    }

    /// The multiply-adds of one tap at one place.
    pub(super) fn products(&self) -> usize {
        self.groups * self.inputs * self.outputs
    }

    /// The first channel that a panel reads, the first that it writes, and how many it writes.
    #[inline(always)]
    pub(super) fn channels(&self, panel: usize) -> [usize; 3] {
        let (group, first) = match (panel, self.groups) {
            (0, _) | (_, 1) => (0, panel * self.width),
            _ => {
                let each = self.panels / self.groups;
                (panel / each, panel % each * self.width)
            }
        };
        [group * self.inputs, group * self.outputs + first, self.width.min(self.outputs - first)]
    }
}
