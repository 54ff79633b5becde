//! Elementwise ops: broadcasting and promotion around the table of formulas.

use super::operand::{promoted, result_order};
use super::prelude::*;
use super::{Operand, chained, derivative, fusion, pool_grad, queued};
use crate::backend::{Domain, Pointwise};
use crate::base::broadcast_shapes;
use crate::storage::{Input, launch_as_stored, queue};
use crate::tensor::execute;

type Args<'a> = SmallVec<[Arg<&'a Tensor>; 4]>;

/// A row of the table, on operands that broadcast against each other.
#[derive(Clone, Serialize, Deserialize)]
pub struct Elementwise {
    pub name: Pointwise,
    /// The dtype that it works in, once `infer` has run.
    #[serde(skip)]
    pub compute: DType,
    /// In a file, one that worked in place has the dtype of its target.
    #[serde(skip)]
    result: Option<DType>,
}

impl From<Pointwise> for Elementwise {
    fn from(name: Pointwise) -> Self {
        Self { name, compute: DType::F32, result: None }
    }
}

impl Operator for Elementwise {
    fn name(&self) -> &str {
        self.name.name()
    }

    fn infer(&mut self, inputs: &Inputs<&Spec>) -> Result<Outputs> {
        let (name, arity) = (self.name.name(), self.name.inputs().len());
        let got = inputs.args.iter().filter(|arg| !matches!(arg, Arg::Absent)).count();
        ensure!(
            [got, inputs.args.len()] == [arity; 2],
            Type,
            "{name}: takes {arity} operands, not {got}"
        );
        let result;
        (self.compute, result) = dtypes(self.name, &inputs.args)?;

        // A lone number on the host may meet tensors anywhere.
        let mut placed = inputs.tensors().filter(|x| x.rank() > 0 || x.device != Device::Cpu);
        let device = placed.next().map_or(Device::Cpu, |first| first.device);
        if let Some(other) = placed.map(|x| x.device).find(|&other| other != device) {
            bail!(
                Device,
                "{name}: got tensors on {device} and {other}; move them to one device with to()"
            );
        }
        let (dtype, mut layouts) =
            (self.result.unwrap_or(result), inputs.tensors().map(|x| &x.layout));
        // As a rule all lie alike, and there is nothing to work out.
        if let Some(first) = layouts.next()
            && layouts.all(|other| other.shape == first.shape && other.strides == first.strides)
        {
            let layout = Layout::dense(&first.shape, &first.order())?;
            return new_output(Spec { layout, dtype, device });
        }
        let shape = inputs
            .tensors()
            .try_fold(Dims::new(), |all, x| broadcast_shapes(name, &all, x.shape()))?;
        let layouts = inputs.tensors().filter_map(|x| x.layout.broadcast_to(&shape));
        let layout = Layout::dense(&shape, &result_order(shape.len(), layouts))?;
        new_output(Spec { layout, dtype, device })
    }

    fn save(&self, saving: &mut Saving) {
        derivative::save(self.name, saving);
        fusion::note_activation(self.name, saving);
    }

    fn writes_anywhere(&self) -> bool {
        true
    }

    fn run(&self, inputs: &Inputs<Array>, outputs: &[Array]) -> Result<()> {
        let (op, output) = (self.name, &outputs[0]);
        let is_new = inputs.optional(0).is_some_and(|first| !first.starts_with(output));
        if is_new && (fusion::run(op, inputs, output)? || pool_grad::mask(op, inputs, output)?) {
            return Ok(());
        }
        self.check_divisor(inputs)?;
        // Plans fuse only float32, but masks and counts need not stop the queue.
        let is_fusible = || inputs.tensors().chain([output]).all(|x| x.dtype == DType::F32);
        if is_new && queue::current().is_some() && !is_fusible() && postpone(self, inputs, outputs)?
        {
            return Ok(());
        }
        let rounds = self.compute.is_half() && op.domain() == Domain::Test;
        let mut sources = SmallVec::<[Input; 4]>::new();
        for arg in &inputs.args {
            let mut source = match arg {
                Arg::Tensor(array) if array.device != output.device => Input::Scalar(array.item()?),
                Arg::Tensor(array) => Input::Array(array.clone()),
                Arg::Number(number) => Input::Scalar(number.value()),
                Arg::Absent => continue,
            };
            if rounds {
                round_to(self.compute, &mut source)?;
            }
            if let Input::Array(array) = &mut source
                && array.shape() != output.shape()
            {
                *array = array.broadcast_to(op.name(), output.shape())?;
            }
            sources.push(source);
        }
        let is_chainable = is_new && output.device != Device::Cpu && self.compute == output.dtype;
        if is_chainable && chained::map(op, &sources, output)? {
            return Ok(());
        }
        map(op, self.compute, &sources, Out(output))
    }

    fn gradient(&self, back: &Backward) -> Result<Gradients> {
        fusion::activation_gradient(back)?.map_or_else(|| derivative::gradient(self.name, back), Ok)
    }

    fn nominal_order(&self) -> NominalOrder {
        NominalOrder::LikeInputs
    }

    fn place(&mut self, dtype: DType, _: Device) {
        self.result = Some(dtype);
    }
}

impl Elementwise {
    fn check_divisor(&self, inputs: &Inputs<Array>) -> Result<()> {
        use Pointwise::{FloorDivide, Fmod, LogicalNot, Remainder, TruncDivide};
        if self.compute.is_float()
            || !matches!(self.name, FloorDivide | TruncDivide | Remainder | Fmod)
        {
            return Ok(());
        }
        let mut divisor = inputs.args[1..].iter().cloned().collect();
        let zeros = Tensor::from(execute(&mut Self::from(LogicalNot), &mut divisor)?.remove(0));
        let has_zero = zeros.any(&[], false)?.item()? == true.into();
        ensure!(!has_zero, Value, "{}: integer division by zero", self.name());
        Ok(())
    }
}

