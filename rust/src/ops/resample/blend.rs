//! Applies tables to the axes of a tensor.

use super::table::Table;
use crate::backend::Taps;
use crate::ops::prelude::*;
use crate::ops::queued;
use crate::storage::queue::is_capturing;

const ROWS_AT_ONCE: usize = 1 << 15;
/// From this many lines on, padding copies the inside of each line as one run. That needs a larger
/// table, which fewer lines would not repay.
const MANY_LINES: usize = 8;

/// Applies a table, if there is one, to each of the last axes. The result is never the input.
pub fn resample(op: &'static str, input: &Tensor, tables: &[Option<Table>]) -> Result<Tensor> {
    // More than two axes take several passes, of which only the last may round.
    let is_rounded_early = tables.len() > 2 && input.dtype().is_half();
    if is_rounded_early && tables.iter().flatten().any(|table| table.has_weights()) {
        return input.in_widened(|input| resample(op, input, tables));
    }
    let (rank, mut output) = (input.rank(), input.clone());
    let in_pixels = tables.len() + 2 <= rank && input.is_channels_last();
    let order = if in_pixels { Layout::innermost(1, rank) } else { Layout::row_major(rank) };
    let has_runs = in_pixels && input.shape()[1] > 1;
    // Axes go in pairs. If one is left over, it is the outermost, whose runs are the longest.
    let mut next = rank - tables.len();
    for pair in tables.rchunks(2).rev() {
        let axis = next;
        next += pair.len();
        let tables = [pair[0], pair.get(1).copied().flatten()];
        let mut given = (axis..).zip(tables).filter_map(|(axis, table)| Some((axis, table?)));
        let copies_runs = |table| match table {
            Table::Pad { size, .. } => input.numel() >= MANY_LINES * size,
            Table::Resize { .. } => false,
        };
        let blends = given.clone().any(|(_, x)| has_runs || x.has_weights() || copies_runs(x));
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
        // In a training step the copy raises the peak memory, by a tenth for a U-Net.
        let repeats = is_capturing()
            && !self.transposed
            && self.tables.into_iter().flatten().all(Table::repeats);
        if (repeats && queued::repeat(input, output)?) || postpone(self, inputs, outputs)? {
            return Ok(());
        }
        let x = input.with_layout(self.as_images(&input.layout)?);
        let y = output.with_layout(self.as_images(&output.layout)?);
        let rows = |table: Table, rows| {
            table.rows(rows, self.transposed, input.dtype.widened(), input.device)
        };
        let &[images, len, _, inner] = y.shape() else { unreachable!("it has four axes") };
        match self.tables {
            // With few channels, the whole table would be several times as large as the data.
            [Some(table), None]
                if table.is_long() && images * inner <= 16 && x.dtype == x.dtype.widened() =>
            {
                (0..len).step_by(ROWS_AT_ONCE).try_for_each(|start| {
                    let count = ROWS_AT_ONCE.min(len - start);
                    let part = [Some(rows(table, start..start + count)?), None];
                    (0..images).try_for_each(|image| {
                        let [from, to] = [&x, &y].map(|all| all.layout.slice(0, image, 1, 1));
                        let to = to.slice(1, start, count, 1);
                        self.launch(&part, &x.with_layout(from), &y.with_layout(to))
                    })
                })
            }
            [down, along] => {
                let down = down.map(|table| rows(table, 0..len)).transpose()?;
                let along = along.map(|table| rows(table, 0..y.shape()[2])).transpose()?;
                self.launch(&[down, along], &x, &y)
            }
        }
    }

    fn gradient(&self, back: &Backward) -> Result<Gradients> {
        back.each(|_| {
            apply(Self { transposed: !self.transposed, ..self.clone() }, &[back.grad().into()])
        })
    }
}

impl Blend {
    fn launch(&self, rows: &[Option<[Array; 3]>; 2], x: &Array, y: &Array) -> Result<()> {
        let [down, along] = rows.each_ref().map(|rows| rows.as_ref().map(|[a, b, c]| (a, b, c)));
        launch(self.op, (x, down, along, Out(y)), |backend, (x, down, along, y)| {
            let taps = [(down, self.tables[0]), (along, self.tables[1])].map(|(rows, table)| {
                let ((starts, sources, weights), table) = rows.zip(table)?;
                Some(Taps { starts, sources, weights, copies: table.copies(self.transposed) })
            });
            kernel!(backend.blend(taps, x, y))
        })
    }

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
