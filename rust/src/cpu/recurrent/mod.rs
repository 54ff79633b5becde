//! Recurrent layers. Each step is a product with weights that were packed once, and a cell.
#![allow(unsafe_code)]

mod backward;
mod cells;
mod few_rows;
mod forward;
mod matrix;
mod panels;
mod sharing;

pub(super) use cells::{Cells, Forward, GateMath};
pub(super) use matrix::Matrix;