/// The kernel, for inputs that have the output's shape.
pub(super) fn map(op: Pointwise, compute: DType, inputs: &[Input], output: Out) -> Result<()> {
    if queued::is_on(output.0) && compute == DType::F32 && queued::map(op, inputs, output.0)? {
        return Ok(());
    }
    let args = (inputs.iter().collect_few::<[_; 4]>(), output);
    launch_as_stored(op.name(), args, |backend, (inputs, output)| {
        kernel!(backend.map(op, compute, &inputs, output))
    })
}

/// What is compared with a 16-bit float is rounded like it, so that `full(0.1) == 0.1`.
#[cold]
fn round_to(half: DType, input: &mut Input) -> Result<()> {
    match input {
        Input::Scalar(value) => *value = half.comparable(value.to_f64()).into(),
        Input::Array(array) if array.dtype == half => {}
        Input::Array(array) => *array = array.converted(half, array.device)?,
    }
    Ok(())
}

/// The dtype to compute in, and that of the result.
fn dtypes(op: Pointwise, operands: &[Arg<&Spec>]) -> Result<(DType, DType)> {
    use Pointwise::{Neg, Pow, Sub, Where};
    let (name, dtype_of) = (op.name(), |some| promoted(some, |x: &&Spec| (x.dtype, x.rank())));
    let common = dtype_of(&operands[usize::from(op == Where)..]);
    if common.is_float() {
        ensure!(op.domain() != Domain::Bits, Type, "{name}: takes integers or bools, not {common}");
    }
    match (op, operands) {
        (Where, _) if dtype_of(&operands[..1]) != DType::Bool => {
            bail!(Type, "where: the condition must be bool, not {}", dtype_of(&operands[..1]))
        }
        _ if common.is_float() => {}
        (Sub | Neg, _) if common == DType::Bool => {
            bail!(Type, "{name}: does not take bools; use ^ or ~, or convert them with long()")
        }
        (Pow, [_, Arg::Number(power)]) if power.value().to_i64() < 0 => {
            bail!(Value, "pow: integers have no negative powers; convert them with float()")
        }
        _ => {}
    }
    let result =
        if op.domain() == Domain::Float && !common.is_float() { DType::F32 } else { common };
    Ok((result.max(DType::I64), if op.domain() == Domain::Test { DType::Bool } else { result }))
}

/// The op as it is run: perhaps a cheaper one that gives the same result.
fn simplified(op: Pointwise, args: &mut Args) -> Elementwise {
    let cheaper = match (op, &mut args[..]) {
        (Pointwise::Pow, [Arg::Tensor(base), Arg::Number(power)])
            if base.dtype().is_float() && !power.has_formula() =>
        {
            match power.value().to_f64() {
                2.0 => Some(Pointwise::Square),
                0.5 => Some(Pointwise::Sqrt),
                -0.5 => Some(Pointwise::Rsqrt),
                -1.0 => Some(Pointwise::Reciprocal),
                _ => None,
            }
        }
        (Pointwise::BitwiseNot, [Arg::Tensor(mask)]) if mask.dtype() == DType::Bool => {
            Some(Pointwise::LogicalNot)
        }
        // Its gradient looks for outputs that equal a bound, so the bounds are rounded as they are.
        (Pointwise::Hardtanh, [Arg::Tensor(input), Arg::Number(low), Arg::Number(high)])
            if input.dtype().is_half() =>
        {
            for bound in [low, high] {
                *bound =
                    input.dtype().comparable(bound.pin("hardtanh rounds a size").to_f64()).into();
            }
            None
        }
        _ => None,
    };
    cheaper.inspect(|_| args.truncate(1)).unwrap_or(op).into()
}

/// Applies a row of the table to operands that broadcast against each other.
pub fn elementwise<'a>(
    op: Pointwise,
    operands: impl IntoIterator<Item = Arg<&'a Tensor>>,
) -> Result<Tensor> {
    let mut args: Args = operands.into_iter().collect_few();
    // Two products take a fraction of the time. In 16 bits they would round twice too coarsely.
    if let (Pointwise::Pow, [Arg::Tensor(base), Arg::Number(power)]) = (op, &args[..])
        && matches!(base.dtype(), DType::F32 | DType::F64)
        && !power.has_formula()
        && power.value().to_f64() == 3.0
    {
        return base.square()?.mul(*base);
    }
    apply(simplified(op, &mut args), &args)
}

/// Like [`elementwise`], for numbers without formulas.
pub fn pointwise(op: Pointwise, operands: &[Operand]) -> Result<Tensor> {
    elementwise(op, operands.iter().map(|&operand| operand.into()))
}

impl Tensor {
    /// Applies a row of the table in place, with this tensor as the first operand.
    #[doc(hidden)]
    pub fn update<'a>(
        &'a self,
        op: Pointwise,
        others: impl IntoIterator<Item = Arg<&'a Self>>,
    ) -> Result<()> {
        let mut args = [self.into()].into_iter().chain(others).collect_few();
        let op = simplified(op, &mut args);
        let name = op.name;
        self.write(op, &args, |inputs| {
            let waits =
                |x: &Array| x.is_queued() || (queue::current().is_some() && chained::is_chained(x));
            fusion::applies(name, inputs) || inputs.optional(0).is_some_and(waits)
        })
    }

    /// Adds to its values.
    pub fn add_in_place<'a>(&self, other: impl Into<Operand<'a>>) -> Result<()> {
        self.update(Pointwise::Add, [other.into().into()])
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
