//! Locally connected filtering: at each output position, one matrix product with its own weights.
//!
//! The weights outnumber the activations, and each is used once per sample. So the products read
//! them where they lie, one at a time, and the vectors run along the batch instead. For that the
//! images are staged with the batch innermost. Windows are tables of offsets, and are never copied.
#![allow(unsafe_code)]

use std::ops::Range;

use super::float_mode::flush_subnormals;
use super::gemm::{
    Dim, Epilogue, Gemm, MAX_DEPTH, PrefetchRun, Product, Start, even_blocks, strided, wanted_tasks,
};
use super::host::with_float;
use super::memory::Buffer;
use super::simd::{Float, Ptr};
use super::threads::{for_each_range, for_each_rows, for_each_with_scratch, share};
use super::{Cpu, Isa};
use crate::backend::{Role, View, ViewMut};
use crate::base::{ConvAxis, Layout, ParamsConv2D, Result};

impl Cpu {
    /// One pass of a convolution without groups or dilation, whose weight `(OH, OW, O, C, KH, KW)`
    /// has filters for each output position: from the sources of `role`, that tensor or its gradient.
    /// The activations are channels last, and the weight is contiguous in its last three axes.
    pub fn local(
        &self,
        params: &ParamsConv2D,
        role: Role,
        [a, b]: [View; 2],
        result: ViewMut,
    ) -> Result<()> {
        let (_flush, weight) = (flush_subnormals(), if role == Role::Weight { *result } else { b });
        with_float!(a.dtype(), T => {
            let layer = Local::<T>::new(Isa::current(), params, &weight)?;
            match role {
                Role::Output => layer.forward(Ptr::of(&a), Ptr::of(&result)),
                Role::Input => layer.input_grad(Ptr::of(&a), Ptr::of(&result)),
                Role::Weight => layer.weight_grad(Ptr::of(&a), Ptr::of(&b)),
            }
        })
    }
}

/// One layer. Staged images are `[panel][padded row][padded column][channel][sample in panel]`.
struct Local<T> {
    gemm: Gemm<T>,
    axes: [ConvAxis; 2],
    batch: usize,
    channels: usize,
    filters: usize,
    weight: Ptr<T>,
    /// Between the weights of neighbouring rows, columns and filters.
    weight_steps: [usize; 3],
    /// The samples in a panel.
    width: usize,
    /// The elements of a staged pixel, row and panel.
    pixel_len: usize,
    row_len: usize,
    panel_len: usize,
}

impl<T: Float> Local<T> {
    fn new(isa: Isa, params: &ParamsConv2D, weight: &View) -> Result<Self> {
        let (gemm, axes): (Gemm<T>, _) = (T::kernels(isa), params.axes());
        let (batch, channels) = (params.batch(), params.in_channels());
        let width = gemm.panel_width(batch);
        let [rows, columns] = axes.map(|axis| axis.input + axis.padding[0] + axis.padding[1]);
        Layout::check_size(&[batch.div_ceil(width), rows, columns, channels, width])?;
        Ok(Self {
            gemm,
            axes,
            batch,
            channels,
            filters: params.out_channels(),
            weight: Ptr::of(weight),
            weight_steps: [0, 1, 2].map(|axis| weight.strides()[axis]),
            width,
            pixel_len: channels * width,
            row_len: columns * channels * width,
            panel_len: rows * columns * channels * width,
        })
    }

    fn forward(&self, input: Ptr<T>, output: Ptr<T>) -> Result<()> {
        let staged = self.staged(input)?;
        let [rows, columns] = self.axes;
        // One row of a window, in the order of the staged images.
        let taps = rows.kernel * columns.kernel;
        let depth: Vec<_> = (0..columns.kernel)
            .flat_map(|tap| (0..self.channels).map(move |channel| channel * taps + tap))
            .collect();
        let a_rows = strided(self.filters, self.weight_steps[2]);
        let c_rows = strided(self.filters, self.width);
        self.for_each_position(self.filters * self.width, |position, sums| {
            let sums = Ptr::to_mut(sums);
            for (panel, samples) in self.panels() {
                let window = Ptr::to(&staged) + panel * self.panel_len + self.window(position);
                for tap_row in 0..rows.kernel {
                    for terms in even_blocks(depth.len(), MAX_DEPTH) {
                        let product = Product {
                            b: window + tap_row * self.row_len + terms.start * self.width,
                            start: Start::of_block(None, tap_row + terms.start, 0),
                            ahead: &[self.next_weights(position, tap_row, rows.kernel)],
                            ..self.product(
                                (self.weights(position) + tap_row * columns.kernel, &a_rows),
                                &depth[terms],
                                (sums, &c_rows),
                                samples.len(),
                            )
                        };
                        // SAFETY: the window lies in the padded image, whose pixels are whole
                        // vectors, and the sums are this task's scratch.
                        unsafe { (self.gemm.multiply)(&product) };
                    }
                }
                let (offset, dims) = self.transposed_outputs(position, &samples);
                // SAFETY: this task alone has the outputs of its position.
                unsafe { self.gemm.rearrange(sums, output + offset, dims.map(Dim::reversed)) };
            }
        })
    }

