//! Philox4x32-10: random bits as a pure function of a counter, so that any thread of any device
//! can compute any element's draw.

/// Names the random bits of one op: `stream` counts the ops since seeding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RandomKey {
    /// What the generator was seeded with.
    pub seed: u64,
    /// How many random ops came before.
    pub stream: u64,
}

impl RandomKey {
    /// Gives the present key, and becomes the next.
    pub(crate) fn advance(&mut self) -> Self {
        std::mem::replace(self, Self { stream: self.stream.wrapping_add(1), ..*self })
    }
}

/// The four words of block number `block`.
#[inline(always)]
pub fn philox(key: RandomKey, block: u64) -> [u32; 4] {
    let halves = |value: u64| [value as u32, (value >> 32) as u32];
    let ([mut a, mut b], [mut c, mut d]) = (halves(block), halves(key.stream));
    let [mut key0, mut key1] = halves(key.seed);
    for _ in 0..10 {
        let [low0, high0] = halves(0xD251_1F53 * u64::from(a));
        let [low1, high1] = halves(0xCD9E_8D57 * u64::from(c));
        [a, b, c, d] = [high1 ^ b ^ key0, low1, high0 ^ d ^ key1, low0];
        (key0, key1) = (key0.wrapping_add(0x9E37_79B9), key1.wrapping_add(0xBB67_AE85));
    }
    [a, b, c, d]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gives_the_known_answers_of_random123() {
        let zeros = philox(RandomKey { seed: 0, stream: 0 }, 0);
        assert_eq!(zeros, [0x6627_e8d5, 0xe169_c58d, 0xbc57_ac4c, 0x9b00_dbd8]);
        let key = RandomKey { seed: 0x299f_31d0_a409_3822, stream: 0x0370_7344_1319_8a2e };
        let digits_of_pi = philox(key, 0x85a3_08d3_243f_6a88);
        assert_eq!(digits_of_pi, [0xd16c_fe09, 0x94fd_cceb, 0x5001_e420, 0x2412_6ea1]);
    }
}
