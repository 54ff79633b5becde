//! Gather and scatter. An index out of range is reported by the next read-back.

use super::map::packed;
use super::order::arg_sort;
use crate::backend::{Axes, Axis, View, ViewMut};
use crate::base::{DType, Dims, Layout, Result};
use crate::cuda::array::{DeviceArray, Loops};
use crate::cuda::gpu::Gpu;
use crate::cuda::jit::{Kernel, declared_in};

#[repr(C)]
struct IndexArgs {
    loops: Loops<3>,
    plain: u64,
    indexed: u64,
    index: u64,
    order: u64,
    fault: u64,
    axis: usize,
    size: usize,
    length: usize,
    steps: [usize; 3],
}

declared_in!("index.cu": IndexArgs);

/// `plain` is the array that has the index's shape.
struct Lookup<'a> {
    plain: &'a DeviceArray,
    index: &'a DeviceArray,
    indexed: &'a DeviceArray,
    axis: usize,
    order: u64,
}

impl Gpu {
    pub fn gather(&self, input: View, axis: usize, index: View, output: ViewMut) -> Result<()> {
        let [input, index, output] = &[input, index, *output].map(DeviceArray::from);
        let lookup = Lookup { plain: output, index, indexed: input, axis, order: 0 };
        lookup.launch(self, "gather", false, true, index.numel())
    }

    pub fn scatter(
        &self,
        input: View,
        axis: usize,
        index: View,
        accumulate: bool,
        output: ViewMut,
    ) -> Result<()> {
        let [input, index, output] = &[input, index, *output].map(DeviceArray::from);
        let lookup = Lookup { plain: input, index, indexed: output, axis, order: 0 };
        let length = index.shape[axis];
        let lines = index.numel() / length;
        if length <= 64 || lines >= 64 * self.full_load() {
            return lookup.launch(self, "scatter_lines", accumulate, false, lines);
        }
        // There are too few lines to occupy the GPU. Those that differ are sorted, so that each
        // element of the output has a thread.
        let order = Layout::innermost(axis, index.shape.len());
        let mut distinct = index.clone();
        for other in (0..order.len()).filter(|&other| other != axis && index.strides[other] == 0) {
            distinct.shape[other] = 1;
        }
        let keys = packed(self, distinct.permute(&order))?;
        let sorted = self.scratch(DType::I64, &keys.shape)?;
        arg_sort(self, false, &keys, &sorted)?;
        let mut strides: Dims = Layout::dense(&distinct.shape, &order)?.strides;
        strides
            .iter_mut()
            .zip(&distinct.shape)
            .for_each(|(step, &size)| *step *= usize::from(size > 1));
        let index = &keys.strided(&index.shape, &strides);
        let lookup = Lookup { index, order: sorted.address, ..lookup };
        lookup.launch(self, "scatter_sorted", accumulate, false, index.numel())
    }
}

impl Lookup<'_> {
    /// The loops include the indexed axis only if asked to go `along` it.
    fn launch(
        &self,
        gpu: &Gpu,
        function: &'static str,
        accumulate: bool,
        along: bool,
        threads: usize,
    ) -> Result<()> {
        let Self { plain, index, indexed, axis, order } = *self;
        let strides = |axis: usize| [plain, index, indexed].map(|array| array.strides[axis]);
        let axes = index.shape.iter().enumerate().map(|(other, &size)| match strides(other) {
            strides if other != axis => Axis { size, strides },
            [plain, index, _] if along => Axis { size, strides: [plain, index, 0] },
            _ => Axis::UNIT,
        });
        let loops = Loops::new(&Axes::merged(axes))?;
        let kernel = Kernel::new(function).of(plain.dtype).define("ACCUMULATE", accumulate);
        gpu.with_fault_record(|fault| {
            let args = IndexArgs {
                loops,
                plain: plain.address,
                indexed: indexed.address,
                index: index.address,
                order,
                fault,
                axis,
                size: indexed.shape[axis],
                length: index.shape[axis],
                steps: strides(axis),
            };
            gpu.launch_over(&kernel, threads, &args)
        })
    }
}
