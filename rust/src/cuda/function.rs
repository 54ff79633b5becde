//! A kernel that the driver has loaded or soon will, and one launch of it.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::OnceLock;

use cudarc::driver::sys;

use super::driver::Context;
use super::switch::experimental;
use crate::base::{RandomKey, Result};

/// The parts of a kernel's argument that are not plain numbers or addresses.
#[derive(Clone, Copy)]
pub struct ArgsLayout {
    /// How many bytes at its start only the driver understands.
    pub opaque_bytes: usize,
    /// Where it has the seed of a `RandomKey`, and after that the stream.
    pub key_offset: Option<usize>,
}

impl ArgsLayout {
    pub const PLAIN: Self = Self { opaque_bytes: 0, key_offset: None };

    pub const fn after_opaque(opaque_bytes: usize) -> Self {
        Self { opaque_bytes, ..Self::PLAIN }
    }
}

/// It lives as long as the process.
pub struct Function {
    pub name: &'static str,
    pub threads: u32,
    pub shared_bytes: u32,
    /// It waits by itself for the kernel ahead of it to end.
    pub awaits_turn: bool,
    pub layout: ArgsLayout,
    /// The driver's handle as a number, once the kernel has been compiled.
    pub handle: OnceLock<Result<usize>>,
}

impl Function {
    pub fn is_ready(&self) -> bool {
        self.handle.get().is_some()
    }

    /// Fails if it is already known not to compile.
    pub fn check(&self) -> Result<()> {
        self.handle.get().map_or(Ok(()), |handle| handle.clone().map(drop))
    }

    /// Whether it is launched while the kernel ahead of it still runs.
    pub fn starts_early(&self) -> bool {
        self.awaits_turn && experimental()
    }
}

/// `args` are the bytes of the kernel's one argument, whose size the compiler has checked. The
/// addresses in them are trusted, but a wrong one cannot reach the host.
pub struct Launch<Bytes = Box<[u8]>> {
    pub function: &'static Function,
    pub blocks: u32,
    pub args: Bytes,
}

impl Launch {
    pub fn key(&self) -> Option<RandomKey> {
        let (words, _) = self.args[self.function.layout.key_offset?..].as_chunks();
        let [seed, stream] = [words[0], words[1]].map(u64::from_ne_bytes);
        Some(RandomKey { seed, stream })
    }

    pub fn set_key(&mut self, RandomKey { seed, stream }: RandomKey) {
        let offset = self.function.layout.key_offset.expect("the kernel takes a key");
        let words = [seed, stream].map(u64::to_ne_bytes);
        self.args[offset..][..16].copy_from_slice(words.as_flattened());
    }
}

impl<Bytes: AsRef<[u8]>> Launch<Bytes> {
    pub fn to_owned(&self) -> Launch {
        Launch { function: self.function, blocks: self.blocks, args: self.args.as_ref().into() }
    }

    /// Waits for the compiler, and calls the driver with a description that holds for that call.
    pub fn describe(
        &self,
        context: &Context,
        call: impl FnOnce(&sys::CUDA_KERNEL_NODE_PARAMS) -> sys::CUresult,
    ) -> Result<()> {
        let Function { name, threads, shared_bytes, handle, .. } = self.function;
        let mut parameters = [self.args.as_ref().as_ptr().cast_mut().cast::<c_void>()];
        let description = sys::CUDA_KERNEL_NODE_PARAMS {
            func: handle.wait().clone()? as sys::CUfunction,
            gridDimX: self.blocks,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: *threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: *shared_bytes,
            kernelParams: parameters.as_mut_ptr(),
            extra: null_mut(),
            kern: null_mut(),
            ctx: null_mut(),
        };
        context.call(name, || call(&description))
    }

    pub fn start(&self, context: &Context) -> Result<()> {
        let mut early = sys::CUlaunchAttribute {
            id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            value: sys::CUlaunchAttributeValue { programmaticStreamSerializationAllowed: 1 },
        };
        self.describe(context, |kernel| {
            let config = sys::CUlaunchConfig {
                gridDimX: kernel.gridDimX,
                gridDimY: 1,
                gridDimZ: 1,
                blockDimX: kernel.blockDimX,
                blockDimY: 1,
                blockDimZ: 1,
                sharedMemBytes: kernel.sharedMemBytes,
                hStream: context.stream,
                attrs: &raw mut early,
                numAttrs: self.function.starts_early().into(),
            };
            // SAFETY: the description is whole, and the driver copies the argument before it returns.
            unsafe { sys::cuLaunchKernelEx(&config, kernel.func, kernel.kernelParams, null_mut()) }
        })
    }
}
