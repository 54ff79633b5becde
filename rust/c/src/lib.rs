//! The C library. The comments on its public items become those of `include/faltung.h`.
#![allow(unsafe_code)]
// Every function has the same contract: a pointer is null, or valid for what it is said to hold.
#![allow(clippy::missing_safety_doc)]

mod model;
mod status;
mod stream;
mod tensor;
