//! How far a pipeline reaches back, how far it lags behind, and how much memory it needs.

use super::pipeline::{Pipeline, Schedule};
use super::signal::Port;
use super::timing::Timing;
use crate::base::Result;

/// A number of ticks that is past the start of any model.
pub const LONG: i64 = 1 << 24;

/// The most frames of each signal, for chunks up to some length.
pub struct Demand {
    /// That exist at once.
    pub held: Vec<usize>,
    /// That one chunk or the end of the signal brings.
    pub new: Vec<usize>,
}

impl Pipeline {
    /// Sets the receptive field and the delay, which are the largest within one period.
    pub fn measure(&mut self) -> Result<()> {
        let (hops, outputs) = (self.hops(), self.outputs.iter().filter_map(Port::running));
        let (mut schedule, end) = (Schedule::new(self), LONG + self.period);
        let (mut field, mut delay) = (0, 0);
        for output in outputs {
            let mut length =
                |ticks| schedule.update(self, ticks).map(|()| schedule.lengths[output]);
            let reaches = (length(LONG)?..length(end)?).map(|frame| self.reach(output, frame));
            field = reaches.fold(field, i64::max);
            let Some([samples, frames]) = hops[output] else { continue };
            let mut ticks = LONG;
            while ticks < end {
                schedule.update(self, ticks)?;
                let time = (schedule.ends[output] as f64 * samples / frames) as i64;
                delay = delay.max(ticks * self.samples_per_tick() - time);
                // The output cannot lag by more before this tick.
                ticks = (time + delay) / self.samples_per_tick() + 1;
            }
        }
        (self.receptive_field, self.delay) = (field as usize, delay as usize);
        Ok(())
    }

    /// For each signal that follows from an input, the samples for each frame as a fraction.
    fn hops(&self) -> Vec<Option<[f64; 2]>> {
        let mut hops = Vec::<Option<[f64; 2]>>::new();
        for signal in &self.signals {
            let first = match signal.timing {
                Timing::Input(_) => Some([self.samples_per_tick() as f64, 1.0]),
                _ => signal.sources.first().and_then(|&source| hops[source]),
            };
            let rate = signal.timing.rate();
            let own = first.map(|hop| [0, 1].map(|part| hop[part] * rate[part] as f64));
            hops.push(own.or(signal.beside().iter().find_map(|&source| hops[source])));
        }
        hops
    }

    /// Follows one frame back to the inputs.
    fn reach(&self, output: usize, frame: i64) -> i64 {
        const NONE: [i64; 2] = [i64::MAX, i64::MIN];
        let (mut spans, mut all) = (vec![NONE; self.signals.len()], NONE);
        let widen = |span: &mut [i64; 2], [first, last]: [i64; 2]| {
            *span = [span[0].min(first), span[1].max(last)];
        };
        spans[output] = [frame; 2];
        for (index, signal) in self.signals.iter().enumerate().rev() {
            let [first, last] = spans[index];
            if first > last {
                continue;
            }
            if !signal.states.is_empty() {
                return isize::MAX as i64;
            }
            if let Timing::Input(frames) = signal.timing {
                let sample = |frame: i64| frame.saturating_mul(self.samples_per_tick()) / frames;
                widen(&mut all, [sample(first), sample(first).max(sample(last + 1) - 1)]);
            }
            if let Some(&source) = signal.sources.first() {
                let read = [signal.timing.sources(first)[0], signal.timing.sources(last)[1]];
                widen(&mut spans[source], read);
            }
            signal.beside().iter().for_each(|&source| widen(&mut spans[source], [first, last]));
        }
        all[1].saturating_sub(all[0]).saturating_add(1).max(0)
    }

    /// Goes through the start of a signal, and then through one period. Counts only
    /// grow, so those at the two ends of a stretch bound all chunks that begin within it.
    pub fn demand(&self, longest: i64) -> Result<Demand> {
        let count = self.signals.len();
        let mut demand = Demand { held: vec![1; count], new: vec![0; count] };
        let (mut before, mut after) = (Schedule::new(self), Schedule::new(self));
        before.update(self, 0)?;
        let (primed, mut ticks, mut end) = (before.ends.clone(), 0, 2 * LONG);
        while ticks < end {
            let stretch = (longest / 4).max(ticks / 256).max(16);
            before.update(self, ticks)?;
            after.update(self, ticks + stretch - 1 + longest)?;
            let oldest = before.oldest(self);
            for (index, &length) in after.lengths.iter().enumerate() {
                let from = |first: i64| (length - first).max(0) as usize;
                demand.held[index] = demand.held[index].max(from(oldest[index]));
                demand.new[index] = demand.new[index].max(from(before.ends[index]));
            }
            if (0..count)
                .all(|index| self.signals[index].is_held() || oldest[index] > primed[index])
            {
                end = end.min(ticks + stretch + self.period);
            }
            ticks += stretch;
        }
        Ok(demand)
    }
}
