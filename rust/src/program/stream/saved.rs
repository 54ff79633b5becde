//! A stream in mid-signal as bytes: a checksum, a line of JSON, and the frames in its queues.

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::pipeline::Pipeline;
use super::state::State;
use super::{LONGEST_SIGNAL, Stream, at_once};
use crate::base::{Dims, Result, ensure, error};
use crate::program::Frozen;

#[derive(Serialize, Deserialize)]
struct Header {
    axes: Vec<Option<usize>>,
    shapes: Vec<Dims>,
    ticks: i64,
    longest_chunk: Option<usize>,
    /// Another release, or another device, may keep other queues for the same model.
    queues: u64,
}

fn fingerprint(pipeline: &Pipeline) -> u64 {
    let mut text = String::new();
    for signal in &pipeline.signals {
        let layouts: Vec<_> = signal.work.tasks().into_iter().map(|task| &task.output).collect();
        text += &format!("{} {} {:?} {layouts:?}", signal.size, signal.dtype, signal.sources);
    }
    xxh3_64(text.as_bytes())
}

impl Stream {
    /// Its state, without the model.
    #[doc(hidden)]
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let header = Header {
            axes: self.pipeline().axes(),
            shapes: self.compiled.shapes.clone(),
            ticks: self.state.ticks,
            longest_chunk: self.longest_chunk(),
            queues: fingerprint(self.pipeline()),
        };
        let header = serde_json::to_vec(&header).expect("a header has a JSON form");
        let body = [header, vec![b'\n'], at_once(|| self.state.to_bytes())?].concat();
        Ok([&xxh3_64(&body).to_le_bytes(), &body[..]].concat())
    }

    /// Goes on from a state that a stream of this model gave.
    #[doc(hidden)]
    pub fn from_bytes(model: &Frozen, bytes: &[u8]) -> Result<Self> {
        let (header, frames) =
            parse(bytes).ok_or_else(|| error!(Value, "stream: the saved state is damaged"))?;
        let ranks = model.inputs().into_iter().map(|(_, shape)| shape.len());
        ensure!(
            ranks.eq(header.shapes.iter().map(|shape| shape.len())),
            Value,
            "stream: the saved state does not fit the model"
        );
        let compiled = Self::for_shapes(model, &header.axes, header.shapes)?.compiled;
        ensure!(
            header.queues == fingerprint(&compiled.pipeline),
            Value,
            "stream: the state was saved by another release of faltung, or for another model"
        );
        let mut stream = at_once(|| {
            let state =
                State::from_bytes(&compiled.pipeline, header.ticks, frames, model.device())?;
            // A reset needs room for the start.
            let both = state.capacities().into_iter().zip(compiled.start.capacities());
            Self::resuming(
                model,
                &compiled,
                &state,
                &both.map(|(a, b)| a.max(b)).collect::<Vec<_>>(),
            )
        })?;
        header.longest_chunk.map_or(Ok(()), |samples| stream.prepare(samples)).map(|()| stream)
    }
}

fn parse(bytes: &[u8]) -> Option<(Header, &[u8])> {
    let (checksum, body) = bytes.split_first_chunk()?;
    (u64::from_le_bytes(*checksum) == xxh3_64(body)).then_some(())?;
    let (line, frames) = body.split_at(body.iter().position(|&byte| byte == b'\n')? + 1);
    let header: Header = serde_json::from_slice(line).ok()?;
    (0..=LONGEST_SIGNAL).contains(&header.ticks).then_some((header, frames))
}