    /// Adds each position's product into its window. Rows of positions whose windows overlap take
    /// turns, in an order that the thread count has no part in.
    fn input_grad(&self, grad_output: Ptr<T>, grad_input: Ptr<T>) -> Result<()> {
        let mut sums = self.blank()?;
        let (sums, [rows, columns]) = (Ptr::to_mut(&mut sums), self.axes);
        let (c_rows, a_rows) = (self.taps(), strided(self.filter_len(), 1));
        let depth = strided(self.filters, self.weight_steps[2]);
        let (turns, panels) = (rows.kernel.div_ceil(rows.stride), self.panels().count());
        for turn in 0..turns.min(rows.output) {
            let count = (rows.output - turn).div_ceil(turns);
            // Panels share the weights, and so stay together unless threads would go idle.
            let parts = wanted_tasks(self.work()).div_ceil(4 * count).min(panels);
            for_each_with_scratch(count * parts, self.filters * self.width, |task, scratch| {
                let (row, own) = (turn + task / parts * turns, share(panels, task % parts, parts));
                let grads = Ptr::to_mut(scratch);
                for position in row * columns.output..(row + 1) * columns.output {
                    for (panel, samples) in self.panels().skip(own.start).take(own.len()) {
                        let (offset, dims) = self.transposed_outputs(position, &samples);
                        // SAFETY: the scratch holds a panel for each filter.
                        unsafe { self.gemm.rearrange(grad_output + offset, grads, dims) };
                        let window = sums + panel * self.panel_len + self.window(position);
                        for terms in even_blocks(self.filters, MAX_DEPTH) {
                            let product = Product {
                                b: grads + terms.start * self.width,
                                start: Start::Result,
                                ahead: &[self.next_weights(position, 0, 1)],
                                ..self.product(
                                    (self.weights(position), &a_rows),
                                    &depth[terms],
                                    (window, &c_rows),
                                    samples.len(),
                                )
                            };
                            // SAFETY: the window lies in the padded image, and in this turn no
                            // other task has these rows of this panel.
                            unsafe { (self.gemm.multiply)(&product) };
                        }
                    }
                }
            })?;
        }
        self.for_each_image_row(|plain, staged, dims| {
            // SAFETY: the row lies in both images, and is this call's alone.
            unsafe {
                self.gemm.rearrange(sums + staged, grad_input + plain, dims.map(Dim::reversed))
            }
        });
        Ok(())
    }

    /// Here the batch is summed over, so the vectors run along the filters.
    fn weight_grad(&self, input: Ptr<T>, grad_output: Ptr<T>) -> Result<()> {
        let staged = self.staged(input)?;
        let (filter_len, width) = (self.filter_len(), self.gemm.panel_width(self.filters));
        let (a_rows, c_rows) = (self.taps(), strided(filter_len, width));
        let sample = |n: usize| n / self.width * self.panel_len + n % self.width;
        let depth: Vec<_> = (0..self.batch).map(sample).collect();
        let sample_len = self.positions() * self.filters;
        self.for_each_position((filter_len + MAX_DEPTH) * width, |position, scratch| {
            let sums = Ptr::to_mut(scratch);
            let (grads, window) =
                (sums + filter_len * width, Ptr::to(&staged) + self.window(position));
            for first in (0..self.filters).step_by(width) {
                let filters = width.min(self.filters - first);
                for terms in even_blocks(self.batch, MAX_DEPTH) {
                    let from = grad_output + terms.start * sample_len + position * self.filters;
                    let samples = Dim::new(terms.len(), sample_len, width);
                    let product = Product {
                        b: grads,
                        b_step: width,
                        start: Start::of_block(None, terms.start, 0),
                        ..self.product((window, &a_rows), &depth[terms], (sums, &c_rows), filters)
                    };
                    // SAFETY: the window lies in the padded images, and the scratch has room for
                    // the sums and for a block of gradients.
                    unsafe {
                        let dims = [Dim::ONE, samples, Dim::new(filters, 1, 1)];
                        self.gemm.rearrange(from + first, grads, dims);
                        (self.gemm.multiply)(&product);
                    }
                }
                let step = self.weight_steps[2];
                let dims = [Dim::ONE, Dim::new(filters, 1, step), Dim::new(filter_len, width, 1)];
                // SAFETY: this task alone has the weights of its position.
                unsafe { self.gemm.rearrange(sums, self.weights(position) + first * step, dims) };
            }
        })
    }

