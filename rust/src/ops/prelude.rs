//! What nearly every op is written with.

pub(super) use serde::{Deserialize, Serialize};
pub(super) use smallvec::{SmallVec, smallvec};

pub(super) use super::check;
pub(super) use crate::base::{
    CollectFew, DType, Device, Dims, Layout, Result, Spec, Tuple, bail, dims_of, ensure, error,
    resolve_axis,
};
pub(super) use crate::storage::{Array, Out, kernel, launch};
pub(super) use crate::tensor::{
    Arg, Backward, Gradients, Inputs, NominalOrder, Operator, Output, Outputs, Results, Saving,
    Size, Sizes, Tensor, apply, apply_all, is_grad_enabled, new_output, one, postpone, view_output,
};
