//! The one way to run an op.
//!
//! Each input is read once, so the arrays that a kernel gets are those that `infer` has checked,
//! whatever a hook or another thread does to the tensors meanwhile.

use smallvec::SmallVec;

use super::history::Edges;
use super::nominal::Nominal;
use super::observer::{self, Observer, observe};
use super::{
    Arg, Edge, Inputs, Operator, Output, Outputs, Results, Saving, Tensor, is_grad_enabled,
};
use crate::base::{CollectFew, Device, ErrorKind, Layout, Result, Spec, Tuple, ensure};
use crate::storage::Array;
use crate::storage::queue::{self, Opaque};

/// The memory of an op's outputs.
pub type Arrays = SmallVec<[Array; 1]>;

/// Runs an op that has one result.
pub fn apply(mut op: impl Operator, args: &[Arg<&Tensor>]) -> Result<Tensor> {
    Ok(apply_all(&mut op, args)?.swap_remove(0))
}

/// Checks and runs an op, and records it for the backward pass and for this thread's observer.
pub fn apply_all(op: &mut dyn Operator, args: &[Arg<&Tensor>]) -> Result<Results> {
    let mut call = Call::read(args);
    let specs = call.inputs.specs();
    let (outputs, has_kernel) = (op.infer(&specs)?, op.has_kernel(&specs));
    drop(specs);
    let (op, observer) = (&*op, observer::current());
    if let Some(observer) = &observer {
        op.obstacle().map_or(Ok(()), |why| Err(observer.refuse(&why)))?;
        if !observer.takes(op) {
            return call.decompose(op, &outputs, Some(&**observer)).map_err(|error| {
                let lacks_it = error.kind() == ErrorKind::Unsupported;
                if lacks_it {
                    observer.refuse(&format!("a recorded graph cannot hold {}", op.name()))
                } else {
                    error
                }
            });
        }
    }
    let results = observe(None, || match has_kernel {
        true => call.run(op, outputs),
        false => call.decompose(op, &outputs, None),
    })?;
    observer.map_or(Ok(()), |observer| observer.record(op, args, &results)).map(|()| results)
}

/// Checks and runs an op on values that have no history, while nobody observes.
pub fn execute(op: &mut dyn Operator, inputs: &mut Inputs<Array>) -> Result<Arrays> {
    let specs = inputs.specs();
    let (outputs, has_kernel) = (op.infer(&specs)?, op.has_kernel(&specs));
    drop(specs);
    if has_kernel {
        op.arrange(inputs)?;
        return launch(op, inputs, outputs);
    }
    let tensors = inputs.args.iter().map(|arg| arg.map(|array| array.clone().into())).collect();
    Ok(op.decompose(&tensors)?.iter().map(Tensor::array).collect())
}

/// Like [`execute`], for an op with a kernel and one result, which goes to the caller's memory.
pub fn execute_into(
    op: &mut dyn Operator,
    inputs: &mut Inputs<Array>,
    output: &Array,
) -> Result<()> {
    let specs = inputs.specs();
    let fits = match &op.infer(&specs)?[..] {
        [Output::New(spec)] if (spec.shape(), spec.dtype) == (output.shape(), output.dtype) => {
            op.has_kernel(&specs) && (op.writes_anywhere() || spec.layout.matches(&output.layout))
        }
        _ => false,
    };
    drop(specs);
    ensure!(
        fits,
        Value,
        "{}: its result does not fit the memory that was planned for it",
        op.name()
    );
    op.arrange(inputs).and_then(|()| op.run(inputs, std::slice::from_ref(output)))
}

#[inline(always)]
fn launch(op: &dyn Operator, inputs: &Inputs<Array>, outputs: Outputs) -> Result<Arrays> {
    let mut arrays = Arrays::new();
    for output in outputs {
        arrays.push(match output {
            Output::New(spec) if spec.device != Device::Cpu && op.defers() => {
                Array::unallocated(spec)?
            }
            Output::New(spec) | Output::Saved(spec) => Array::allocate(spec)?,
            Output::View(layout) => view(op, inputs.get(0)?, layout)?,
            Output::Alias(input) => inputs.get(input)?.clone(),
        });
    }
    match op.run(inputs, &arrays) {
        Err(_) if queue::is_capturing() => leave_to_plan(op, inputs, &arrays),
        outcome => outcome.map(|()| arrays),
    }
}

