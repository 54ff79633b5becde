//! Reshapes, which may cut each frame into several, or join several into one.

use num_integer::gcd;

use super::{Builder, needs_all};
use crate::base::{Dims, Layout, Result};
use crate::ops::Reshape;
use crate::program::stream::signal::{Port, Work};
use crate::program::stream::timing::Timing;

impl Builder<'_> {
    /// `shape` is the result's for the example.
    pub fn reshape(&mut self, port: &Port, op: &Reshape, shape: &Dims) -> Result<Port> {
        let mut open = vec![];
        for (axis, size) in op.sizes.iter().enumerate() {
            open.extend(self.as_in_example(size)?.is_none().then_some(axis));
        }
        let rest = op.sizes.iter().position(|size| size.value() == (-1).into());
        let ((&[axis], _) | (&[], Some(axis))) = (&open[..], rest) else {
            return Err(needs_all("reshape"));
        };
        let around = |shape: &[usize], axis: usize| -> [usize; 2] {
            [&shape[..axis], &shape[axis + 1..]].map(|sizes| sizes.iter().product())
        };
        let time = port.axis.expect("it runs along time");
        let ([outer, old], [new_outer, new]) = (around(port.shape(), time), around(shape, axis));
        if outer != new_outer || outer * old * new == 0 {
            return Err(needs_all("reshape"));
        }
        let (joined, parts) = (new / gcd(old, new), old / gcd(old, new));
        let (mut result, mut frame) = (port.clone(), shape.clone());
        frame[axis] = 1;
        if joined > 1 {
            let reason = "a reshape needs a whole number of frames";
            self.require(Self::length(port).modulo(joined).equals(0), reason)?;
            let mut order = Layout::row_major(port.rank() + 1);
            order[time + 1..].rotate_right(1);
            result = self.unfold(port, [joined, joined, 1], &order)?;
            result.layout = result.layout.permute(&order);
        }
        if parts > 1 {
            let cut = self.reshaped(&result, &[outer, parts, new])?;
            let cut = cut.with_layout(cut.layout.permute(&[1, 0, 2]));
            let cut = self.reshaped(&cut, &[&[parts], &frame[..]].concat())?;
            result = self.unpack(&cut)?;
        }
        let result = Port { axis: Some(axis), ..self.reshaped(&result, &frame)? };
        // Beside a size of -1, nothing else ties the formula to the length.
        if rest.is_some_and(|rest| rest != axis) {
            let reason = "a reshape gives time a size that is not its length";
            self.require(op.sizes[axis].equals(Self::length(&result)), reason)?;
        }
        Ok(result)
    }

    /// The windows of so many frames, with this stride and dilation, along a new last axis.
    pub fn unfold(
        &mut self,
        port: &Port,
        [taps, stride, dilation]: [usize; 3],
        order: &[usize],
    ) -> Result<Port> {
        let mut windows = port.layout.clone();
        windows.shape.push(taps);
        windows
            .strides
            .push(dilation * self.signals[port.running().expect("it runs along time")].size);
        let layout = Layout::dense(&windows.shape, order)?;
        let work = Work::Pick(self.copy(&port.with_layout(windows), &layout, port.dtype)?);
        let span = (taps.saturating_sub(1) * dilation + 1) as i64;
        let timing = Timing::Window { span, stride: stride as i64, padding: [0; 2] };
        self.add(timing, work, (layout, port.dtype, port.axis))
    }

    /// Makes a frame of each slice along the first axis. The time axis stays as the port names it.
    pub fn unpack(&mut self, parts: &Port) -> Result<Port> {
        let (part, count) = (parts.layout.without(&[0]), parts.shape()[0] as i64);
        let layout = Layout::dense(&part.shape, &part.order())?;
        let mut frames = layout.unsqueeze(0);
        (frames.shape[0], frames.strides[0]) = (parts.shape()[0], layout.numel());
        let work = Work::Unpack(self.copy(parts, &frames, parts.dtype)?, count);
        let timing = Timing::Spread { span: count, stride: count, crop: [0; 2] };
        self.add(timing, work, (layout, parts.dtype, parts.axis))
    }
}
