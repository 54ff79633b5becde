//! Applies tables to the axes of a tensor.

use super::table::Table;
use crate::backend::Taps;
use crate::base::{Dims, Layout, Result, Spec};
use crate::ops::check;
use crate::storage::{Array, Out, kernel, launch};
use crate::tensor::{Backward, Gradients, Inputs, Operator, Outputs, Tensor, apply, new_output};

/// Applies a table, if there is one, to each of the last axes. The result is never the input.
pub fn resample(op: &'static str, input: &Tensor, tables: &[Option<Table>]) -> Result<Tensor> {
    let (rank, mut output) = (input.rank(), input.clone());
    let in_pixels = tables.len() + 2 <= rank && input.is_channels_last();
    let order = if in_pixels { Layout::innermost(1, rank) } else { Layout::row_major(rank) };
    let has_runs = in_pixels && input.shape()[1] > 1;
    for (axis, pair) in (rank - tables.len()..).step_by(2).zip(tables.chunks(2)) {
        let tables = [pair[0], pair.get(1).copied().flatten()];
        let mut given = (axis..).zip(tables).filter_map(|(axis, table)| Some((axis, table?)));
        let blends = given.clone().any(|(_, table)| has_runs || table.has_weights());
        output = if blends && input.dtype().is_float() {
            apply(
                Blend { op, axis, tables, order: order.clone(), transposed: false },
                &[(&output).into()],
            )?
        } else {
            // Lone elements move fastest by a plain index.
            given.try_fold(output, |x, (axis, table)| {
                x.index_select(axis as isize, &table.sources(x.device())?)
            })?
        };
    }
    if output.is(input) { input.duplicate() } else { Ok(output) }
}

/// A linear map along `axis` and the next, whose gradient is its transpose.
#[derive(Clone)]
struct Blend {
    op: &'static str,
    axis: usize,
    tables: [Option<Table>; 2],
    /// An order in memory that has the two axes side by side.
    order: Dims,
    transposed: bool,
}

impl Operator for Blend {
    fn name(&self) -> &str {
        self.op
    }

    fn infer(&mut self, inputs: &Inputs<&Spec>) -> Result<Outputs> {
        let input = inputs.get(0)?;
        let mut shapes = [(); 2].map(|()| input.layout.shape.clone());
        for (axis, table) in (self.axis..).zip(self.tables) {
            shapes
                .iter_mut()
                .zip(table.iter().flat_map(|table| table.lengths()))
                .for_each(|(shape, len)| shape[axis] = len);
        }
        let [from, to] = [self.transposed, !self.transposed].map(|side| &shapes[usize::from(side)]);
        check::same_spec(self.op, input, from, input)?;
        new_output(input.sibling(to, &self.order)?)
    }

    fn arrange(&self, inputs: &mut Inputs<Array>) -> Result<()> {
        inputs.arrange(0, &self.order)
    }

    fn run(&self, inputs: &Inputs<Array>, outputs: &[Array]) -> Result<()> {
        let (input, output) = (inputs.get(0)?, &outputs[0]);
        let rows = |table: Table| table.rows(self.transposed, input.dtype.widened(), input.device);
        let [down, along] = self.tables.map(|table| table.map(rows).transpose());
        let rows = [down?, along?];
        let x = input.with_layout(self.as_images(&input.layout)?);
        let y = output.with_layout(self.as_images(&output.layout)?);
        let [down, along] = rows.each_ref().map(|rows| rows.as_ref().map(|[a, b, c]| (a, b, c)));
        launch(self.op, (&x, down, along, Out(&y)), |backend, (x, down, along, y)| {
            let taps = |(starts, sources, weights)| Taps { starts, sources, weights };
            kernel!(backend.blend([down, along].map(|tables| tables.map(taps)), x, y))
        })
    }

    fn gradient(&self, back: &Backward) -> Result<Gradients> {
        back.each(|_| {
            apply(Self { transposed: !self.transposed, ..self.clone() }, &[back.grad().into()])
        })
    }
}

impl Blend {
    /// A dense layout as `(outer, rows, columns, inner)`. Without a table for them, the columns
    /// count as inner.
    fn as_images(&self, layout: &Layout) -> Result<Layout> {
        let sizes = layout.permute(&self.order).shape;
        let place = self.order.iter().position(|&axis| axis == self.axis).expect("it is an axis");
        let inner = place + 1 + usize::from(self.tables[1].is_some());
        let parts =
            [&sizes[..place], &sizes[place..=place], &sizes[place + 1..inner], &sizes[inner..]];
        let images = Layout::contiguous(&parts.map(|sizes| sizes.iter().product()))?;
        Ok(Layout { offset: layout.offset, ..images })
    }
}
