//! Pooling of channels-last images.
//!
//! Every kernel computes one pixel at a time, a block of channels in registers. The gradients
//! gather from the windows that cover a pixel, so they need no zeroing and no two tasks collide.

mod average;
mod max;
mod sweep;
mod window;
