//! Where time is in the result of an op that keeps frames apart.

use super::{Argument, optional, ports};
use crate::backend::Transform;
use crate::ops::Op;
use crate::program::stream::signal::Port;

/// `None` if the op mixes frames. Some operand must run along time.
pub fn time_axis(op: &Op, operands: &[Argument]) -> Option<usize> {
    let first = ports(operands).find(|port| port.axis.is_some())?;
    let (time, rank) = (first.axis?, first.rank());
    let only_first = ports(operands).skip(1).all(|port| port.axis.is_none());
    let all_alike = ports(operands).all(|port| port.axis == Some(time));
    let keep_if = |holds: bool| holds.then_some(time);
    let across = |axis: isize| keep_if(axis != time as isize && all_alike);
    match op {
        Op::Pointwise(_) => broadcast(&ports(operands).cloned().collect::<Vec<_>>()),
        Op::Cast(_) => Some(time),
        Op::Expand(op) => (time + op.sizes.len()).checked_sub(rank),
        Op::Permute(op) => op.axes.iter().position(|&axis| axis == time as isize),
        Op::Reduce(op) => {
            let dropped = op.axes.iter().filter(|&&axis| !op.keep && axis < time as isize).count();
            (!op.axes.is_empty() && !op.axes.contains(&(time as isize))).then(|| time - dropped)
        }
        Op::Select(op) => across(op.axis).map(|time| time - usize::from(op.axis < time as isize)),
        Op::Slice(op) => across(op.axis),
        Op::Overwrite(op) => {
            let (whole, part) = (optional(operands, 0)?, optional(operands, 1)?);
            let aligned = broadcast(&[whole.clone(), part.clone()]);
            aligned.filter(|&axis| whole.axis == Some(axis) && op.0.axis != axis as isize)
        }
        Op::Softmax(op) => across(op.axis),
        Op::Fourier(op) => keep_if(time + 1 < rank && all_alike)
            .map(|time| time + usize::from(op.transform != Transform::ToReal)),
        Op::Cumsum(op) => across(op.axis),
        Op::Argsort(op) => across(op.axis),
        Op::Unfold(op) => across(op.axis),
        Op::Cat(op) => across(op.axis),
        Op::Gather(op) => across(op.axis),
        Op::Scatter(op) => across(op.axis),
        Op::IndexSelect(op) if only_first => keep_if(op.0.axis != time as isize),
        Op::IndexSelect(op) => optional(operands, 0)?.axis.is_none().then_some(op.0.axis as usize),
        Op::GridSample(_) => match [0, 1].map(|input| optional(operands, input)?.axis) {
            [Some(0), Some(0)] | [Some(1), None] => Some(time),
            [None, Some(1..)] => (time + 1 < rank).then_some(time + 1),
            _ => None,
        },
        Op::BatchNorm(_) => keep_if(only_first && time != 1 && optional(operands, 3).is_some()),
        Op::GroupNorm(_) => keep_if(only_first && time == 0),
        Op::LayerNorm(op) => keep_if(only_first && time + op.axes? < rank),
        Op::Linear(_) => keep_if(only_first && time + 1 < rank),
        Op::Matmul(_) => product(optional(operands, 0)?, optional(operands, 1)?),
        Op::Sweep(_) => {
            let has_frames = |state: &Port| state.axis == Some(0);
            let (states, weights) = operands.get(1..)?.split_at_checked(2)?;
            let is_fixed = ports(weights).all(|weight| weight.axis.is_none());
            keep_if(time == 1 && rank == 3 && ports(states).all(has_frames) && is_fixed)
        }
        _ => None,
    }
}

/// Axes are matched from the end, and what has no time must have size 1 there.
fn broadcast(ports: &[Port]) -> Option<usize> {
    let from_end = ports.iter().find_map(|port| Some(port.rank() - port.axis?))?;
    let fits = |port: &Port| match (port.axis, port.rank().checked_sub(from_end)) {
        (None, axis) => axis.is_none_or(|axis| port.shape()[axis] == 1),
        (own, axis) => own == axis,
    };
    ports.iter().all(fits).then(|| ports.iter().map(Port::rank).max().unwrap_or(0) - from_end)
}

/// The operands of a matrix product as two that broadcast to `(.., rows, inner, columns)`.
pub fn as_factors(left: &Port, right: &Port) -> [Port; 2] {
    let unsqueezed = |port: &Port, at: usize| Port {
        axis: port.axis.map(|axis| axis + usize::from(axis >= at)),
        ..port.with_layout(port.layout.unsqueeze(at))
    };
    let left = if left.rank() == 1 { unsqueezed(left, 0) } else { left.clone() };
    let right = if right.rank() == 1 { unsqueezed(right, 1) } else { right.clone() };
    [unsqueezed(&left, left.rank()), unsqueezed(&right, right.rank() - 2)]
}

fn product(left: &Port, right: &Port) -> Option<usize> {
    let factors = as_factors(left, right);
    let (axis, rank) = (broadcast(&factors)?, factors[0].rank().max(factors[1].rank()));
    // The size 1 of a factor's own time axis does not broadcast to the other's rows or columns.
    let is_outer = left.axis.is_some() && right.axis.is_some() && axis + 3 >= rank;
    match rank - axis {
        _ if is_outer => None,
        1 => Some(axis - 1 - usize::from(left.rank() == 1)),
        2 => None,
        _ => Some(axis),
    }
}
