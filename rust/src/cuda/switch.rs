//! The switch for what is off until it has been proven on a GPU.

use std::env;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

static EXPERIMENTAL: LazyLock<AtomicBool> = LazyLock::new(|| {
    env::var_os("FALTUNG_CUDA_EXPERIMENTAL").is_some_and(|value| value == "1").into()
});

/// Whether the specialised convolutions are used, and `fit` launches its steps as CUDA graphs.
#[doc(hidden)]
pub fn experimental() -> bool {
    EXPERIMENTAL.load(Relaxed)
}

#[doc(hidden)]
pub fn set_experimental(enabled: bool) {
    EXPERIMENTAL.store(enabled, Relaxed);
}
