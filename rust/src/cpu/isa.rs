//! Which instruction set the kernels use, chosen at run time.

use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use super::number::Number;
use crate::base::{DType, Result, bail};

/// An instruction set that the kernels are compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Isa {
    /// x86-64 with AVX-512 F, BW, DQ and VL.
    Avx512,
    /// x86-64 with AVX2 and FMA.
    Avx2,
    /// 64-bit Arm.
    Neon,
    /// Plain Rust, for any processor.
    Portable,
    /// Plain Rust with the 16-lane tiles of AVX-512, so that those can be tested anywhere.
    Portable16,
}

/// The position in `Isa::ALL` of the set in use; out of range until one is chosen.
static CURRENT: AtomicU8 = AtomicU8::new(u8::MAX);

impl Isa {
    /// Fastest first.
    const ALL: [Self; 5] = [Self::Avx512, Self::Avx2, Self::Neon, Self::Portable, Self::Portable16];

    /// The name that `FALTUNG_ISA` takes.
    pub fn name(self) -> &'static str {
        match self {
            Self::Avx512 => "avx512",
            Self::Avx2 => "avx2",
            Self::Neon => "neon",
            Self::Portable => "portable",
            Self::Portable16 => "portable16",
        }
    }

    /// Those that this processor can run, fastest first.
    pub fn available() -> impl Iterator<Item = Self> {
        Self::ALL.into_iter().filter(|isa| isa.is_available())
    }

    fn is_available(self) -> bool {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => {
                Self::Avx2.is_available()
                    && is_x86_feature_detected!("avx512f")
                    && is_x86_feature_detected!("avx512bw")
                    && is_x86_feature_detected!("avx512dq")
                    && is_x86_feature_detected!("avx512vl")
            }
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma"),
            Self::Neon => cfg!(target_arch = "aarch64"),
            other => matches!(other, Self::Portable | Self::Portable16),
        }
    }

    /// The set in use, which is always available: the fastest, unless another was selected.
    #[inline]
    pub fn current() -> Self {
        Self::ALL.get(usize::from(CURRENT.load(Relaxed))).copied().unwrap_or_else(|| {
            let fastest = Self::available().next().unwrap_or(Self::Portable);
            CURRENT.store(fastest as u8, Relaxed);
            fastest
        })
    }

    /// Makes the whole process use the set of this name.
    pub fn select(name: &str) -> Result<()> {
        let Some(isa) = Self::available().find(|isa| isa.name().eq_ignore_ascii_case(name)) else {
            let names: Vec<_> = Self::available().map(Self::name).collect();
            bail!(Value, "this processor has no instruction set '{name}'; use one of {names:?}");
        };
        CURRENT.store(isa as u8, Relaxed);
        Ok(())
    }
}

/// Calls a closure compiled for one of the wide instruction sets of x86-64, if its condition holds.
///
/// The functions are defined on the spot, so that a profiler shows them under the kernel's name.
macro_rules! compiled_if {
    (avx512: $avx512:expr, avx2: $avx2:expr, $body:expr) => {{
        #[cfg_attr(
            target_arch = "x86_64",
            target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx2,fma")
        )]
        unsafe fn avx512<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        #[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,fma"))]
        unsafe fn avx2<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        let body = $body;
        if $avx512 {
            avx512(body)
        } else if $avx2 {
            avx2(body)
        } else {
            body()
        }
    }};
}

/// Runs a block compiled for the current instruction set, so that its plain loops become vector
/// code. All that it calls must be `#[inline(always)]`. Of the element types, only float32 is worth
/// compiling several times.
macro_rules! vectorize {
    ($T:ty, move $body:block) => {
        $crate::cpu::isa::vectorize!(@ $T, $crate::cpu::isa::once(#[inline(always)] move || $body))
    };
    ($T:ty, $body:block) => {
        $crate::cpu::isa::vectorize!(@ $T, $crate::cpu::isa::once(#[inline(always)] || $body))
    };
    (@ $T:ty, $closure:expr) => {{
        use $crate::cpu::isa::{Isa, compiled_if, has_wide_kernels};
        let body = $closure;
        if const { has_wide_kernels::<$T>() } {
            let isa = Isa::current();
            #[allow(unsafe_code)]
            // SAFETY: the current set is always one that the processor has.
            unsafe { compiled_if!(avx512: isa == Isa::Avx512, avx2: isa == Isa::Avx2, body) }
        } else {
            body()
        }
    }};
}

pub(super) use {compiled_if, vectorize};

/// Lets a closure carry an attribute.
#[inline(always)]
pub fn once<R>(body: impl FnOnce() -> R) -> impl FnOnce() -> R {
    body
}

pub const fn has_wide_kernels<T: Number>() -> bool {
    cfg!(target_arch = "x86_64") && matches!(T::DTYPE, DType::F32)
}
