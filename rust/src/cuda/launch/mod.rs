//! The host side of each file in `cuda/`: its arguments, its macros and its grid.

pub mod blend;
pub mod conv;
mod depthwise;
mod fold;
pub mod group_norm;
mod hopper;
pub mod index;
pub mod local;
mod long_filter;
pub mod map;
pub mod matmul;
pub mod norm;
pub mod optim;
pub mod order;
pub mod pool;
mod product;
pub mod random;
pub mod reduce;
pub mod response_norm;
mod small_groups;
pub mod softmax;
mod transpose;
pub mod upload;

pub use conv::{set_tf32, tf32};
pub use hopper::force_tile;
