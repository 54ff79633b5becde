//! Frozen models and streams without Python.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use faltung::{DType, Device, ErrorKind, Frozen, Result, Tensor};

/// Gated causal layers, a strided and a transposed convolution, from `(N, 1, L)` to the same shape.
const MODEL: &[u8] = include_bytes!("deploy/gated_v1.safetensors");

/// Depthwise convolutions of 3 and 31 taps, a max pool and an average pool, from `(N, 1, L)`.
const SEPARABLE: &[u8] = include_bytes!("deploy/separable_v1.safetensors");

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

// SAFETY: it only counts, and leaves the work to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, address: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(address, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn allocations(body: impl FnOnce() -> Result<Vec<Tensor>>) -> Result<usize> {
    let before = ALLOCATIONS.get();
    body().map(|_| ALLOCATIONS.get() - before)
}

fn wave(len: i64) -> Result<Tensor> {
    Tensor::arange(0, len, 1, DType::F32, Device::Cpu)?.sin()?.reshape(&[1, 1, -1])
}

#[test]
fn a_file_runs_whole_and_in_chunks() -> Result<()> {
    let (model, signal) = (Frozen::from_bytes(MODEL, Device::Cpu)?, wave(100)?);
    let mut stream = model.stream(2)?;
    let mut parts = vec![];
    for chunk in signal.split(&[1, 30, 69], 2)? {
        parts.extend(stream.push(&chunk)?);
    }
    parts.extend(stream.flush()?);
    let whole = model.run(&[signal])?.remove(0);
    assert_eq!(whole.shape()[..], [1, 1, 100]);
    assert!(Tensor::cat(&parts, 2)?.sub(&whole)?.abs()?.amax(&[], false)?.item()?.to_f64() < 1e-5);
    Ok(())
}

#[test]
fn a_chunk_allocates_only_its_result() -> Result<()> {
    faltung::set_num_threads(1)?;
    for model in [MODEL, SEPARABLE] {
        let (mut stream, chunk) = (Frozen::from_bytes(model, Device::Cpu)?.stream(2)?, wave(64)?);
        for _ in 0..10 {
            stream.push(&chunk)?;
        }
        let for_a_result = allocations(|| Ok(vec![chunk.duplicate()?]))?;
        for _ in 0..100 {
            assert_eq!(allocations(|| stream.push(&chunk))?, for_a_result);
        }
    }
    Ok(())
}

#[test]
fn a_file_that_is_cut_short_is_an_error() {
    for len in [0, 7, 100, MODEL.len() - 1] {
        let error = Frozen::from_bytes(&MODEL[..len], Device::Cpu).err();
        assert_eq!(error.map(|error| error.kind()), Some(ErrorKind::Value));
    }
}
