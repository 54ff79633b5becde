//! Chooses an algorithm: a pure function of the shape and the instruction set.

use std::cell::RefCell;

use rustc_hash::FxHashMap;

use super::cost::Machine;
use super::depthwise::groups_per_vector;
use super::geometry::Geometry;
use super::{pointwise_grad, scatter, toeplitz, winograd};
use crate::base::{ConvAlgorithm, ParamsConv2D};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Pass {
    Forward,
    InputGrad,
    WeightGrad,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Algorithm {
    Direct,
    Depthwise,
    Scatter,
    /// The direct weight gradient of the transposed convolution, whose lanes are input channels.
    Mirrored,
    /// The weight gradient of a layer with one tap for each pixel.
    Pointwise,
    Winograd(winograd::Variant),
    Toeplitz {
        cell: usize,
    },
}

impl Algorithm {
    pub fn family(self) -> ConvAlgorithm {
        match self {
            Self::Direct | Self::Pointwise => ConvAlgorithm::Gemm,
            Self::Depthwise => ConvAlgorithm::Depthwise,
            Self::Scatter | Self::Mirrored => ConvAlgorithm::Thin,
            Self::Winograd(_) => ConvAlgorithm::Winograd,
            Self::Toeplitz { .. } => ConvAlgorithm::Toeplitz,
        }
    }

    /// Whether each result is the plain sum over its own window.
    #[cfg(test)]
    pub fn is_exact(self) -> bool {
        !matches!(self, Self::Winograd(_) | Self::Toeplitz { .. })
    }
}

/// Below this many cycles, no other algorithm earns back its setup.
const TINY: f64 = 2500.0;
/// Below this many, no Winograd plan earns back the search.
const SMALL: f64 = 50e3;

/// The most choices that a thread remembers.
const REMEMBERED: usize = 850;

/// All that a choice depends on. The flag says whether the images have gaps.
type CacheKey = (ParamsConv2D, Pass, Machine, bool);

thread_local! {
    static CHOICES: RefCell<FxHashMap<CacheKey, Algorithm>> = RefCell::default();
}

/// One pass of a convolution on one machine.
pub struct Problem<'a> {
    pub machine: Machine,
    pub pass: Pass,
    pub forward: &'a Geometry,
    /// What the pass correlates: the transposed geometry for an input gradient, else `forward`.
    pub geometry: &'a Geometry,
}

impl Problem<'_> {
    /// The cheapest algorithm of the wanted family, or of all if that has none for the shape.
    pub fn choose(&self, wanted: ConvAlgorithm) -> Algorithm {
        self.cheapest(wanted, true).0
    }

    /// Like `choose`, for the problem that `params` pose. The search among fast algorithms takes
    /// microseconds, for which all other threads wait, so its outcome is remembered.
    pub fn choose_for(&self, params: &ParamsConv2D) -> Algorithm {
        let choose = || self.choose(params.algorithm());
        let has_windows = self.forward.taps() > 1;
        if params.algorithm() == ConvAlgorithm::Direct
            || !has_windows
            || self.geometry.work() < SMALL as usize
        {
            return choose();
        }
        CHOICES.with_borrow_mut(|choices| {
            if choices.len() >= REMEMBERED {
                choices.clear();
            }
            *choices
                .entry((*params, self.pass, self.machine, self.forward.has_gaps()))
                .or_insert_with(choose)
        })
    }

    /// The algorithm for a pass on Toeplitz cells, which are not folded again.
    pub fn choose_for_cells(&self) -> Algorithm {
        self.cheapest(ConvAlgorithm::Auto, false).0
    }

    fn cheapest(&self, wanted: ConvAlgorithm, may_fold: bool) -> (Algorithm, f64) {
        let direct = self.direct_cycles();
        let is_forced = !matches!(wanted, ConvAlgorithm::Auto | ConvAlgorithm::Direct);
        let mut best = (Algorithm::Direct, direct);
        if direct < TINY && !is_forced {
            return best;
        }
        let rank = |(algorithm, cycles): (Algorithm, f64)| {
            (is_forced && algorithm.family() != wanted, cycles)
        };
        let consider = |best: &mut (Algorithm, f64), offer| {
            if rank(offer) < rank(*best) {
                *best = offer;
            }
        };
        self.exact(&mut |algorithm, cycles| consider(&mut best, (algorithm, cycles)));
        if wanted != ConvAlgorithm::Direct && (is_forced || best.1 > SMALL) {
            self.fast(may_fold, &mut |algorithm, cycles| consider(&mut best, (algorithm, cycles)));
        }
        best
    }

    /// Every algorithm that takes the shape, with its expected cycles.
    #[cfg(test)]
    pub fn candidates(&self) -> Vec<(Algorithm, f64)> {
        let mut all = vec![(Algorithm::Direct, self.direct_cycles())];
        self.exact(&mut |algorithm, cycles| all.push((algorithm, cycles)));
        self.fast(true, &mut |algorithm, cycles| all.push((algorithm, cycles)));
        all
    }

    fn direct_cycles(&self) -> f64 {
        match self.pass {
            Pass::WeightGrad => self.machine.direct_grad(self.geometry),
            _ => self.machine.direct(self.geometry),
        }
    }

    fn exact(&self, offer: &mut dyn FnMut(Algorithm, f64)) {
        let Self { machine, pass, forward, geometry } = *self;
        if groups_per_vector(geometry, machine.lanes) > 0 {
            offer(Algorithm::Depthwise, machine.depthwise(geometry));
        }
        if pass == Pass::WeightGrad && pointwise_grad::accepts(geometry) {
            offer(Algorithm::Pointwise, machine.pointwise_grad(geometry));
        }
        if geometry.outputs >= 2 * machine.lanes {
            return;
        }
        if pass == Pass::InputGrad {
            if scatter::accepts(forward) {
                offer(Algorithm::Scatter, machine.scatter(forward));
            }
        } else if forward.axes().iter().all(|axis| axis.stride == 1) {
            let mirror = forward.transposed();
            if pass == Pass::WeightGrad {
                offer(Algorithm::Mirrored, 1.05 * machine.direct_grad(&mirror));
            } else if scatter::accepts(&mirror) {
                offer(Algorithm::Scatter, machine.scatter(&mirror));
            }
        }
    }

    /// Float64 is for checking results, so it keeps to plain sums.
    fn fast(&self, may_fold: bool, offer: &mut dyn FnMut(Algorithm, f64)) {
        let Self { machine, pass, forward, geometry } = *self;
        if !machine.is_single_precision || forward.taps() == 1 {
            return;
        }
        winograd::cost::plans(&machine, geometry, pass == Pass::WeightGrad, &mut |plan, cycles| {
            offer(Algorithm::Winograd(plan), cycles);
        });
        if may_fold {
            for cell in toeplitz::cells(forward, machine.lanes, machine.tile_columns) {
                let folded = toeplitz::folded(forward, cell);
                let transposed = (pass == Pass::InputGrad).then(|| folded.transposed());
                let geometry = transposed.as_ref().unwrap_or(&folded);
                let (_, cycles) = Problem { forward: &folded, geometry, ..*self }
                    .cheapest(ConvAlgorithm::Auto, false);
                offer(Algorithm::Toeplitz { cell }, cycles + machine.folding(forward, &folded));
            }
        }
    }
}
