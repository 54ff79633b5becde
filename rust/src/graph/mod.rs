//! A forward pass as a graph of ops, which holds for inputs of other sizes too.

pub mod file;
mod infer;
mod open_axes;
mod recorder;
mod recording;

pub use infer::{bind, bound};
pub use recorder::{Recorded, Recorder, RecorderOptions};

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::base::{DType, Layout, Result, ensure};
use crate::ops::Op;
use crate::storage::Array;
use crate::tensor::Size;

/// Where a value comes from. A graph never writes to a value.
#[derive(Clone, Serialize, Deserialize)]
#[serde(tag = "op", rename_all = "snake_case")]
#[expect(clippy::large_enum_variant, reason = "most are ops")]
pub enum Source {
    Input,
    Constant {
        name: String,
    },
    /// An operand that is a number.
    Number {
        value: Size,
    },
    #[serde(untagged)]
    Op(Op),
}

/// Value `i` is given by node `i`. A node refers only to earlier values.
#[derive(Clone, Serialize, Deserialize)]
pub struct Node {
    #[serde(flatten)]
    pub source: Source,
    pub inputs: Vec<Option<usize>>,
    /// Which of its op's results it is. The nodes of one call follow each other, and run once.
    #[serde(default, skip_serializing_if = "is_first")]
    pub result: usize,
    /// The shape that it had for the example.
    pub shape: Vec<usize>,
    pub dtype: DType,
}

fn is_first(result: &usize) -> bool {
    *result == 0
}

/// A condition on sizes, without which the graph would not compute what the model does.
#[derive(Clone, Serialize, Deserialize)]
pub struct Guard {
    pub holds: Size,
    pub reason: String,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Graph {
    pub nodes: Vec<Node>,
    pub outputs: Vec<usize>,
    pub guards: Vec<Guard>,
    /// How Python nests the outputs in tuples, lists and dicts.
    pub nesting: serde_json::Value,
    /// For each node, the user's call that made it. Files may lack them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub origins: Vec<Option<Origin>>,
}

/// The public function that was called, if there was one, and the file and line of the call.
pub type Origin = (Option<String>, String);

pub type Constants = BTreeMap<String, Array>;

impl Source {
    /// Its numbers that may follow the shapes of other values.
    pub fn sizes(&mut self) -> Vec<&mut Size> {
        match self {
            Self::Number { value } => vec![value],
            Self::Op(op) => op.sizes(),
            _ => vec![],
        }
    }

    /// As it is in a file.
    pub fn form(&self) -> serde_json::Value {
        serde_json::to_value(self).expect("an op has a JSON form")
    }

    /// The values and axes whose sizes it depends on.
    pub fn dims(&self) -> Vec<(usize, usize)> {
        self.clone().sizes().iter().flat_map(|size| size.dims()).collect()
    }
}

impl Node {
    /// Whether it is a later result of the same op on the same inputs as `previous`.
    pub fn continues(&self, previous: &Self) -> bool {
        previous.result < self.result
            && previous.inputs == self.inputs
            && previous.source.form() == self.source.form()
    }
}

impl Guard {
    /// The value after which it can be checked.
    pub fn place(&self) -> usize {
        self.holds.dims().iter().map(|(value, _)| *value).max().unwrap_or(0)
    }
}

impl Graph {
    /// The first nodes.
    pub fn inputs(&self) -> &[Node] {
        let is_input = |node: &&Node| matches!(node.source, Source::Input);
        &self.nodes[..self.nodes.iter().take_while(is_input).count()]
    }

    /// Checks that every reference leads somewhere. The ops check the rest.
    pub fn check(&self, constants: &Constants) -> Result<()> {
        let (count, inputs) = (self.nodes.len(), self.inputs().len());
        let exist = |dims: Vec<(usize, usize)>, end: usize| {
            dims.iter().all(|&(value, axis)| value < end && axis < self.nodes[value].shape.len())
        };
        for (index, node) in self.nodes.iter().enumerate() {
            Layout::check_size(&node.shape)?;
            ensure!(
                node.inputs.iter().flatten().all(|&input| input < index)
                    && exist(node.source.dims(), index),
                Value,
                "node {index} refers to a value or an axis that does not come before it"
            );
            let form = node.source.form();
            let mut axes = form["axes"].as_array().into_iter().flatten().chain([&form["axis"]]);
            ensure!(
                axes.all(|axis| axis.is_u64() || !axis.is_i64()),
                Value,
                "node {index} has a negative axis"
            );
            match &node.source {
                Source::Input => ensure!(index < inputs, Value, "node {index} is a late input"),
                Source::Constant { name } => ensure!(
                    constants.get(name).is_some_and(|array| {
                        array.shape() == node.shape && array.dtype == node.dtype
                    }),
                    Value,
                    "the tensor '{name}' is missing, or has the wrong shape or dtype"
                ),
                _ => {}
            }
        }
        ensure!(
            inputs > 0
                && self.outputs.iter().all(|&output| output < count)
                && self.guards.iter().all(|guard| exist(guard.holds.dims(), count)),
            Value,
            "there is no input, or an output or a guard refers to a value that does not exist"
        );
        Ok(())
    }
}
