//! Elementwise ops: broadcasting and promotion around the table of formulas.

use smallvec::SmallVec;

use super::fusion::{Fused, fuse};
use super::operand::result_order;
use super::{Operand, derivative, result_type};
use crate::backend::{Domain, Pointwise};
use crate::base::{
    DType, Device, Dims, Layout, Result, Scalar, Tuple, bail, broadcast_shapes, ensure,
};
use crate::storage::{Array, Input, Out, kernel, launch_as_stored};
use crate::tensor::{Op, Step, Tensor, trace};

/// Applies a row of the table to operands that broadcast against each other.
pub fn pointwise(op: Pointwise, operands: &[Operand]) -> Result<Tensor> {
    if let Some(rounded) = with_rounded_bounds(op, operands) {
        return pointwise(op, &rounded);
    }
    let (op, operands) = simplify(op, operands);
    check_arity(op, operands)?;
    let step = derivative::keep(op, step(op, operands));
    if let Some(Fused { output, clamp }) = fuse(op, operands)? {
        return Ok(match clamp {
            Some(clamp) => clamp.record(step, output),
            None => derivative::record(op, scalars(operands), step, output),
        });
    }
    let call = Call::check(op, operands)?;
    let arrays = call.inputs.iter().filter_map(Input::array);
    let layout = Layout::dense(&call.shape, &result_order(call.shape.len(), arrays))?;
    let output = Array::empty(layout, call.result, call.device)?;
    call.run(Out(&output))?;
    if !call.result.is_float() {
        return Ok(step.finish_constant(output));
    }
    Ok(derivative::record(op, scalars(operands), step, output))
}

/// A cheaper op that gives the same result, if there is one.
fn simplify<'a, 'b>(op: Pointwise, operands: &'a [Operand<'b>]) -> (Pointwise, &'a [Operand<'b>]) {
    let cheaper = match (op, operands) {
        (Pointwise::Pow, [Operand::Tensor(base), Operand::Scalar(power)])
            if base.dtype().is_float() =>
        {
            match power.to_f64() {
                2.0 => Pointwise::Square,
                0.5 => Pointwise::Sqrt,
                -0.5 => Pointwise::Rsqrt,
                -1.0 => Pointwise::Reciprocal,
                _ => return (op, operands),
            }
        }
        (Pointwise::BitwiseNot, [Operand::Tensor(mask)]) if mask.dtype() == DType::Bool => {
            Pointwise::LogicalNot
        }
        _ => return (op, operands),
    };
    (cheaper, &operands[..1])
}

/// The operands of a `Hardtanh` whose bounds its dtype cannot hold. Its gradient looks for outputs
/// that equal a bound, so the bounds must be rounded as the outputs are.
fn with_rounded_bounds<'a>(op: Pointwise, operands: &[Operand<'a>]) -> Option<[Operand<'a>; 3]> {
    use Operand::{Scalar, Tensor};
    let (Pointwise::Hardtanh, &[Tensor(input), Scalar(low), Scalar(high)]) = (op, operands) else {
        return None;
    };
    let given = [low, high].map(|bound| bound.to_f64());
    let [low, high] = given.map(|bound| input.dtype().comparable(bound));
    let moved = [low, high].map(f64::to_bits) != given.map(f64::to_bits);
    moved.then(|| [input.into(), low.into(), high.into()])
}

fn check_arity(op: Pointwise, operands: &[Operand]) -> Result<()> {
    let (arity, got) = (op.inputs().len(), operands.len());
    ensure!(got == arity, Type, "{}: takes {arity} operands, not {got}", op.name());
    Ok(())
}

fn scalars(operands: &[Operand]) -> [Option<Scalar>; 4] {
    std::array::from_fn(|index| operands.get(index).and_then(|operand| operand.scalar()))
}

fn step<'a>(op: Pointwise, operands: &[Operand<'a>]) -> Step<'a> {
    Step::new(Op::Pointwise(op, scalars(operands)), operands.iter().map(|operand| operand.tensor()))
}

/// A checked call, with its inputs broadcast.
struct Call {
    op: Pointwise,
    inputs: SmallVec<[Input; 4]>,
    shape: Dims,
    compute: DType,
    result: DType,
    device: Device,
}