/// Leaves an op that needs the values of its inputs to each run of the plan that is being captured.
#[cold]
fn leave_to_plan(op: &dyn Operator, inputs: &Inputs<Array>, abandoned: &[Array]) -> Result<Arrays> {
    let outputs = abandoned.iter().map(|output| Array::allocate(output.spec().clone()));
    let outputs = outputs.collect::<Result<Arrays>>()?;
    queue_run(op, inputs, &outputs).map(|()| outputs)
}

/// Has the queue call `run` again later, if it would now have to wait for an input, and returns whether
/// it has. That call is on any thread, so `run` must depend on nothing but its op and its arrays, and
/// fail only for lack of memory.
#[inline]
pub fn postpone(op: &dyn Operator, inputs: &Inputs<Array>, outputs: &[Array]) -> Result<bool> {
    match queue::takes_opaque(inputs.tensors(), outputs) {
        true => queue_run(op, inputs, outputs).map(|()| true),
        false => Ok(false),
    }
}

fn queue_run(op: &dyn Operator, inputs: &Inputs<Array>, outputs: &[Array]) -> Result<()> {
    let (op, forms): (_, Vec<_>) = (op.boxed(), inputs.args.iter().map(|x| x.map(drop)).collect());
    let work = Opaque::new(move |arrays, outputs| {
        let mut arrays = arrays.iter().cloned();
        let filled = |form: &Arg<()>| form.map(|()| arrays.next().expect("one for each tensor"));
        observe(None, || op.run(&forms.iter().map(filled).collect(), outputs))
    });
    let (sources, results): (Vec<_>, Vec<_>) =
        (inputs.tensors().collect(), outputs.iter().collect());
    queue::submit_opaque(work, &sources, &results)
}

fn view(op: &dyn Operator, base: &Array, layout: Layout) -> Result<Array> {
    ensure!(
        base.storage().holds(&layout, base.dtype),
        Value,
        "{}: shape {}, strides {} and offset {} reach past a storage of {} elements",
        op.name(),
        Tuple(&layout.shape),
        Tuple(&layout.strides),
        layout.offset,
        base.storage().bytes() / base.dtype.size()
    );
    Ok(base.with_layout(layout))
}

/// The inputs of an op, as they were when it began.
struct Call<'a> {
    args: &'a [Arg<&'a Tensor>],
    inputs: Inputs<Array>,
    /// Empty if no gradient is recorded.
    edges: Edges,
    /// By input, for those whose layout is not the one that PyTorch would have.
    nominals: SmallVec<[(usize, Nominal); 2]>,
}

