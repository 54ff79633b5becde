//! Copies that reverse one axis.

use super::Cpu;
use super::host::{dense_mut, span};
use super::number::{Number, with_size};
use super::threads::{self, GRAIN};
use crate::backend::{View, ViewMut};
use crate::base::Result;

impl Cpu {
    /// Both views are contiguous `(rows, length, run)`, of any one dtype. The runs of each row
    /// change their order.
    pub fn flip(&self, input: View, output: ViewMut) -> Result<()> {
        let [length, run] = [1, 2].map(|axis| input.shape()[axis]);
        with_size!(input.dtype(), T => flip_rows::<T>(span(&input), dense_mut(output), length, run));
        Ok(())
    }
}

fn flip_rows<T: Number>(from: &[T], to: &mut [T], length: usize, run: usize) {
    let per_task = GRAIN.div_ceil(run);
    threads::for_each_chunk(to, per_task * run, |task, mut to| {
        let (mut row, mut done) = (task * per_task / length, task * per_task % length);
        while !to.is_empty() {
            let len = to.len().min((length - done) * run);
            let end = ((row + 1) * length - done) * run;
            let (from, part) = (&from[end - len..end], to.split_off_mut(..len).expect("it fits"));
            match run {
                1 => reverse(from, part),
                // The pixels of a colour image.
                3 => reverse::<[T; 3]>(from.as_chunks().0, part.as_chunks_mut().0),
                _ => (part.chunks_exact_mut(run).zip(from.rchunks_exact(run)))
                    .for_each(|(to, from)| to.copy_from_slice(from)),
            }
            (row, done) = (row + 1, 0);
        }
    });
}

fn reverse<T: Copy>(from: &[T], to: &mut [T]) {
    to.iter_mut().zip(from.iter().rev()).for_each(|(to, from)| *to = *from);
}