    /// A product of one panel, which lacks its `b`.
    fn product<'a>(
        &self,
        (a, a_rows): (Ptr<T>, &'a [usize]),
        depth: &'a [usize],
        (c, c_rows): (Ptr<T>, &'a [usize]),
        columns: usize,
    ) -> Product<'a, T> {
        Product {
            a,
            a_rows,
            depth,
            in_fours: false,
            b: Ptr::NULL,
            b_step: self.width,
            b_panel_step: 0,
            columns,
            c,
            c_rows,
            c_panel_step: 0,
            start: Start::Zero,
            epilogue: &Epilogue::NONE,
            ahead: &[],
        }
    }

    fn positions(&self) -> usize {
        self.axes[0].output * self.axes[1].output
    }

    fn filter_len(&self) -> usize {
        self.channels * self.axes[0].kernel * self.axes[1].kernel
    }

    fn work(&self) -> usize {
        (self.positions() * self.filters * self.filter_len())
            .saturating_mul(self.batch.max(self.width))
    }

    /// Each panel's number and samples.
    fn panels(&self) -> impl Iterator<Item = (usize, Range<usize>)> {
        (0..self.batch).step_by(self.width).map(|n| n..self.batch.min(n + self.width)).enumerate()
    }

    fn weights(&self, position: usize) -> Ptr<T> {
        let ([row_step, column_step, _], columns) = (self.weight_steps, self.axes[1].output);
        self.weight + position / columns * row_step + position % columns * column_step
    }

    /// One of `parts` of the next position's weights, if they lie together.
    fn next_weights(&self, position: usize, part: usize, parts: usize) -> PrefetchRun<T> {
        let together = self.weight_steps[2] == self.filter_len();
        let range = share(usize::from(together) * self.filters * self.filter_len(), part, parts);
        PrefetchRun { from: self.weights(position + 1) + range.start, len: range.len() }
    }

    /// Where a position's window starts in a staged panel.
    fn window(&self, position: usize) -> usize {
        let [rows, columns] = self.axes;
        position / columns.output * rows.stride * self.row_len
            + position % columns.output * columns.stride * self.pixel_len
    }

    /// Where in a staged window each weight of a filter applies.
    fn taps(&self) -> Vec<usize> {
        let [height, width] = self.axes.map(|axis| axis.kernel);
        let offset = |k: usize| {
            k / (height * width) * self.width
                + k / width % height * self.row_len
                + k % width * self.pixel_len
        };
        (0..self.filter_len()).map(offset).collect()
    }

    /// The start of a position's outputs for some samples, and their copy to `[filter][sample]`.
    fn transposed_outputs(&self, position: usize, samples: &Range<usize>) -> (usize, [Dim; 3]) {
        let sample_len = self.positions() * self.filters;
        let (across, along) =
            (Dim::new(self.filters, 1, self.width), Dim::new(samples.len(), sample_len, 1));
        (samples.start * sample_len + position * self.filters, [Dim::ONE, across, along])
    }

    fn for_each_position(
        &self,
        scratch: usize,
        run: impl Fn(usize, &mut [T]) + Sync,
    ) -> Result<()> {
        let tasks = wanted_tasks(self.work()).min(self.positions());
        for_each_with_scratch(tasks, scratch, |task, scratch| {
            share(self.positions(), task, tasks).for_each(|position| run(position, scratch));
        })
    }

    /// Calls `copy` with the start of a panel's row in plain and in staged images, and its axes.
    fn for_each_image_row(&self, copy: impl Fn(usize, usize, [Dim; 3]) + Sync) {
        let [rows, columns] = self.axes;
        let len = columns.input * self.channels;
        for_each_range(rows.input, self.batch * rows.input * len, &|range| {
            for (panel, samples) in self.panels() {
                let along = Dim::new(samples.len(), rows.input * len, 1);
                for row in range.clone() {
                    let staged = panel * self.panel_len
                        + (row + rows.padding[0]) * self.row_len
                        + columns.padding[0] * self.pixel_len;
                    let plain = (samples.start * rows.input + row) * len;
                    copy(plain, staged, [Dim::ONE, Dim::new(len, 1, self.width), along]);
                }
            }
        });
    }

    /// Staged images of zeros.
    fn blank(&self) -> Result<Buffer<T>> {
        let mut images = Buffer::new(self.panels().count() * self.panel_len)?;
        for_each_rows(&mut images, self.row_len, |_, rows| rows.fill(T::ZERO));
        Ok(images)
    }

    fn staged(&self, input: Ptr<T>) -> Result<Buffer<T>> {
        let mut images = self.blank()?;
        let target = Ptr::to_mut(&mut images);
        self.for_each_image_row(|plain, staged, dims| {
            // SAFETY: the row lies in both images, and is this call's alone.
            unsafe { self.gemm.rearrange(input + plain, target + staged, dims) }
        });
        Ok(images)
    }
}
