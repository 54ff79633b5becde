//! Random fills and dropout, as `Distribution` and `dropout_threshold` define them.

use std::f64::consts::TAU;

use super::Cpu;
use super::host::{dense_mut, span, with_float};
use super::isa::vectorize;
use super::math;
use super::number::{Number, Real};
use super::threads::{self, GRAIN};
use crate::backend::{Distribution, View, ViewMut, dropout_threshold};
use crate::base::{DType, RandomKey, Result, philox};

/// The words that are drawn at a time.
const BATCH: usize = 512;

impl Cpu {
    /// Fills a dense output. An element's value depends on the key and its place in memory alone.
    pub fn random(
        &self,
        distribution: Distribution,
        key: RandomKey,
        output: ViewMut,
    ) -> Result<()> {
        match (distribution, output.dtype()) {
            (Distribution::Integer { low, high }, _) => {
                fill::<i64, 2>(key, output, |_, words, values| {
                    for (value, &pair) in values.iter_mut().zip(words.as_chunks().0) {
                        let above = (u128::from(join(pair)) * u128::from(high.abs_diff(low))) >> 64;
                        *value = low.wrapping_add(above as i64);
                    }
                });
            }
            (Distribution::Uniform { low, high }, DType::F32) => {
                fill::<f32, 1>(key, output, |_, words, values| {
                    vectorize!(f32, move {
                        for (value, &word) in values.iter_mut().zip(words) {
                            *value = between(low as f32, high as f32, fraction_24(word));
                        }
                    });
                });
            }
            (Distribution::Uniform { low, high }, _) => {
                fill::<f64, 2>(key, output, |_, words, values| {
                    for (value, &pair) in values.iter_mut().zip(words.as_chunks().0) {
                        *value = between(low, high, fraction_53(pair));
                    }
                });
            }
            (Distribution::Normal { mean, std }, DType::F32) => {
                fill::<f32, 1>(key, output, |_, words, values| {
                    normal_f32(mean as f32, std as f32, words, values);
                });
            }
            (Distribution::Normal { mean, std }, _) => {
                fill::<f64, 2>(key, output, |_, words, values| {
                    for (values, &[a, b, c, d]) in values.chunks_mut(2).zip(words.as_chunks().0) {
                        let radius = std * (-2.0 * (1.0 - fraction_53([a, b])).ln()).sqrt();
                        let (sin, cos) = (TAU * fraction_53([c, d])).sin_cos();
                        let pair = [mean + radius * cos, mean + radius * sin];
                        values.copy_from_slice(&pair[..values.len()]);
                    }
                });
            }
        }
        Ok(())
    }

    /// Multiplies elements by 0 with probability `p` in `(0, 1)`, and the rest by `1 / (1 - p)`.
    /// The views are dense and laid out alike; the mask depends on the key and the place in memory.
    pub fn dropout(&self, p: f64, key: RandomKey, input: View, output: ViewMut) -> Result<()> {
        with_float!(input.dtype(), T => {
            let (inputs, threshold) = (span::<T>(&input), dropout_threshold(p));
            let scale = T::from_f64(1.0 / (1.0 - p));
            fill::<T, 1>(key, output, |start, words, values| {
                vectorize!(T, move {
                    let pairs = values.iter_mut().zip(&inputs[start..]);
                    for ((value, &input), &word) in pairs.zip(words) {
                        *value = input * if word < threshold { 0.0 } else { scale };
                    }
                });
            });
        });
        Ok(())
    }
}

fn normal_f32(mean: f32, std: f32, words: &[u32], values: &mut [f32]) {
    let mut pairs = [[0.0; 2]; BATCH / 2];
    vectorize!(f32, {
        for (pair, &[a, b]) in pairs.iter_mut().zip(words.as_chunks().0) {
            let radius = std * (-2.0 * math::log(1.0 - fraction_24(a))).sqrt();
            let (sin, cos) = math::sin_cos_of_turns(fraction_24(b));
            *pair = [mean + radius * cos, mean + radius * sin];
        }
    });
    values.copy_from_slice(&pairs.as_flattened()[..values.len()]);
}

/// Calls `make(start, words, values)` on batches of the output, with `WORDS` words per element.
fn fill<T: Number, const WORDS: usize>(
    key: RandomKey,
    output: ViewMut,
    make: impl Fn(usize, &[u32], &mut [T]) + Sync,
) {
    const PER_TASK: usize = GRAIN / 4;
    threads::for_each_chunk(dense_mut::<T>(output), PER_TASK, |task, values| {
        let mut blocks = [[0; 4]; BATCH / 4];
        for (batch, values) in values.chunks_mut(BATCH / WORDS).enumerate() {
            let start = task * PER_TASK + batch * BATCH / WORDS;
            let blocks = &mut blocks[..(values.len() * WORDS).div_ceil(4)];
            draw(key, (start * WORDS / 4) as u64, blocks);
            make(start, blocks.as_flattened(), values);
        }
    });
}

#[inline(never)]
fn draw(key: RandomKey, first: u64, blocks: &mut [[u32; 4]]) {
    vectorize!(f32, move {
        for (index, block) in blocks.iter_mut().enumerate() {
            *block = philox(key, first + index as u64);
        }
    });
}

fn join([low, high]: [u32; 2]) -> u64 {
    u64::from(high) << 32 | u64::from(low)
}

#[inline(always)]
fn fraction_24(word: u32) -> f32 {
    (word >> 8) as f32 / (1 << 24) as f32
}

fn fraction_53(pair: [u32; 2]) -> f64 {
    (join(pair) >> 11) as f64 / (1u64 << 53) as f64
}

#[inline(always)]
fn between<T: Real>(low: T, high: T, fraction: T) -> T {
    let value = low + fraction * (high - low);
    if value < high { value } else { low }
}
