//! Pooling of channels-last images.
//!
//! Every kernel keeps a block of channels of a few pixels in registers. The gradients
//! gather from the windows that cover a pixel, so they need no zeroing and no two tasks collide.
#![allow(unsafe_code)]

mod average;
mod max;
mod sweep;
mod window;
