//! What depends on the input's length is judged by trying it: on a run of long inputs, on both sides
//! of each hop, and on one input that is longer by far.

use std::collections::BTreeMap;
use std::ops::Range;

use num_integer::gcd;

use super::{Builder, needs_all};
use crate::base::{Result, ensure};
use crate::graph::Guard;
use crate::program::stream::bounds::LONG;
use crate::program::stream::signal::{Port, Signal};
use crate::program::stream::timing::whole;
use crate::tensor::Size;

const RUN: i64 = 4096;
const ENDLESS: i64 = 1 << 36;

pub struct Trials {
    /// For some numbers of ticks, the length of every signal.
    lengths: BTreeMap<i64, Vec<i64>>,
    /// The ticks of the example.
    pub example: i64,
    /// That of the signals so far, up to `LONG`.
    pub period: i64,
}

impl Default for Trials {
    fn default() -> Self {
        let lengths = (LONG..LONG + RUN).chain([ENDLESS]).map(|ticks| (ticks, vec![])).collect();
        Self { lengths, example: 1, period: 1 }
    }
}

/// Where a count that only grows or only falls first differs from its start, or else the end.
fn first_change(ticks: Range<i64>, count: impl Fn(i64) -> Result<i64>) -> Result<i64> {
    let (first, mut low, mut high) = (count(ticks.start)?, ticks.start, ticks.end);
    while high - low > 1 {
        let middle = low.midpoint(high);
        *(if count(middle)? == first { &mut low } else { &mut high }) = middle;
    }
    Ok(high)
}

impl Builder<'_> {
    /// A size in terms of the signals' lengths alone. Its present value is the example's.
    pub fn over_time(&self, size: &Size) -> Size {
        size.substituted(&mut |value, axis| {
            let (port, now) = (self.values[value].tensor(), self.shapes[value][axis]);
            let signal = port.filter(|port| port.axis == Some(axis)).and_then(Port::running);
            signal.map_or(now.into(), |signal| Size::dim(signal, 0, now))
        })
    }

    /// The values that a size in terms of lengths takes, from long inputs to an endless one.
    pub fn tried(&mut self, size: &Size) -> Result<Vec<i64>> {
        self.note_hops(size)?;
        self.trials.lengths.values().map(|lengths| whole(size, lengths)).collect()
    }

    pub fn lengths_after(&self, ticks: i64) -> Result<Vec<i64>> {
        let mut lengths = Vec::with_capacity(self.signals.len());
        for signal in &self.signals {
            lengths.push(signal.length(ticks, &lengths)?);
        }
        Ok(lengths)
    }

    /// Takes in each division of a size. The run of long inputs may fall between two of its hops, so
    /// the inputs on both sides of one are tried from now on.
    fn note_hops(&mut self, size: &Size) -> Result<()> {
        for (count, hop) in size.divisions() {
            self.extend_period(&count, hop)?;
            let hops = |ticks| self.value_after(&count, ticks).map(|count| count.div_euclid(hop));
            let step = first_change(LONG..LONG + self.trials.period, hops)?;
            for ticks in [step - 1, step] {
                self.trials.lengths.insert(ticks, self.lengths_after(ticks)?);
            }
        }
        Ok(())
    }

    /// Makes the period so long that `count` grows by whole hops in it.
    fn extend_period(&mut self, count: &Size, hop: i64) -> Result<()> {
        let period = self.trials.period;
        let growth = self.value_after(count, LONG + period)? - self.value_after(count, LONG)?;
        self.trials.period = period.saturating_mul(hop / gcd(hop, growth)).min(LONG);
        Ok(())
    }

    fn value_after(&self, size: &Size, ticks: i64) -> Result<i64> {
        whole(size, &self.lengths_after(ticks)?)
    }

    /// Gives a signal its number. It must keep up with its sources, or their queues would grow for ever.
    pub fn push(&mut self, signal: Signal) -> Result<usize> {
        if let ([stride, _], Some(&source)) = (signal.timing.rate(), signal.sources.first())
            && stride > 1
        {
            self.extend_period(&Size::dim(source, 0, 0), stride)?;
        }
        let (index, trials) = (self.signals.len(), &mut self.trials.lengths);
        for (&ticks, lengths) in &mut *trials {
            lengths.push(signal.length(ticks, lengths)?);
        }
        let [long, endless] = [LONG, ENDLESS].map(|ticks| &trials[&ticks]);
        let keeps_up = |(place, &source): (usize, &usize)| {
            let read =
                if place == 0 { signal.timing.sources(endless[index])[0] } else { endless[index] };
            endless[source].saturating_sub(read).abs() <= LONG
        };
        let grows = trials.values().is_sorted_by_key(|lengths| lengths[index])
            && endless[index] > long[index];
        if !(signal.is_held() || (grows && signal.sources.iter().enumerate().all(keeps_up))) {
            return Err(needs_all(&self.name));
        }
        self.signals.push(signal);
        Ok(index)
    }

    /// Refuses a condition on lengths that no long input meets, and checks any other at the end.
    pub fn require(&mut self, holds: Size, reason: &str) -> Result<()> {
        self.note_hops(&holds)?;
        let Trials { example, period, .. } = self.trials;
        let like_example = self.lengths_after(example + LONG / period * period)?;
        // A product of lengths may overflow for the endless input.
        let is_met = |lengths: &Vec<i64>| whole(&holds, lengths).is_ok_and(|holds| holds != 0);
        ensure!(
            self.trials.lengths.values().chain([&like_example]).any(is_met),
            Unsupported,
            "stream: the model must take a signal of any length, but {reason}"
        );
        if holds.has_formula() {
            self.guards.push(Guard { holds, reason: reason.into() });
        }
        Ok(())
    }

    /// The value of a size in terms of lengths, if that is the same for all long inputs. The stream
    /// then refuses a shorter input that gives another, as one may for `min(length, 100)`.
    pub fn steady(&mut self, size: &Size) -> Result<Option<Size>> {
        if !size.has_formula() {
            return Ok(Some(size.clone()));
        }
        self.note_hops(size)?;
        let values =
            self.trials.lengths.values().map(|lengths| size.evaluate(&|signal, _| lengths[signal]));
        let values = values.collect::<Result<Vec<_>>>()?;
        let steady = values.iter().all(|&value| value == values[0]).then(|| Size::from(values[0]));
        let reason = "a size in the model has another value than for a long one";
        let guard = |value| Guard { holds: size.equals(value), reason: reason.into() };
        self.guards.extend(steady.as_ref().map(guard));
        Ok(steady)
    }

    /// The value of a whole size that must not depend on the length.
    pub fn whole_steady(&mut self, size: &Size) -> Result<Option<i64>> {
        Ok(self.steady(size)?.and_then(|size| size.constant()))
    }

    /// Like `steady`, for a size of the graph that has decided some of the example's values or
    /// shapes.
    pub fn as_in_example(&mut self, size: &Size) -> Result<Option<Size>> {
        Ok(self
            .steady(size)?
            .filter(|steady| !size.has_formula() || steady.value() == size.value()))
    }

    /// That of a running port.
    pub fn length(port: &Port) -> Size {
        Size::dim(port.running().expect("it has a time axis"), 0, 0)
    }
}
