//! The file of a frozen model: its constants as safetensors, with the graph in the metadata.

use std::collections::BTreeMap;
use std::fmt::Display;

use safetensors::SafeTensors;
use safetensors::tensor::{Dtype, TensorView};

use super::{Constants, Graph};
use crate::base::{DType, Error, Layout, Result, bail, ensure, error};
use crate::storage::Array;

const VERSION_KEY: &str = "faltung.frozen";
const GRAPH_KEY: &str = "faltung.graph";
const CHECKSUM_KEY: &str = "faltung.checksum";
const VERSION: &str = "1";

const DTYPES: [(DType, Dtype); DType::ALL.len()] = [
    (DType::Bool, Dtype::BOOL),
    (DType::U8, Dtype::U8),
    (DType::I8, Dtype::I8),
    (DType::I16, Dtype::I16),
    (DType::I32, Dtype::I32),
    (DType::I64, Dtype::I64),
    (DType::F16, Dtype::F16),
    (DType::BF16, Dtype::BF16),
    (DType::F32, Dtype::F32),
    (DType::F64, Dtype::F64),
];

pub fn damaged(why: impl Display) -> Error {
    error!(Value, "the frozen model is damaged, or needs a newer faltung: {why}")
}

pub fn parse(graph: &str) -> Result<Graph> {
    serde_json::from_str(graph).map_err(damaged)
}

/// The 64-bit XXH3 of the graph, followed by the tensors in the order of their names.
fn checksum<'a>(graph: &str, tensors: impl Iterator<Item = &'a [u8]>) -> String {
    let mut hasher = xxhash_rust::xxh3::Xxh3::new();
    hasher.update(graph.as_bytes());
    tensors.for_each(|data| hasher.update(data));
    format!("{:016x}", hasher.digest())
}

pub fn read(bytes: &[u8]) -> Result<(Graph, Constants)> {
    let unreadable = |why| error!(Value, "this is not a complete safetensors file: {why}");
    let (_, header) = SafeTensors::read_metadata(bytes).map_err(unreadable)?;
    let entry = |key: &str| header.metadata().as_ref()?.get(key);
    let (Some(version), Some(graph)) = (entry(VERSION_KEY), entry(GRAPH_KEY)) else {
        bail!(
            Value,
            "the file holds no frozen model; make one with faltung.freeze(...).save(path)"
        );
    };
    ensure!(
        version == VERSION,
        Value,
        "the frozen model has format version {version}, but this faltung reads {VERSION}; upgrade it"
    );
    let mut tensors = SafeTensors::deserialize(bytes).map_err(unreadable)?.tensors();
    tensors.sort_by(|a, b| a.0.cmp(&b.0));
    ensure!(
        entry(CHECKSUM_KEY) == Some(&checksum(graph, tensors.iter().map(|(_, view)| view.data()))),
        Value,
        "the frozen model is damaged: its checksum does not match"
    );
    let mut constants = Constants::new();
    for (name, view) in tensors {
        let dtype = DTYPES.iter().find(|(_, theirs)| *theirs == view.dtype());
        let (dtype, _) = dtype.ok_or_else(|| damaged(format!("'{name}' is {}", view.dtype())))?;
        let array = Array::from_bytes(view.data(), Layout::contiguous(view.shape())?, *dtype)?;
        constants.insert(name, array);
    }
    Ok((parse(graph)?, constants))
}

pub fn write(graph: &Graph, constants: &Constants) -> Result<Vec<u8>> {
    let failed = |why| error!(Value, "cannot save the frozen model: {why}");
    let data = constants.values().map(Array::to_bytes).collect::<Result<Vec<_>>>()?;
    let mut views = vec![];
    for ((name, array), data) in constants.iter().zip(&data) {
        let dtype = DTYPES.iter().find(|(ours, _)| *ours == array.dtype);
        let (_, dtype) = dtype.ok_or_else(|| error!(Type, "cannot save {}", array.dtype))?;
        views.push((name, TensorView::new(*dtype, array.shape().to_vec(), data).map_err(failed)?));
    }
    let graph = serde_json::to_string(graph).expect("a graph has a JSON form");
    let checksum = checksum(&graph, data.iter().map(Vec::as_slice));
    let metadata = [(VERSION_KEY, VERSION.into()), (CHECKSUM_KEY, checksum), (GRAPH_KEY, graph)];
    let metadata = BTreeMap::from(metadata.map(|(key, text)| (key.to_owned(), text)));
    let sorted = serde_json::to_vec(&metadata).expect("texts have a JSON form");
    let mut bytes =
        safetensors::serialize(views, Some(metadata.into_iter().collect())).map_err(failed)?;
    // It writes the metadata in a random order, but one model must always give the same bytes.
    const OPENING: &[u8] = br#"{"__metadata__":"#;
    let header = &mut bytes[size_of::<u64>()..];
    if header.starts_with(OPENING) {
        header[OPENING.len()..][..sorted.len()].copy_from_slice(&sorted);
    }
    Ok(bytes)
}
