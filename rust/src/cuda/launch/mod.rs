//! The host side of each file in `cuda/`: its arguments, its macros and its grid.
//!
//! A method of `Gpu` here keeps the contract of the CPU's method of the same name.

mod blend;
mod chain;
mod channels;
mod conv;
mod depthwise;
mod fold;
mod group_norm;
mod hopper;
mod implicit_conv;
mod index;
mod layer_norm;
mod local;
mod long_filter;
mod map;
mod matmul;
mod norm;
mod optim;
mod order;
mod pool;
mod product;
mod random;
mod reduce;
mod response_norm;
mod rows;
mod small_groups;
mod softmax;
mod transpose;
mod upload;

pub use conv::{set_tf32, tf32};
pub use hopper::force_tile;
