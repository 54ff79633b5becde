//! Kernels: the sources in `cuda/`, compiled on first use.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::ffi::CString;
use std::fmt::{Display, Write};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{LazyLock, OnceLock};

use cudarc::driver::sys;
use parking_lot::RwLock;
use xxhash_rust::xxh3::xxh3_128;

use super::cache::Cache;
use super::compilers;
use super::driver::{Context, Properties};
use super::function::{ArgsLayout, Function, Launch};
use super::nvrtc::{Nvrtc, Target};
use crate::base::{DType, Result, ensure};

macro_rules! embed {
    ($($name:literal),* $(,)?) => {
        &[$(($name, include_str!(concat!("../../../cuda/", $name)))),*]
    };
}

const FILES: &[(&str, &str)] = embed![
    "blend.cu",
    "channels.cuh",
    "column_sums.cu",
    "common.cuh",
    "conv.cu",
    "depthwise.cu",
    "fold.cuh",
    "formulas.cuh",
    "group_affine.cu",
    "group_norm.cu",
    "hopper.cuh",
    "hopper_gather.cu",
    "hopper_matmul.cu",
    "hopper_target.cuh",
    "hopper_weight_grad.cu",
    "hopper_windows.cuh",
    "index.cu",
    "layer_norm.cu",
    "local.cu",
    "long_filter.cu",
    "map.cu",
    "matmul.cu",
    "norm.cu",
    "optim.cu",
    "order.cu",
    "pool.cu",
    "product.cuh",
    "random.cu",
    "reduce.cu",
    "response_norm.cu",
    "rows.cuh",
    "small_groups.cu",
    "softmax.cu",
    "target.cuh",
    "tensor_core.cuh",
    "thin.cu",
    "tiled.cuh",
    "transpose.cu",
];

static FILES_HASH: LazyLock<u128> = LazyLock::new(|| xxh3_128(format!("{FILES:?}").as_bytes()));

/// The threads of a block, unless a kernel says otherwise.
pub const THREADS: usize = 256;

static IN_BACKGROUND: AtomicBool = AtomicBool::new(false);

/// Lets kernels compile in parallel, while the ops that need them wait in a backlog. The process
/// must then call [`finish_compiling`](super::finish_compiling) before it exits, since that
/// destroys NVRTC's globals.
#[doc(hidden)]
pub fn compile_in_background() {
    IN_BACKGROUND.store(true, Relaxed);
}

/// The one argument of a kernel: a `repr(C)` struct of numbers and device addresses, without
/// padding. The emulator checks that.
pub trait KernelArgs {
    /// The file in `cuda/` that has the same struct, and its name there.
    const DECLARED: (&str, &str);
    const LAYOUT: ArgsLayout = ArgsLayout::PLAIN;
}

/// Implements `KernelArgs` for a struct that has the same name in the file.
macro_rules! declared_in {
    ($file:literal: $($name:ident),+) => {$(
        impl $crate::cuda::jit::KernelArgs for $name {
            const DECLARED: (&str, &str) = ($file, stringify!($name));
        }
    )+};
}

pub(super) use declared_in;

/// A function of a file in `cuda/`, with values for the file's macros. Each distinct one is a
/// compilation, so they must not depend on a batch size or a length.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Kernel {
    function: &'static str,
    defines: String,
    threads: usize,
    shared_bytes: usize,
}

impl Kernel {
    pub fn new(function: &'static str) -> Self {
        Self { function, defines: String::with_capacity(256), threads: THREADS, shared_bytes: 0 }
    }

    pub fn define(mut self, name: &str, value: impl Display) -> Self {
        _ = writeln!(self.defines, "#define {name} {value}");
        self
    }

    /// Defines `T`, and whether it is an `INTEGER`.
    pub fn of(self, dtype: DType) -> Self {
        self.define("T", c_type(dtype)).define("INTEGER", !dtype.is_float())
    }

    /// Defines the type that is `STORED` in memory, and as `T` the one that it is computed in.
    pub fn storing(self, dtype: DType) -> Self {
        self.of(dtype.widened()).define("STORED", c_type(dtype))
    }

    pub fn threads(self, threads: usize) -> Self {
        Self { threads, ..self }
    }

    /// Limits the registers, so that this many blocks fit on a multiprocessor.
    pub fn resident(self, blocks: usize) -> Self {
        self.define("BLOCKS", blocks)
    }

    pub fn shared_bytes(self, shared_bytes: usize) -> Self {
        Self { shared_bytes, ..self }
    }

    /// How many blocks give each item a thread.
    pub fn blocks_for(&self, items: usize) -> usize {
        items.div_ceil(self.threads)
    }

    fn source(&self, (file, args): (&str, &str), args_size: usize) -> String {
        let Self { function, defines, threads, .. } = self;
        format!(
            "{defines}#define THREADS {threads}\n\
             #include \"{file}\"\n\
             static_assert(sizeof({args}) == {args_size}, \"the host has another struct\");\n\
             KERNEL(faltung_{function}, {function}, {args})\n"
        )
    }
}

