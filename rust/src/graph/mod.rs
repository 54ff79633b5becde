//! A forward pass as a graph: recorded once, and then run frozen or as a stream.

mod conv;
mod eval;
mod file;
mod frozen;
mod fuse;
mod program;
mod recorder;
mod stream;

pub use frozen::Frozen;
pub use recorder::Recorder;
pub use stream::Stream;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::base::{DType, Layout, Result, ensure};
use crate::storage::Array;
use crate::tensor::{Instruction, Size};

/// Value `i` is the result of node `i`. A node refers only to earlier values.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Node {
    #[serde(flatten)]
    op: Instruction,
    inputs: Vec<Option<usize>>,
    /// The shape that it had for the example.
    shape: Vec<usize>,
    #[serde(with = "DTypeName")]
    dtype: DType,
}

/// A condition on sizes, without which the graph would not compute what the model does.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Guard {
    holds: Size,
    reason: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Graph {
    nodes: Vec<Node>,
    outputs: Vec<usize>,
    guards: Vec<Guard>,
    /// How Python nests the outputs in tuples, lists and dicts.
    nesting: serde_json::Value,
}

type Constants = BTreeMap<String, Array>;

#[derive(Serialize, Deserialize)]
#[serde(remote = "DType")]
enum DTypeName {
    #[serde(rename = "bool")]
    Bool,
    #[serde(rename = "uint8")]
    U8,
    #[serde(rename = "int64")]
    I64,
    #[serde(rename = "bfloat16")]
    BF16,
    #[serde(rename = "float32")]
    F32,
    #[serde(rename = "float64")]
    F64,
}

impl Graph {
    /// The first nodes.
    fn inputs(&self) -> &[Node] {
        &self.nodes[..self.nodes.iter().take_while(|node| node.op == Instruction::Input).count()]
    }

    /// Checks that every reference leads somewhere. The ops check the rest when they run.
    fn check(&self, constants: &Constants) -> Result<()> {
        let (count, inputs) = (self.nodes.len(), self.inputs().len());
        let exist = |dims: Vec<(usize, usize)>, end: usize| {
            dims.iter().all(|&(value, axis)| value < end && axis < self.nodes[value].shape.len())
        };
        for (index, node) in self.nodes.iter().enumerate() {
            Layout::check_size(&node.shape)?;
            ensure!(
                node.inputs.iter().flatten().all(|&input| input < index)
                    && exist(node.op.dims(), index),
                Value,
                "node {index} ({}) refers to a value or an axis that does not come before it",
                node.op.name()
            );
            match &node.op {
                Instruction::Input => {
                    ensure!(index < inputs, Value, "node {index} is a late input")
                }
                Instruction::Constant { name } => ensure!(
                    constants.get(name).is_some_and(|array| {
                        array.shape() == node.shape && array.dtype() == node.dtype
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