impl Call {
    fn check(op: Pointwise, operands: &[Operand]) -> Result<Self> {
        let name = op.name();
        let (compute, result) = dtypes(op, operands)?;
        let devices = operands.iter().filter_map(|operand| operand.tensor().map(Tensor::device));
        let device =
            devices.reduce(|a, b| if a == Device::Cpu { b } else { a }).unwrap_or_default();

        let (mut inputs, mut shape) = (SmallVec::<[Input; 4]>::new(), Dims::new());
        for operand in operands {
            inputs.push(match *operand {
                Operand::Scalar(value) => Input::Scalar(value),
                // A lone number on the host may meet tensors anywhere.
                Operand::Tensor(t)
                    if device != Device::Cpu && t.device() == Device::Cpu && t.rank() == 0 =>
                {
                    Input::Scalar(t.item()?)
                }
                Operand::Tensor(tensor) => {
                    let array = tensor.array();
                    shape = broadcast_shapes(name, &shape, array.shape())?;
                    Input::Array(array)
                }
            });
        }
        if compute == DType::BF16 && op.domain() == Domain::Test {
            inputs.iter_mut().try_for_each(round_to_bfloat16)?;
        }
        for input in &mut inputs {
            if let Input::Array(array) = input
                && array.shape() != &shape[..]
            {
                Layout::check_size(&shape)?;
                *array = array.broadcast_to(name, &shape)?;
            }
        }
        Ok(Self { op, inputs, shape, compute, result, device })
    }

    fn run(&self, output: Out) -> Result<()> {
        let args = (self.inputs.iter().collect::<SmallVec<[_; 4]>>(), output);
        launch_as_stored(self.op.name(), args, |backend, (inputs, output)| {
            kernel!(backend.map(self.op, self.compute, &inputs, output))
        })
    }

    /// Checks that the result can be stored in `target`.
    fn check_target(&self, target: &Array) -> Result<()> {
        let name = self.op.name();
        ensure!(
            self.result.category() <= target.dtype().category(),
            Type,
            "{name}_: the result is {}, and cannot be stored in a tensor of {}",
            self.result,
            target.dtype()
        );
        ensure!(
            &self.shape[..] == target.shape(),
            Value,
            "{name}_: the result has shape {}, and cannot be stored in a tensor of shape {}",
            Tuple(&self.shape),
            Tuple(target.shape())
        );
        let (here, there) = (target.device(), self.device);
        ensure!(here == there, Device, "{name}_: got tensors on {here} and {there}");
        Ok(())
    }
}

/// What is compared with bfloat16 is rounded like it, so that `full(0.1) == 0.1`.
#[cold]
fn round_to_bfloat16(input: &mut Input) -> Result<()> {
    match input {
        Input::Scalar(value) => *value = DType::BF16.comparable(value.to_f64()).into(),
        Input::Array(array) if array.dtype() == DType::BF16 => {}
        Input::Array(array) => *array = array.converted(DType::BF16, array.device())?,
    }
    Ok(())
}

/// The dtype to compute in, and that of the result.
fn dtypes(op: Pointwise, operands: &[Operand]) -> Result<(DType, DType)> {
    use Pointwise::{FloorDivide, Fmod, Neg, Pow, Remainder, Sub, TruncDivide, Where};
    let name = op.name();
    let common = result_type(&operands[usize::from(op == Where)..]);
    if common.is_float() {
        ensure!(op.domain() != Domain::Bits, Type, "{name}: takes integers or bools, not {common}");
    }
    match (op, operands) {
        (Where, [condition, ..]) if result_type(&[*condition]) != DType::Bool => {
            bail!(Type, "where: the condition must be bool, not {}", result_type(&[*condition]))
        }
        _ if common.is_float() => {}
        (Sub | Neg, _) if common == DType::Bool => {
            bail!(Type, "{name}: does not take bools; use ^ or ~, or convert them with long()")
        }
        (Pow, [_, Operand::Scalar(power)]) if power.to_i64() < 0 => {
            bail!(Value, "pow: integers have no negative powers; convert them with float()")
        }
        (FloorDivide | TruncDivide | Remainder | Fmod, [_, divisor]) => {
            let has_zero =
                || pointwise(Pointwise::LogicalNot, &[*divisor])?.any(&[], false)?.item();
            ensure!(
                trace::muted(has_zero)? == false.into(),
                Value,
                "{name}: integer division by zero"
            );
        }
        _ => {}
    }
    let result =
        if op.domain() == Domain::Float && !common.is_float() { DType::F32 } else { common };
    Ok((result.max(DType::I64), if op.domain() == Domain::Test { DType::Bool } else { result }))
}

