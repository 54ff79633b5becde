//! Recurrent layers.

use faltung::internal::{Arg, Cell, Sweep, apply_all};

use crate::args::{Int, bad_value};
use crate::autocast::Low;
use crate::call::functions;
use crate::tensor::T;

/// By PyTorch's name for each kind of network.
fn cell_of(mode: &str) -> faltung::Result<Cell> {
    match mode {
        "RNN_TANH" => Ok(Cell::RnnTanh),
        "RNN_RELU" => Ok(Cell::RnnRelu),
        "GRU" => Ok(Cell::Gru),
        "LSTM" => Ok(Cell::Lstm),
        other => Err(bad_value(format!("sweep: unknown mode '{other}'"))),
    }
}

functions! {
    fn sweep(
        mode: &str, reverse: bool, counts: Option<Vec<Int>>, given: Low, hidden: Low,
        cell: Option<Low>, weight: Low, bias: Option<Low>, projection: Option<Low>
    ) -> Vec<T> {
        let size = |count: Int| count.size(mode, "a batch size");
        let counts: Option<faltung::Result<Vec<_>>> = counts.map(|all| all.into_iter().map(size).collect());
        let mut op = Sweep::new(cell_of(mode)?, reverse, counts.transpose()?.as_deref())?;
        let inputs = [Some(given), Some(hidden), cell, Some(weight), bias, projection];
        let args = inputs.each_ref().map(|input| Arg::from(input.as_deref()));
        Ok(apply_all(&mut op, &args)?.into_iter().map(T).collect::<Vec<_>>())
    }
}
