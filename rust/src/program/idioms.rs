//! Recognises what exporters and models spell out: gates, SiLU, GELU and norms.

use std::f64::consts::FRAC_1_SQRT_2;

use super::norms::{NormAlong, RegroupedNorm};
use super::{Kernel, Program, Step};
use crate::backend::Pointwise;
use crate::base::DType;
use crate::ops::{Op, ReduceOp, SampleNorm};
use crate::tensor::Arg;

/// What takes the place of a step: a kernel and its inputs.
type Rewrite = (Kernel, Vec<Option<usize>>);

/// With `beyond_files`, the result may hold ops that no graph does.
pub fn recognise(program: &mut Program, beyond_files: bool) {
    for index in 0..program.steps.len() {
        let reader = Reader { steps: &program.steps, root: index };
        let rewrite = (reader.gelu().or_else(|| reader.layer_norm(beyond_files)))
            .or_else(|| reader.affine_norm())
            .or_else(|| reader.group_norm().filter(|_| beyond_files));
        if let Some(rewrite) = rewrite {
            (program.steps[index].kernel, program.steps[index].inputs) = rewrite;
        }
    }
    program.drop_unused();
    // A gate whose sigmoid is needed anyway would compute it twice.
    let readers = program.sole_readers();
    for index in 0..program.steps.len() {
        if let Some(rewrite) = (Reader { steps: &program.steps, root: index }).gate(&readers) {
            (program.steps[index].kernel, program.steps[index].inputs) = rewrite;
        }
    }
    program.drop_unused();
}

fn pointwise(op: Pointwise, inputs: &[usize]) -> Rewrite {
    (Kernel::Plain(Op::Pointwise(op.into())), inputs.iter().copied().map(Some).collect())
}

/// Looks back from one step, through values of its dtype.
struct Reader<'a> {
    steps: &'a [Step],
    root: usize,
}

