//! The description of an op.

use std::any::Any;

use smallvec::{SmallVec, smallvec};

use super::{Backward, Gradients, Saving, Size, Tensor};
use crate::base::{CollectFew, DType, Device, Layout, Result, Spec, error};
use crate::storage::Array;

/// An op: a struct of its settings, which [`apply`](super::apply) runs.
///
/// The methods come in the order in which they are called. All after `infer` may rely on its
/// checks, since they get the very same inputs.
pub trait Operator: Any + Send + Sync + BoxClone {
    /// The name in error messages and in `grad_fn`.
    fn name(&self) -> &str;

    /// Checks the inputs and describes the outputs, without touching data. It may resolve its
    /// settings, such as an axis that counts from the end, and keep what it has worked out.
    fn infer(&mut self, inputs: &Inputs<&Spec>) -> Result<Outputs>;

    /// Why no recorded graph can hold it, in any form.
    fn obstacle(&self) -> Option<String> {
        None
    }

    /// Whether `run` also updates some of its inputs, as an optimiser does.
    fn has_state(&self) -> bool {
        false
    }

    /// Whether `run` takes these inputs. If not, the decomposition runs in its place.
    fn has_kernel(&self, _inputs: &Inputs<&Spec>) -> bool {
        true
    }

    /// Replaces inputs by copies in the layout or dtype that its kernels need.
    fn arrange(&self, _inputs: &mut Inputs<Array>) -> Result<()> {
        Ok(())
    }

    /// Names the values that `gradient` will read.
    fn save(&self, _saving: &mut Saving) {}

    /// Whether `run` takes an output with any strides, which may be its first input.
    fn writes_anywhere(&self) -> bool {
        false
    }

    /// Whether `run` leaves a recipe in its results, which may then never need a GPU's memory.
    fn defers(&self) -> bool {
        false
    }

    /// Fills the outputs. An op whose outputs are all views has nothing to do.
    fn run(&self, _inputs: &Inputs<Array>, _outputs: &[Array]) -> Result<()> {
        Ok(())
    }

    /// The gradient of each input, in ordinary ops. By default that of the decomposition, for
    /// which all inputs must be saved.
    fn gradient(&self, back: &Backward) -> Result<Gradients> {
        back.through_decomposition()
    }

    /// The same results from other ops. It serves inputs and devices that have no kernel, second
    /// derivatives, and graphs that lack the op. It follows shapes through [`Tensor::sizes`].
    fn decompose(&self, _inputs: &Inputs<Tensor>) -> Result<Results> {
        Err(error!(Unsupported, "{} cannot be written in other ops", self.name()))
    }

    /// How PyTorch lays out the results, which decides what their reshapes share.
    fn nominal_order(&self) -> NominalOrder {
        NominalOrder::RowMajor
    }

    /// The settings that may follow the shapes of other values.
    fn sizes(&mut self) -> Vec<&mut Size> {
        vec![]
    }

    /// Tells an op that was read from a file the dtype of its result, and where it runs.
    fn place(&mut self, _dtype: DType, _device: Device) {}
}

/// Lets a gradient node keep a copy of its op.
pub trait BoxClone {
    /// A clone.
    fn boxed(&self) -> Box<dyn Operator>;
}

impl<T: Operator + Clone> BoxClone for T {
    fn boxed(&self) -> Box<dyn Operator> {
        Box::new(self.clone())
    }
}

/// The order of axes in memory that PyTorch gives a result.
#[derive(Clone, Copy, PartialEq)]
pub enum NominalOrder {
    /// Whatever the inputs are.
    RowMajor,
    /// That of the inputs.
    LikeInputs,
    /// Channels last if the first input is a batch of such images or volumes, and else row-major.
    LikeImages,
    /// The one that it has here too.
    AsStored,
}

/// One output of an op.
pub enum Output {
    /// A result in new, dense memory.
    New(Spec),
    /// A result that is a view of the first input. The op's other results must be views too.
    View(Layout),
    /// A result in the memory of this input, with a history of its own.
    Alias(usize),
    /// New memory that only the op's kernels and its gradient use. These follow the results.
    Saved(Spec),
}