impl Tensor {
    /// Applies a row of the table in place, with this tensor as the first operand.
    #[doc(hidden)]
    pub fn update(&self, op: Pointwise, others: &[Operand]) -> Result<()> {
        let with = |first| [first].into_iter().chain(others.iter().copied());
        let operands: SmallVec<[_; 4]> = with(Operand::Tensor(self)).collect();
        if let Some([_, rounded @ ..]) = with_rounded_bounds(op, &operands) {
            return self.update(op, &rounded);
        }
        let (op, operands) = simplify(op, &operands);
        check_arity(op, operands)?;
        let (mut call, target) = (Call::check(op, operands)?, self.array());
        call.check_target(&target)?;
        let output = target.writable(op.name())?;
        trace::before_write(self)?;

        if self.records_write(others) {
            let before = self.before_write()?;
            // Whatever the op keeps of an operand must outlast the write.
            let spare = |other: &Self| match other.array().overlaps(&target) {
                true if other.is(self) => Ok(before.clone()),
                true => other.duplicate(),
                false => Ok(other.clone()),
            };
            let spared = operands.iter().map(|operand| operand.tensor().map(spare).transpose());
            let spared = spared.collect::<Result<SmallVec<[_; 4]>>>()?;
            let pairs = spared.iter().zip(operands);
            let operands: SmallVec<[_; 4]> = pairs
                .map(|(tensor, &number)| tensor.as_ref().map_or(number, Operand::Tensor))
                .collect();
            let result = pointwise(op, &operands)?.to_dtype(target.dtype())?;
            return self.take_on(op.name(), &result);
        }

        if self.is_alone()
            && let Some(fused) = fuse(op, operands)?
        {
            self.move_to(fused.output, false);
            step(op, operands).finish_in_place();
            return Ok(());
        }
        for input in &mut call.inputs {
            if let Input::Array(array) = input
                && array.overlaps(&target)
                && !array.coincides(&target)
            {
                *array = array.copied(&target.layout().order())?;
            }
        }
        call.run(output).map(|()| step(op, operands).finish_in_place())
    }

    /// Adds to its values.
    pub fn add_in_place<'a>(&self, other: impl Into<Operand<'a>>) -> Result<()> {
        self.update(Pointwise::Add, &[other.into()])
    }

    /// For a bool tensor: `yes` where it is true and `no` elsewhere.
    pub fn choose<'a>(
        &self,
        yes: impl Into<Operand<'a>>,
        no: impl Into<Operand<'a>>,
    ) -> Result<Self> {
        pointwise(Pointwise::Where, &[self.into(), yes.into(), no.into()])
    }
}

macro_rules! methods {
    ($($(#[$doc:meta])+ $name:ident($($other:ident),*) = $op:ident;)*) => {
        impl Tensor {$(
            $(#[$doc])+
            #[allow(clippy::extra_unused_lifetimes)]
            pub fn $name<'a>(&self $(, $other: impl Into<Operand<'a>>)*) -> Result<Self> {
                pointwise(Pointwise::$op, &[self.into() $(, $other.into())*])
            }
        )*}
    };
}

methods! {
    /// The elementwise sum.
    add(other) = Add;
    /// The elementwise difference.
    sub(other) = Sub;
    /// The elementwise product.
    mul(other) = Mul;
    /// The elementwise quotient, which is floating-point even for integers.
    div(other) = Div;
    /// Each element to a power.
    pow(exponent) = Pow;
    /// The larger of each pair, or NaN if either is.
    maximum(other) = Maximum;
    /// The smaller of each pair, or NaN if either is.
    minimum(other) = Minimum;
    /// Each element, kept between two bounds.
    clamp(low, high) = Clamp;
    /// Where the elements are equal.
    eq(other) = Eq;
    /// Where the elements differ.
    ne(other) = Ne;
    /// Where its element is the smaller.
    lt(other) = Lt;
    /// Where its element is not the larger.
    le(other) = Le;
    /// Where its element is the larger.
    gt(other) = Gt;
    /// Where its element is not the smaller.
    ge(other) = Ge;
    /// Each element negated.
    neg() = Neg;
    /// Each element's magnitude.
    abs() = Abs;
    /// Each element squared.
    square() = Square;
    /// Each element's square root.
    sqrt() = Sqrt;
    /// One over each element's square root.
    rsqrt() = Rsqrt;
    /// `e` to the power of each element.
    exp() = Exp;
    /// Each element's natural logarithm.
    log() = Log;
    /// Each element's sine.
    sin() = Sin;
    /// Each element's cosine.
    cos() = Cos;
    /// Each element's hyperbolic tangent.
    tanh() = Tanh;
    /// `1 / (1 + exp(-x))`.
    sigmoid() = Sigmoid;
    /// `max(x, 0)`, keeping NaN.
    relu() = Relu;
    /// `x` where it is positive, and `slope * x` elsewhere.
    leaky_relu(slope) = LeakyRelu;
    /// `x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere.
    elu(alpha) = Elu;
    /// `x * sigmoid(x)`.
    silu() = Silu;
    /// `x` times the standard normal distribution function of `x`.
    gelu() = Gelu;
}
