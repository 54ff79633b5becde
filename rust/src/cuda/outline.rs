//! What a captured step launched, in a form that can be compared between two captures.

use super::arena::Arena;
use super::function::Launch;
use crate::base::RandomKey;

/// It holds no memory on the GPU.
#[derive(Default)]
pub struct Outline(Vec<Word>);

#[derive(Clone, Copy)]
struct Word {
    bits: u64,
    /// Where it points in the step's own memory, if it is an address. A number can look like one.
    place: Option<[u64; 2]>,
}

impl Outline {
    /// Whether both did the same work, whatever their own memory and random keys.
    pub fn matches(&self, other: &Self) -> bool {
        let agree =
            |(a, b): (&Word, &Word)| a.bits == b.bits || (a.place.is_some() && a.place == b.place);
        self.0.len() == other.0.len() && self.0.iter().zip(&other.0).all(agree)
    }

    pub(super) fn push(&mut self, bits: u64) {
        self.0.push(Word { bits, place: None });
    }

    /// `draw` is the number of the step's draw that gave the launch its random key.
    pub(super) fn push_launch(&mut self, launch: &Launch, draw: Option<usize>, arena: &Arena) {
        self.push(std::ptr::from_ref(launch.function).addr() as u64);
        self.push(launch.blocks.into());
        self.push(draw.map_or(u64::MAX, |draw| draw as u64));
        let mut launch = launch.to_owned();
        if draw.is_some() {
            launch.set_key(RandomKey { seed: 0, stream: 0 });
        }
        for chunk in launch.args[launch.function.layout.opaque_bytes..].chunks(8) {
            let mut bytes = [0; 8];
            bytes[..chunk.len()].copy_from_slice(chunk);
            let bits = u64::from_ne_bytes(bytes);
            self.0.push(Word { bits, place: arena.locate(bits) });
        }
    }
}