/// What [`Operator::infer`] gives.
pub type Outputs = SmallVec<[Output; 1]>;

/// The tensors that an op gives.
pub type Results = SmallVec<[Tensor; 2]>;

/// The outputs of an op that has one new result.
pub fn new_output(spec: Spec) -> Result<Outputs> {
    Ok(smallvec![Output::New(spec)])
}

/// The outputs of an op that has one view.
pub fn view_output(layout: Layout) -> Result<Outputs> {
    Ok(smallvec![Output::View(layout)])
}

/// The results of a decomposition that has one.
pub fn one(result: Result<Tensor>) -> Result<Results> {
    Ok(smallvec![result?])
}

/// One input of an op, where `T` is what is known of a tensor.
#[derive(Clone)]
pub enum Arg<T> {
    /// An optional tensor that was left out.
    Absent,
    /// A number.
    Number(Size),
    /// A tensor.
    Tensor(T),
}

impl<T> Arg<T> {
    /// The tensor, if it is one.
    pub fn tensor(&self) -> Option<&T> {
        if let Self::Tensor(tensor) = self { Some(tensor) } else { None }
    }

    /// The same with another form of the tensor.
    #[inline]
    pub fn map<'a, U>(&'a self, convert: impl FnOnce(&'a T) -> U) -> Arg<U> {
        match self {
            Self::Absent => Arg::Absent,
            Self::Number(number) => Arg::Number(number.clone()),
            Self::Tensor(tensor) => Arg::Tensor(convert(tensor)),
        }
    }
}

impl<'a, T> From<&'a T> for Arg<&'a T> {
    fn from(tensor: &'a T) -> Self {
        Self::Tensor(tensor)
    }
}

impl<'a, T> From<Option<&'a T>> for Arg<&'a T> {
    fn from(tensor: Option<&'a T>) -> Self {
        tensor.map_or(Self::Absent, Self::Tensor)
    }
}

/// The inputs of an op.
pub struct Inputs<T> {
    /// In the op's order.
    pub args: SmallVec<[Arg<T>; 4]>,
    /// Whether the op's gradient is being recorded.
    pub is_differentiated: bool,
}

impl<T> FromIterator<Arg<T>> for Inputs<T> {
    #[inline]
    fn from_iter<I: IntoIterator<Item = Arg<T>>>(args: I) -> Self {
        Self { args: args.into_iter().collect_few(), is_differentiated: false }
    }
}

impl<T> Inputs<T> {
    /// An input that must be a tensor. Only a damaged graph can lack one.
    pub fn get(&self, index: usize) -> Result<&T> {
        self.optional(index).ok_or_else(|| error!(Value, "input {index} of an op is missing"))
    }

    /// An input that may be left out.
    pub fn optional(&self, index: usize) -> Option<&T> {
        self.args.get(index)?.tensor()
    }

    /// Those that are tensors.
    pub fn tensors(&self) -> impl Iterator<Item = &T> + Clone {
        self.args.iter().filter_map(Arg::tensor)
    }
}

impl Inputs<Array> {
    /// What `infer` takes.
    #[inline]
    pub fn specs(&self) -> Inputs<&Spec> {
        let args = self.args.iter().map(|arg| arg.map(Array::spec)).collect_few();
        Inputs { args, is_differentiated: self.is_differentiated }
    }

    /// Makes an input dense in this order of axes, if it is given.
    pub fn arrange(&mut self, index: usize, order: &[usize]) -> Result<()> {
        if let Some(Arg::Tensor(array)) = self.args.get_mut(index)
            && !array.layout.is_dense_in(order)
        {
            *array = array.copied(order)?;
        }
        Ok(())
    }

    /// Converts an input, if it is given.
    pub fn convert(&mut self, index: usize, dtype: DType) -> Result<()> {
        if let Some(Arg::Tensor(array)) = self.args.get_mut(index)
            && array.dtype != dtype
        {
            *array = array.converted(dtype, array.device)?;
        }
        Ok(())
    }
}