pub fn c_type(dtype: DType) -> &'static str {
    match dtype {
        DType::Bool => "Truth",
        DType::U8 => "u8",
        DType::I8 => "i8",
        DType::I16 => "short",
        DType::I32 => "int",
        DType::I64 => "i64",
        DType::F16 => "f16",
        DType::BF16 => "bf16",
        DType::F32 => "float",
        DType::F64 => "double",
    }
}

/// The kernels that one context has loaded.
pub struct Jit {
    context: &'static Context,
    nvrtc: &'static Nvrtc,
    target: Target,
    options: Vec<String>,
    /// Any message of the compiler is an error, of the op that needs the kernel.
    strict: bool,
    cache: Cache,
    functions: RwLock<HashMap<Kernel, &'static Function>>,
}

impl Jit {
    pub fn new(context: &'static Context, device: &Properties) -> Result<Self> {
        let nvrtc = Nvrtc::get()?;
        let target = nvrtc.target(device.capability)?;
        // Unless a kernel asks for a fused product, it rounds as the CPU does. Kernels share
        // files, so some of a file always goes unused (177).
        let mut options =
            vec!["-std=c++17", "-default-device", "-fmad=false", "-diag-suppress=177"];
        let strict = std::env::var_os("FALTUNG_CUDA_STRICT").is_some_and(|value| value == "1");
        if strict {
            options.extend(["-Xptxas=--warn-on-spills"]);
            // A hit in NVRTC's own cache has an empty log.
            options.extend((nvrtc.version >= (12, 9)).then_some("-no-cache"));
        }
        let options = options.into_iter().map(String::from).chain([target.option()]).collect();
        let cache = Cache::from_environment();
        Ok(Self { context, nvrtc, target, options, strict, cache, functions: RwLock::default() })
    }

    /// Describes a launch. Its kernel may still be compiling.
    pub fn prepare<'a, A: KernelArgs>(
        &'static self,
        kernel: &Kernel,
        blocks: usize,
        args: &'a A,
    ) -> Result<Launch<&'a [u8]>> {
        let name = kernel.function;
        ensure!(blocks < 1 << 31, Unsupported, "{name}: the tensors are too large for the GPU");
        let known = self.functions.read().get(kernel).copied();
        let function =
            known.unwrap_or_else(|| self.add(kernel, A::DECLARED, size_of::<A>(), A::LAYOUT));
        // SAFETY: arguments have no padding, so all their bytes are initialised.
        let args = unsafe { std::slice::from_raw_parts((&raw const *args).cast(), size_of::<A>()) };
        Ok(Launch { function, blocks: blocks as u32, args })
    }

    pub fn finish_compiling(&self) {
        let functions: Vec<_> = self.functions.read().values().copied().collect();
        functions.iter().for_each(|function| _ = function.handle.wait());
    }

    #[cold]
    fn add(
        &'static self,
        kernel: &Kernel,
        args: (&str, &str),
        size: usize,
        layout: ArgsLayout,
    ) -> &'static Function {
        let mut functions = self.functions.write();
        if let Some(function) = functions.get(kernel) {
            return function;
        }
        let function = &*Box::leak(Box::new(Function {
            name: kernel.function,
            threads: kernel.threads as u32,
            shared_bytes: kernel.shared_bytes as u32,
            awaits_turn: self.target.architecture() >= 90,
            layout,
            handle: OnceLock::new(),
        }));
        functions.insert(kernel.clone(), function);
        drop(functions);
        let source = kernel.source(args, size);
        let recipe =
            format!("{:?} {:?} {}\n{source}", self.nvrtc.version, self.options, *FILES_HASH);
        let at_once = self.strict || !IN_BACKGROUND.load(Relaxed) || self.cache.has(&recipe);
        let load = move || _ = function.handle.set(self.load(function, &recipe, &source));
        if at_once {
            load()
        } else {
            compilers::spawn(load)
        }
        function
    }

    fn load(&self, kernel: &Function, recipe: &str, source: &str) -> Result<usize> {
        let image = self.cache.get_or_build(recipe, || {
            let compile = || self.nvrtc.compile(source, FILES, &self.options, &self.target);
            let (image, log) = compilers::announcing(compile)?;
            ensure!(!self.strict || log.is_empty(), Device, "NVRTC warns about\n{source}\n{log}");
            Ok(image)
        })?;
        let name = CString::new(format!("faltung_{}", kernel.name)).expect("no zero bytes");
        let (doing, mut module, mut function) = ("loading a kernel", null_mut(), null_mut());
        let limit = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        // SAFETY: the image is whole and NVRTC's, and the module is never unloaded.
        unsafe {
            self.context
                .call(doing, || sys::cuModuleLoadData(&mut module, image.as_ptr().cast()))?;
            self.context
                .call(doing, || sys::cuModuleGetFunction(&mut function, module, name.as_ptr()))?;
            if kernel.shared_bytes > 0 {
                let bytes = kernel.shared_bytes as i32;
                self.context.call(doing, || sys::cuFuncSetAttribute(function, limit, bytes))?;
            }
        }
        Ok(function as usize)
    }
}
