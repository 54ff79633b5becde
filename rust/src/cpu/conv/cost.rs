//! What the exact algorithms are expected to cost, in cycles of a core that starts two vector
//! multiply-adds in each. Only their order matters, so traffic that all share is left out.

use super::depthwise::groups_per_vector;
use super::geometry::Geometry;
use super::pointwise_grad::BLOCK_PIXELS;

/// What the costs depend on of an instruction set and a dtype.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Machine {
    pub lanes: usize,
    pub tile_columns: usize,
    pub is_single_precision: bool,
    /// Whether weights are packed once for many calls.
    pub keeps_weights: bool,
}

/// Transposing one weight.
pub const PACK: f64 = 0.5;

impl Machine {
    pub fn packing(&self, geometry: &Geometry) -> f64 {
        if self.keeps_weights { 0.0 } else { PACK * geometry.weights() as f64 }
    }

    pub fn vectors(&self, channels: usize) -> f64 {
        channels.div_ceil(self.lanes) as f64
    }

    /// One row of a matrix product, summed in runs of `run` products.
    pub fn row(&self, depth: f64, run: f64, columns: usize) -> f64 {
        // A panel of one vector waits on its own sums.
        let lone = (1..=self.lanes).contains(&(columns % self.tile_columns));
        let step = 0.55 * self.vectors(columns) + if lone { 0.2 } else { 0.0 };
        depth * step + (depth / run).ceil() * (1.0 + 2.0 * self.vectors(columns))
    }

    pub fn direct(&self, geometry: &Geometry) -> f64 {
        let Geometry { batch, groups, inputs, outputs, .. } = *geometry;
        let correlation = |[y, x]: [&super::geometry::Axis; 2]| {
            let depth = (y.taps * x.taps * inputs) as f64;
            let pixel = self.row(depth, 384.0, outputs) + 2.0 + 3.0 * self.vectors(inputs);
            (batch * y.outputs * x.outputs).max(4) as f64 * pixel + depth + 300.0
        };
        groups as f64 * geometry.correlations().map(correlation).sum::<f64>()
            + self.packing(geometry)
    }

    pub fn direct_grad(&self, geometry: &Geometry) -> f64 {
        let Geometry { groups, inputs, outputs, .. } = *geometry;
        let (pixels, rows) = (geometry.pixels() as f64, (geometry.taps() * inputs).max(4));
        let copies = pixels * 4.0 * (self.vectors(inputs) + self.vectors(outputs));
        // A single wide vector of outputs leaves the kernel waiting for its inputs.
        let slowdown = if self.lanes >= 16 && outputs <= self.lanes { 1.2 } else { 1.06 };
        groups as f64 * (slowdown * rows as f64 * self.row(pixels, 128.0, outputs) + copies + 300.0)
            + PACK * geometry.weights() as f64
    }

    pub fn pointwise_grad(&self, geometry: &Geometry) -> f64 {
        let Geometry { groups, inputs, outputs, .. } = *geometry;
        let (pixels, rows) = (geometry.pixels() as f64, outputs.max(4) as f64);
        groups as f64 * (0.95 * rows * self.row(pixels, BLOCK_PIXELS as f64, inputs) + 300.0)
    }

    pub fn depthwise(&self, geometry: &Geometry) -> f64 {
        let Geometry { batch, groups, inputs, .. } = *geometry;
        let per_vector = groups_per_vector(geometry, self.lanes);
        let vectors = groups.div_ceil(per_vector) as f64;
        let is_plain = per_vector == self.lanes && groups >= per_vector;
        let tap = if is_plain { 0.75 } else { 1.1 };
        let correlation = |[y, x]: [&super::geometry::Axis; 2]| {
            let shares_loads = x.taps > 1 && (is_plain || x.stride == 1);
            let tap = if shares_loads { tap } else { 1.5 * tap };
            let pixel = vectors * (2.0 + tap * (y.taps * x.taps * inputs) as f64) + y.taps as f64;
            (batch * y.outputs) as f64 * (x.outputs.next_multiple_of(8) as f64 * pixel + 100.0)
        };
        geometry.correlations().map(correlation).sum::<f64>() + geometry.weights() as f64 + 1500.0
    }

    /// Running the geometry backwards.
    pub fn scatter(&self, geometry: &Geometry) -> f64 {
        let Geometry { inputs, outputs, kernel: [height, width], .. } = *geometry;
        let adding = 8.0 + 3.5 * height as f64 * self.vectors(width * inputs);
        // A patch waits until the overlapping stores of the one before are done.
        let waiting = if self.lanes >= 16 { 40.0 } else { 20.0 };
        let pixel = self.row(outputs as f64, 384.0, geometry.taps() * inputs) + adding.max(waiting);
        let canvas = (geometry.batch * geometry.source.steps()[0]) as f64 * 0.5;
        1.1 * geometry.pixels() as f64 * pixel + canvas + 1.5 * geometry.weights() as f64 + 1000.0
    }

    /// The copies to and from cells, without the pass on them.
    pub fn folding(&self, forward: &Geometry, folded: &Geometry) -> f64 {
        let copy = if folded.groups == 1 { 1.4 } else { 2.0 };
        let target =
            if folded.target.steps()[1] == forward.target.steps()[1] { 0.3 * copy } else { copy };
        let images =
            copy * folded.source.steps()[0] as f64 + target * folded.target.steps()[0] as f64;
        let weights = if self.keeps_weights { 0.0 } else { 3.0 * folded.weights() as f64 };
        folded.batch as f64 * images + weights + 3000.0
    }
}
