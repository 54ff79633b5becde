//! What the tiles of a step fetch from memory while they compute, for the work that follows.

use std::ops::Range;

use super::bands::Stretch;
use super::cost::LARGE;
use super::cut::Cut;
use super::task::{Buffer, Kernel, Origin};
use crate::base::{CollectFew, prefetch_value};
use crate::cpu::lookahead::{Runs, TAKES_MANY_MISSES};
use crate::cpu::share;

/// The most bytes of one input that a thread fetches for a later step, and the most inputs.
const MOST_BYTES: usize = 256 << 10;
const MOST_INPUTS: usize = 16;
/// Up to so many bytes, an input is one that every tile needs whole, such as a bias.
const SMALL: usize = 16 << 10;

/// What a step reads from outside the plan, such as a weight or a value that was saved for a gradient.
/// Those have usually left all caches.
#[derive(Clone)]
pub struct Input {
    buffer: usize,
    bytes: Range<usize>,
    /// How many tiles divide it among them.
    tiles: usize,
}

impl Input {
    /// Without those that have wide gaps. A frozen layer reads its weights in another form.
    fn all_of(cut: &Cut, buffers: &[Buffer]) -> Vec<Self> {
        let mut all = Vec::<Self>::new();
        for task in cut.tasks().filter(|task| task.packed().is_none()) {
            for (index, place) in task.inputs.iter().enumerate() {
                let is_weight = index == 1 && matches!(task.kernel, Kernel::Conv(_));
                let (buffer, layout, size) = (place.buffer, &place.layout, place.dtype.size());
                if buffers[buffer].origin == Origin::Given
                    && layout.span() < 2 * place.distinct()
                    && all.iter().all(|known| known.buffer != buffer)
                {
                    let is_banded = matches!(cut, Cut::Bands(_)) && !is_weight;
                    let tiles = if is_banded { cut.tiles() } else { 1 };
                    all.push(Self {
                        buffer,
                        bytes: layout.offset * size..layout.end() * size,
                        tiles,
                    });
                }
            }
        }
        all
    }

    /// The bytes that one of so many threads is likely to begin with.
    fn first_of(&self, rank: usize, threads: usize) -> Range<usize> {
        let len = self.bytes.len();
        if len <= SMALL {
            return self.bytes.clone();
        }
        let start = self.bytes.start + len / threads * rank;
        start..start + MOST_BYTES.min(len / threads.max(self.tiles))
    }
}

#[derive(Default)]
pub struct Ahead {
    /// By tile, the operands of the next one, if those of the step are too large for the caches.
    next_tile: Vec<Vec<Stretch>>,
    /// Those of the steps that follow, up to the next with a convolution or pool.
    later: Vec<Input>,
}

impl Ahead {
    /// `whole` are the buffers that the step needs whole.
    pub fn new(cut: &Cut, mut whole: Vec<usize>, buffers: &[Buffer]) -> Self {
        whole.sort_unstable();
        whole.dedup();
        let elements: usize = whole.iter().map(|&buffer| buffers[buffer].bytes / 4).sum();
        let least = if *TAKES_MANY_MISSES { LARGE / 8 } else { LARGE };
        let next_tile = match cut {
            Cut::Bands(bands) if elements >= least => {
                (1..bands.count()).map(|tile| bands.memory_of(tile)).collect()
            }
            _ => vec![],
        };
        Self { next_tile, later: vec![] }
    }

    /// Steps are served from the last to the first, and pass on the inputs that are still `wanted`. A
    /// convolution or pool ends the list, since it would evict what earlier steps fetched. Only one that
    /// runs in tiles fetches the list itself.
    pub fn serve(&mut self, cut: &Cut, buffers: &[Buffer], wanted: &mut Vec<Input>) {
        let own = Input::all_of(cut, buffers);
        wanted.retain(|input| own.iter().all(|known| known.buffer != input.buffer));
        if cut.tasks().any(|task| task.params().is_some()) {
            self.later = std::mem::take(wanted);
        }
        wanted.splice(..0, own);
        wanted.truncate(MOST_INPUTS);
    }

    /// Asks for what `runs` will read for a tile, which need not exist.
    pub fn prefetch(&self, tile: usize) {
        self.next_tile.get(tile).inspect(|stretches| prefetch_value(&stretches[..]));
    }

    /// A thread as a rule goes on with the next tile, up to the end of its share.
    pub fn runs(&self, tile: usize, tiles: usize, threads: usize, addresses: &[usize]) -> Runs {
        let at = |buffer: usize, bytes: Range<usize>| {
            addresses[buffer] + bytes.start..addresses[buffer] + bytes.end
        };
        let threads = threads.min(tiles);
        match (0..threads).find(|&rank| share(tiles, rank, threads).end == tile + 1) {
            Some(rank) => {
                self.later.iter().map(|x| at(x.buffer, x.first_of(rank, threads))).collect_few()
            }
            None => {
                let next = self.next_tile.get(tile).into_iter().flatten();
                next.map(|(buffer, bytes)| at(*buffer, bytes.clone())).collect_few()
            }
        }
    }
}