impl Reader<'_> {
    fn op(&self, value: usize) -> Option<&Op> {
        let step = &self.steps[value];
        let is_alike = step.dtype == self.steps[self.root].dtype && step.dtype.is_float();
        if let (Kernel::Plain(op), true) = (&step.kernel, is_alike) { Some(op) } else { None }
    }

    /// The tensors that a value is made from, all of its own dtype, or numbers.
    fn operands<const N: usize>(&self, value: usize, op: Pointwise) -> Option<[usize; N]> {
        matches!(self.op(value)?, Op::Pointwise(own) if own.name == op).then_some(())?;
        let is_alike = |&input: &usize| {
            self.steps[input].dtype == self.steps[value].dtype || self.number(input).is_some()
        };
        let inputs = self.steps[value].inputs.iter().map(|input| input.filter(is_alike));
        inputs.collect::<Option<Vec<_>>>()?.try_into().ok()
    }

    /// Both orders of the operands of an op for which that does not matter.
    fn either(&self, value: usize, op: Pointwise) -> impl Iterator<Item = [usize; 2]> {
        self.operands(value, op).into_iter().flat_map(|[a, b]| [[a, b], [b, a]])
    }

    fn number(&self, value: usize) -> Option<f64> {
        match self.steps[value].known()? {
            Arg::Number(number) => Some(number.value().to_f64()),
            Arg::Tensor(array) if array.layout.numel() == 1 => {
                array.item().ok().map(|x| x.to_f64())
            }
            _ => None,
        }
    }

    /// Whether a number is this one, apart from the rounding of the root's dtype.
    fn is_about(&self, number: f64, meant: f64) -> bool {
        let is_wide = self.steps[self.root].dtype == DType::F64;
        (number / meant - 1.0).abs() < if is_wide { 1e-15 } else { 2e-7 }
    }

    /// Whether a value is a tensor that could stand for the root, for inputs of any size.
    fn is_like_root(&self, value: usize) -> bool {
        let [own, root] = [value, self.root].map(|value| &self.steps[value]);
        (own.dtype, &own.shape) == (root.dtype, &root.shape) && own.known().is_none()
    }

    /// A value as a number times at most a few others.
    fn factors(&self, value: usize, depth: usize) -> (f64, Vec<usize>) {
        let deeper = |value| self.factors(value, depth - 1);
        if let Some(number) = self.number(value) {
            return (number, vec![]);
        }
        match (self.operands(value, Pointwise::Mul), self.operands(value, Pointwise::Div)) {
            (Some([a, b]), _) if depth > 0 => {
                let (a, b) = (deeper(a), deeper(b));
                (a.0 * b.0, [a.1, b.1].concat())
            }
            (_, Some([a, b])) if depth > 0 && self.number(b).is_some() => {
                (deeper(a).0 / deeper(b).0, deeper(a).1)
            }
            _ => (1.0, vec![value]),
        }
    }

    /// `x * 0.5 * (1 + erf(x / √2))`, in any order.
    fn gelu(&self) -> Option<Rewrite> {
        let argument = |sum: usize| {
            let is_one = |[one, _]: &[usize; 2]| self.number(*one) == Some(1.0);
            let [_, erf] = self.either(sum, Pointwise::Add).find(is_one)?;
            let [scaled] = self.operands(erf, Pointwise::Erf)?;
            let (factor, x) = self.factors(scaled, 1);
            (self.is_about(factor, FRAC_1_SQRT_2) && x.len() == 1).then(|| x[0])
        };
        let (0.5, factors) = self.factors(self.root, 2) else { return None };
        let &[a, b] = &factors[..] else { return None };
        let [x, _] = [[a, b], [b, a]].into_iter().find(|&[x, sum]| argument(sum) == Some(x))?;
        self.is_like_root(x).then(|| pointwise(Pointwise::Gelu, &[x]))
    }

    /// `x * sigmoid(b)`, and `tanh(x) * sigmoid(b)`.
    fn gate(&self, readers: &[Option<usize>]) -> Option<Rewrite> {
        let inside = |value: usize, op| {
            let [input] = self.operands(value, op).filter(|_| readers[value] == Some(self.root))?;
            Some(input)
        };
        let gated = |[x, gate]: [usize; 2]| {
            // The gate of a whole channel is not worth computing for each of its pixels.
            let is_small = self.steps[gate].shape != self.steps[self.root].shape;
            let is_tensor =
                self.steps[x].dtype == self.steps[self.root].dtype && self.number(x).is_none();
            Some((x, inside(gate, Pointwise::Sigmoid).filter(|_| is_tensor && !is_small)?))
        };
        let (x, gate) = self.either(self.root, Pointwise::Mul).find_map(gated)?;
        Some(match inside(x, Pointwise::Tanh) {
            Some(x) => pointwise(Pointwise::TanhGate, &[x, gate]),
            None if x == gate => pointwise(Pointwise::Silu, &[x]),
            None => pointwise(Pointwise::Gate, &[x, gate]),
        })
    }

    /// The input of a reduction that keeps its axes, and those axes in order.
    fn reduced(&self, value: usize, summary: ReduceOp) -> Option<(usize, Vec<isize>)> {
        let Op::Reduce(op) = self.op(value)? else { return None };
        let mut axes = op.axes.to_vec();
        axes.sort();
        // A file may count them from the end, and a lone number has an axis 0.
        let are_plain = axes.iter().all(|&axis| (axis as usize) < self.steps[value].shape.len());
        let fits = op.name == summary && op.keep && op.correction == 0.0 && are_plain;
        self.steps[value].inputs[0].filter(|_| fits).zip(Some(axes))
    }

    /// For `x - mean(x)`: `x`, and the axes.
    fn centred(&self, value: usize) -> Option<(usize, Vec<isize>)> {
        let [x, mean] = self.operands(value, Pointwise::Sub)?;
        self.reduced(mean, ReduceOp::Mean).filter(|(of, _)| *of == x)
    }

    fn variance(&self, value: usize) -> Option<(usize, Vec<isize>)> {
        self.reduced(value, ReduceOp::Var).or_else(|| {
            let (squares, axes) = self.reduced(value, ReduceOp::Mean)?;
            let power = self
                .operands(squares, Pointwise::Pow)
                .filter(|[_, n]| self.number(*n) == Some(2.0));
            let product = self.operands(squares, Pointwise::Mul).filter(|[a, b]| a == b);
            let [root] = self
                .operands(squares, Pointwise::Square)
                .or(power.or(product).map(|[x, _]| [x]))?;
            self.centred(root).filter(|(_, own)| *own == axes)
        })
    }

    /// `(x - mean(x)) / sqrt(var(x) + eps)`.
    fn layer_norm(&self, beyond_files: bool) -> Option<Rewrite> {
        let under =
            |op| move |[top, root]: [usize; 2]| Some((top, self.operands::<1>(root, op)?[0]));
        let divided = self.operands(self.root, Pointwise::Div).and_then(under(Pointwise::Sqrt));
        let (top, sum) = divided
            .or_else(|| self.either(self.root, Pointwise::Mul).find_map(under(Pointwise::Rsqrt)))?;
        let with_eps = |[variance, eps]: [usize; 2]| self.variance(variance).zip(self.number(eps));
        let (of, eps) = self.either(sum, Pointwise::Add).find_map(with_eps)?;
        let (x, axes) = self.centred(top).filter(|own| *own == of && self.is_like_root(own.0))?;
        let (rank, count) = (self.steps[x].shape.len() as isize, axes.len());
        let kernel = match axes[..] {
            [first, ..] if first + count as isize == rank => {
                Kernel::Plain(Op::LayerNorm(SampleNorm::layer(count, eps)))
            }
            [axis] if beyond_files => Kernel::Derived(Box::new(NormAlong { axis, eps })),
            _ => return None,
        };
        Some((kernel, vec![Some(x), None, None]))
    }

    /// A layer norm, and then the weight or the bias that it lacks.
    fn affine_norm(&self) -> Option<Rewrite> {
        [(Pointwise::Mul, 1), (Pointwise::Add, 2)].into_iter().find_map(|(op, place)| {
            self.either(self.root, op).find_map(|[norm, values]| {
                let own @ Op::LayerNorm(SampleNorm { axes: Some(axes), .. }) = self.op(norm)?
                else {
                    return None;
                };
                let (Step { shape, inputs, .. }, known) =
                    (&self.steps[norm], self.steps[values].known()?);
                // A size of 1 might broadcast to others.
                let last = &shape[shape.len() - axes..];
                let fits = known.tensor()?.shape() == last && !last.contains(&1);
                let mut inputs = inputs.clone();
                inputs.resize(3, None);
                let is_free = inputs[place..].iter().all(Option::is_none);
                inputs[place] = Some(values);
                (fits && is_free && self.is_like_root(inputs[0]?))
                    .then(|| (Kernel::Plain(own.clone()), inputs))
            })
        })
    }

    /// A norm of each channel between two reshapes, which is how ONNX files hold a group norm.
    fn group_norm(&self) -> Option<Rewrite> {
        let first_input = |value: usize| self.steps[value].inputs.first().copied().flatten();
        let (norm, rows) = (first_input(self.root)?, first_input(first_input(self.root)?)?);
        let (
            Op::Reshape(after),
            Op::GroupNorm(op @ SampleNorm { axes: None, .. }),
            Op::Reshape(before),
        ) = (self.op(self.root)?, self.op(norm)?, self.op(rows)?)
        else {
            return None;
        };
        let derived =
            RegroupedNorm { before: before.clone(), norm: op.clone(), after: after.clone() };
        let mut inputs = self.steps[norm].inputs.clone();
        inputs[0] = first_input(rows);
        Some((Kernel::Derived(Box::new(derived)), inputs))
    }
}