impl<'a> Call<'a> {
    #[inline(always)]
    fn read(args: &'a [Arg<&'a Tensor>]) -> Self {
        let inputs = Inputs { args: SmallVec::with_capacity(args.len()), is_differentiated: false };
        let mut call = Self { args, inputs, edges: Edges::new(), nominals: SmallVec::new() };
        let with_history = is_grad_enabled();
        for (index, arg) in args.iter().enumerate() {
            call.inputs.args.push(arg.map(|tensor| {
                let (array, nominal, edge) = tensor.read(with_history);
                if let Some(nominal) = nominal {
                    call.nominals.push((index, nominal));
                }
                if edge.is_some() {
                    if call.edges.is_empty() {
                        call.edges = args.iter().map(|_| None).collect_few();
                    }
                    call.edges[index] = edge;
                }
                array
            }));
        }
        call.inputs.is_differentiated = !call.edges.is_empty();
        call
    }

    fn nominal(&self, input: usize) -> Option<&Nominal> {
        self.nominals.iter().find(|(index, _)| *index == input).map(|(_, nominal)| nominal)
    }

    /// For a result in new memory.
    fn nominal_of(&self, op: &dyn Operator, result: &Spec) -> Option<Nominal> {
        let inputs = self.inputs.args.iter().enumerate().filter_map(|(index, arg)| {
            Some(self.nominal(index).map_or(&arg.tensor()?.layout, Nominal::layout))
        });
        Nominal::of_result(&result.layout, op.nominal_order(), inputs)
    }

    fn run(&mut self, op: &dyn Operator, outputs: Outputs) -> Result<Results> {
        let new = |output: &Output| matches!(output, Output::New(_) | Output::Saved(_));
        // What PyTorch would do follows from the inputs as they came.
        let mut nominals = SmallVec::<[Option<Nominal>; 2]>::new();
        for (index, output) in outputs.iter().enumerate() {
            match output {
                Output::New(spec) => nominals.push(self.nominal_of(op, spec)),
                Output::Alias(input) => nominals.push(self.nominal(*input).cloned()),
                Output::View(_) if index == 0 => nominals = self.nominal_views(op, outputs.len()),
                _ => {}
            }
        }
        if outputs.iter().all(new) && !op.has_state() {
            self.inputs.args.iter_mut().for_each(skip_lazy_copy);
        }
        op.arrange(&mut self.inputs)?;
        let is_float = |output: &Output| !matches!(output, Output::New(x) if !x.dtype.is_float());
        let mut saving = (!self.edges.is_empty() && outputs.iter().any(is_float))
            .then(|| Saving::new(&self.inputs, std::mem::take(&mut self.edges)));
        // Before the kernel, or another thread's write in between would go unnoticed.
        saving.iter_mut().for_each(|saving| op.save(saving));
        let is_view = matches!(outputs.first(), Some(Output::View(_)));
        let base = self.args.first().and_then(Arg::tensor).copied().filter(|_| is_view);
        let arrays = launch(op, &self.inputs, outputs)?;

        let node = saving.map(|saving| saving.finish(op, &arrays, nominals.len()));
        let mut results = Results::new();
        for (output, (array, nominal)) in arrays.into_iter().zip(&mut nominals).enumerate() {
            let node = node.as_ref().filter(|_| array.dtype.is_float());
            let edge = node.map(|node| Edge { node: node.clone(), output });
            results.push(Tensor::assemble(array, nominal.take(), edge, base.map(Tensor::new_view)));
        }
        Ok(results)
    }

    /// The views that `op` takes of the first input, had that PyTorch's layout.
    fn nominal_views(&self, op: &dyn Operator, count: usize) -> SmallVec<[Option<Nominal>; 2]> {
        let views = self.nominal(0).zip(self.inputs.optional(0));
        let views = views.and_then(|(nominal, array)| nominal.views(op, array));
        views.unwrap_or_else(|| (0..count).map(|_| None).collect_few())
    }

    fn decompose(
        &self,
        op: &dyn Operator,
        outputs: &[Output],
        observer: Option<&dyn Observer>,
    ) -> Result<Results> {
        let alias = |tensor: Tensor, other: &Tensor| {
            observer.inspect(|observer| observer.alias(&tensor, other));
            tensor
        };
        let snapshots = self.inputs.args.iter().enumerate().map(|(index, arg)| {
            arg.map(|array| {
                let (nominal, edge) = (self.nominal(index), self.edges.get(index).cloned());
                let snapshot =
                    Tensor::assemble(array.clone(), nominal.cloned(), edge.flatten(), None);
                alias(snapshot, self.args[index].tensor().expect("it was read from a tensor"))
            })
        });
        let mut results = op.decompose(&snapshots.collect())?;
        for (result, output) in results.iter_mut().zip(outputs) {
            // A new result is no view, even if the last of the parts made one.
            if let Output::New(_) = output {
                let (array, _, edge) = result.read(true);
                let nominal = self.nominal_of(op, &array);
                *result = alias(Tensor::assemble(array, nominal, edge, None), result);
            }
        }
        Ok(results)
    }
}

fn skip_lazy_copy(arg: &mut Arg<Array>) {
    if let Arg::Tensor(array) = arg
        && let Some(original) = array.original()
    {
        *array = original;
    }
}
