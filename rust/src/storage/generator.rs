//! The keys of random kernels. A step that is being captured is told of each draw.

use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, LazyLock};

use crate::base::{Device, RandomKey, Result};
use crate::cuda::capture::{self, KeySource};

/// A source of random numbers. Its whole state is a seed and a count of the ops since.
pub struct Generator(KeySource);

impl Generator {
    /// A generator at the start of a seed's sequence.
    pub fn new(seed: u64) -> Self {
        Self(Arc::new(RandomKey { seed, stream: 0 }.into()))
    }

    /// The generator that dropout uses. Each process seeds it differently.
    pub fn global() -> &'static Self {
        static GLOBAL: LazyLock<Generator> =
            LazyLock::new(|| Generator::new(RandomState::new().hash_one(0) >> 1));
        &GLOBAL
    }

    /// Goes back to the start of a seed's sequence.
    pub fn seed(&self, seed: u64) {
        self.set_state((seed, 0));
    }

    /// The seed, and the number of ops that have drawn from it.
    pub fn state(&self) -> (u64, u64) {
        _ = capture::forbid("reads the state of a random generator");
        let key = self.0.lock();
        (key.seed, key.stream)
    }

    /// Continues from an earlier [`state`](Self::state).
    pub fn set_state(&self, (seed, stream): (u64, u64)) {
        _ = capture::forbid("seeds a random generator");
        *self.0.lock() = RandomKey { seed, stream };
    }

    pub(crate) fn next_key(&self, device: Device) -> Result<RandomKey> {
        let key = self.0.lock().advance();
        capture::note_draw(&self.0, key, device).map(|()| key)
    }
}
