//! Recurrent layers. Each step is a product with weights that were packed once, and a cell.
#![allow(unsafe_code)]

mod backward;
mod cells;
mod forward;
mod matrix;
mod one_row;
mod panels;
mod sharing;

pub(super) use cells::{Cells, Forward, GateMath};
pub(super) use matrix::Matrix;
