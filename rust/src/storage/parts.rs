//! An op whose parts, each a few launches, run on different threads.
#![allow(unsafe_code)]

use super::launch::{Uses, while_locked};
use super::{Allocation, Array, Storage};
use crate::base::{Device, Result};
use crate::cpu::for_each_large;

/// What is done for one part, given its number and arrays that show the inputs and the outputs.
pub type Part<'a> = dyn Fn(usize, &[Array], &[Array]) -> Result<()> + Sync + 'a;

/// Runs `count` parts in any order.
///
/// # Safety
/// No part may write an input or an element that another uses, or let its arrays outlive it.
pub unsafe fn launch_parts(
    op: &str,
    [inputs, outputs]: [&[Array]; 2],
    count: usize,
    part: &Part,
) -> Result<()> {
    if count == 1 || inputs[0].device != Device::Cpu {
        return (0..count).try_for_each(|index| part(index, inputs, outputs));
    }
    let reads = inputs.iter().map(|array| (array, false));
    let uses: Uses = reads.chain(outputs.iter().map(|array| (array, true))).collect();
    let unlocked = |arrays: &[Array]| arrays.iter().map(with_own_lock).collect::<Result<Vec<_>>>();
    while_locked(op, &uses, || {
        for_each_large(count, &|index| part(index, &unlocked(inputs)?, &unlocked(outputs)?))
    })
}

/// For an array whose storage is locked meanwhile.
fn with_own_lock(array: &Array) -> Result<Array> {
    let storage = array.storage();
    let memory = Allocation::Borrowed { address: storage.address() as usize, _arena: None };
    let storage = Storage::on_host(memory, storage.bytes)?;
    Ok(Array::new(storage, array.layout.clone(), array.dtype))
}
