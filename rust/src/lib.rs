//! Train and run 1-D and 2-D convolutional networks.
#![allow(dead_code, unused_imports, unused_macros)]

mod backend;
mod base;
mod cpu;
