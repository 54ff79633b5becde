//! The computations within frames that all others are made of. Each has a kernel for the CPU, and a
//! form in ordinary ops for a GPU.
//!
//! A result takes the time axis of its first running input, so whoever moves axes must set it anew.

use super::{Argument, Builder, operand, ports};
use crate::backend::{Domain, Pointwise, Reduction};
use crate::base::{DType, Device, Dims, Layout, Result, Scalar, Spec, ensure};
use crate::cpu::stream::{self as kernels, Call, Direction, Kernel, Map};
use crate::ops::Elementwise;
use crate::program::stream::signal::{Port, Routine, Task, Work};
use crate::program::stream::timing::Timing;
use crate::storage::{Array, Input, Out, kernel, launch_as_stored};
use crate::tensor::{Arg, Inputs, Operator, Output, Tensor, execute};

/// The dtype in which sums of this one are made.
pub fn wide(dtype: DType) -> DType {
    if dtype.is_float() { dtype.widened() } else { DType::I64 }
}

/// The form for a GPU of a function of tensors.
pub fn by_ops(
    function: impl Fn(&[Tensor]) -> Result<Tensor> + Send + Sync + 'static,
) -> impl Fn(&[Array], &Array, &Call) -> Result<()> + Send + Sync + 'static {
    move |inputs, output, _| {
        let inputs: Vec<_> = inputs.iter().cloned().map(Tensor::from).collect();
        Out(output).copy_from(&function(&inputs)?.array())
    }
}

impl Builder<'_> {
    pub fn has_kernels(&self) -> bool {
        self.device == Device::Cpu
    }

    pub fn task(
        &self,
        (inputs, output): (Vec<Port>, &Layout),
        kernel: impl FnOnce(&[Port]) -> Box<dyn Kernel>,
        launch: impl Fn(&[Array], &Array, &Call) -> Result<()> + Send + Sync + 'static,
    ) -> Task {
        let routine = if self.has_kernels() {
            Routine::Cpu(kernel(&inputs))
        } else {
            Routine::Ops(Box::new(launch))
        };
        Task { inputs, output: output.clone(), routine }
    }

    /// Adds a signal whose frames each come from the same frame of the tasks' inputs.
    pub fn aligned(&mut self, tasks: Vec<Task>, layout: Layout, dtype: DType) -> Result<Port> {
        let axis = tasks.iter().flat_map(|task| &task.inputs).find_map(|port| port.axis);
        let timing = if axis.is_some() { Timing::Aligned } else { Timing::Held };
        self.add(timing, Work::Aligned(tasks), (layout, dtype, axis))
    }

    /// The result of an op on one frame of each operand.
    pub fn infer(&self, op: &mut dyn Operator, operands: &[Argument]) -> Result<Output> {
        let spec = |port: &Port| Spec {
            layout: port.layout.clone(),
            dtype: port.dtype,
            device: self.device,
        };
        let specs: Vec<_> = operands.iter().map(|operand| operand.map(spec)).collect();
        Ok(op.infer(&specs.iter().map(|spec| spec.map(|spec| spec)).collect())?.remove(0))
    }

    /// Like `infer`, for an op whose result is no view.
    pub fn result(&self, op: &mut dyn Operator, operands: &[Argument]) -> Result<Spec> {
        let Output::New(spec) = self.infer(op, operands)? else { unreachable!("it is no view") };
        Ok(spec)
    }

    /// The operands, if all are constants.
    pub fn constants(operands: &[Argument]) -> Option<Inputs<Array>> {
        let array = |port: &Port| port.constant().expect("all are constants");
        let are_constants = ports(operands).all(|port| port.constant().is_some());
        are_constants.then(|| operands.iter().map(|operand| operand.map(array)).collect())
    }

    pub fn scalar(&self, value: Scalar, dtype: DType) -> Result<Port> {
        let host = match value {
            Scalar::Float(value) => Tensor::from_slice(&[value], &[])?,
            other => Tensor::from_slice(&[other.to_i64()], &[])?,
        };
        Port::fixed(&host.array().converted(dtype, self.device)?)
    }

    pub fn broadcast(&self, port: &Port, shape: &[usize]) -> Result<Port> {
        let spec = Spec { layout: port.layout.clone(), dtype: port.dtype, device: self.device };
        Ok(port.with_layout(spec.broadcast_layout(&self.name, shape)?))
    }

    /// Copies a port to a part of a frame, to whose shape it broadcasts.
    pub fn copy(&self, from: &Port, to: &Layout, dtype: DType) -> Result<Task> {
        Ok(self.task(
            (vec![self.broadcast(from, &to.shape)?], to),
            |x| Map::kernel(None, &[(to, dtype), (&x[0].layout, x[0].dtype)]),
            |x, output, _| Out(output).copy_from(&x[0]),
        ))
    }

    /// A signal of its own that has the same values, dense in this order.
    pub fn copied(&mut self, port: &Port, order: &[usize], dtype: DType) -> Result<Port> {
        let layout = Layout::dense(port.shape(), order)?;
        if let Some(array) = port.constant() {
            let copy = Array::allocate(Spec { layout, dtype, device: self.device })?;
            return Out(&copy).copy_from(&array).and_then(|()| Port::fixed(&copy));
        }
        self.aligned(vec![self.copy(port, &layout, dtype)?], layout, dtype)
    }

    /// Like `copied`, unless the port is so already.
    pub fn arranged(&mut self, port: &Port, order: &[usize], dtype: DType) -> Result<Port> {
        let fits = port.dtype == dtype && port.layout.is_dense_in(order);
        if fits { Ok(port.clone()) } else { self.copied(port, order, dtype) }
    }

    pub fn contiguous(&mut self, port: &Port) -> Result<Port> {
        self.arranged(port, &Layout::row_major(port.rank()), port.dtype)
    }

    pub fn cast(&mut self, port: &Port, dtype: DType) -> Result<Port> {
        if port.dtype == dtype {
            Ok(port.clone())
        } else {
            self.copied(port, &port.layout.order(), dtype)
        }
    }

    /// The elements of each frame in row-major order, under another shape.
    pub fn reshaped(&mut self, port: &Port, shape: &[usize]) -> Result<Port> {
        let port = if port.layout.reshape(shape).is_some() {
            port.clone()
        } else {
            self.contiguous(port)?
        };
        Ok(port.with_layout(port.layout.reshape(shape).expect("it is contiguous")))
    }

    pub fn map(&mut self, op: Pointwise, operands: &[Argument]) -> Result<Port> {
        self.elementwise(op.into(), operands)
    }

    pub fn elementwise(&mut self, mut op: Elementwise, operands: &[Argument]) -> Result<Port> {
        if let Some(mut inputs) = Self::constants(operands) {
            return Port::fixed(&execute(&mut op, &mut inputs)?[0]);
        }
        let Spec { layout, dtype, .. } = self.result(&mut op, operands)?;
        let (name, compute, mut inputs) = (op.name, op.compute, vec![]);
        for operand in operands {
            let mut port = match operand {
                Arg::Number(number) => self.scalar(number.value(), compute.widened())?,
                other => super::port(std::slice::from_ref(other), 0)?.clone(),
            };
            // What is compared with a 16-bit float is rounded like it.
            if compute.is_half() && name.domain() == Domain::Test {
                port = self.cast(&port, compute)?;
            }
            inputs.push(self.broadcast(&port, &layout.shape)?);
        }
        let checks_divisor = Map::divides_integers(name, compute);
        self.may_fail |= checks_divisor && inputs[1].constant().is_none();
        let kernel = |inputs: &[Port]| {
            let views = inputs.iter().map(|port| (&port.layout, port.dtype));
            let views: Vec<_> = [(&layout, dtype)].into_iter().chain(views).collect();
            Map::kernel(Some((name, compute)), &views)
        };
        let launch = move |inputs: &[Array], output: &Array, _: &Call| {
            let has_zero = || Tensor::from(inputs[1].clone()).eq(0)?.any(&[], false)?.item();
            let fails = checks_divisor && has_zero()? == true.into();
            ensure!(!fails, Value, "{}: integer division by zero", name.name());
            let inputs: Vec<_> = inputs.iter().cloned().map(Input::Array).collect();
            let args = (inputs.iter().collect::<smallvec::SmallVec<[_; 4]>>(), Out(output));
            launch_as_stored(name.name(), args, |backend, (inputs, output)| {
                kernel!(backend.map(name, compute, &inputs, output))
            })
        };
        self.aligned(vec![self.task((inputs, &layout), kernel, launch)], layout, dtype)
    }

    /// Leaves the axes at size 1, and the result in the wide dtype.
    pub fn reduce(&mut self, op: Reduction, port: &Port, axes: &[usize]) -> Result<Port> {
        let (mut order, is_reduced) = (port.layout.order(), |axis: &usize| axes.contains(axis));
        let telling = |order: &Dims| -> Vec<usize> {
            order.iter().copied().filter(|&axis| port.shape()[axis] > 1).collect()
        };
        // The kernel takes one run of axes. It goes to the end of memory that it is nearer to.
        let runs = telling(&order);
        if runs.split(|axis| !is_reduced(axis)).filter(|run| !run.is_empty()).count() > 1 {
            let is_innermost = runs.last().is_some_and(is_reduced);
            order.sort_by_key(|axis| is_reduced(axis) == is_innermost);
        }
        let (input, runs) = (self.arranged(port, &order, wide(port.dtype))?, telling(&order));
        let count = |axes: &[usize]| axes.iter().map(|&axis| port.shape()[axis]).product::<usize>();
        let outer = count(&runs[..runs.iter().position(is_reduced).unwrap_or(0)]);
        let mut shape = port.layout.shape.clone();
        axes.iter().for_each(|&axis| shape[axis] = 1);
        let (layout, dtype) = (Layout::dense(&shape, &order)?, input.dtype);
        let sizes = [outer, count(axes), layout.numel() / outer];
        let task = self.task(
            (vec![input], &layout),
            |_| kernels::reduce(op, dtype, sizes),
            move |x, output, _| {
                let args = (&x[0], Out(output));
                launch_as_stored("reduce", args, |backend, (x, y)| {
                    kernel!(backend.reduce(op, x, y))
                })
            },
        );
        self.aligned(vec![task], layout, dtype)
    }

    pub fn mean(&mut self, port: &Port, axes: &[usize]) -> Result<Port> {
        let count: usize = axes.iter().map(|&axis| port.shape()[axis]).product();
        let sums = self.reduce(Reduction::Sum, port, axes)?;
        self.map(Pointwise::Div, &[operand(&sums), super::number(count)])
    }

    /// Runs a kernel on the rows along an axis, in the first dtype. The results have this length
    /// and the second dtype, and `function` gets the axis that its tensor has them along.
    pub fn by_rows(
        &mut self,
        (port, axis): (&Port, usize),
        (len, [from, to]): (usize, [DType; 2]),
        kernel: impl FnOnce([usize; 2]) -> Box<dyn Kernel>,
        function: impl Fn(&Tensor, isize) -> Result<Tensor> + Send + Sync + 'static,
    ) -> Result<Port> {
        let (order, mut shape) = (Layout::innermost(axis, port.rank()), port.layout.shape.clone());
        let (input, own) =
            (self.arranged(port, &order, from)?, std::mem::replace(&mut shape[axis], len));
        let layout = Layout::dense(&shape, &order)?;
        let task = self.task(
            (vec![input], &layout),
            |_| kernel([layout.numel() / len.max(1), own]),
            by_ops(move |x| function(&x[0], axis as isize + 1)),
        );
        self.aligned(vec![task], layout, to)
    }

    /// The result has the shape of the index, and is dense in this order.
    pub fn gather(
        &mut self,
        port: &Port,
        axis: usize,
        index: &Port,
        order: &[usize],
    ) -> Result<Port> {
        self.may_fail |= index.constant().is_none();
        let (layout, dtype) = (Layout::dense(index.shape(), order)?, port.dtype);
        let index = self.cast(index, DType::I64)?;
        let task = self.task(
            (vec![port.clone(), index], &layout),
            |x| {
                kernels::lookup(
                    Direction::Gather,
                    dtype,
                    axis,
                    [&layout, &x[1].layout, &x[0].layout],
                )
            },
            by_ops(move |x| x[0].gather(axis as isize + 1, &x[1])),
        );
        self.aligned(vec![task], layout, dtype)
    }

    /// The slices along an axis at the positions of a vector.
    pub fn index_select(&mut self, port: &Port, axis: usize, positions: &Port) -> Result<Port> {
        let positions = self.cast(positions, DType::I64)?;
        let mut layout = Layout { offset: positions.layout.offset, ..port.layout.clone() };
        layout.strides.fill(0);
        layout.shape[axis] = positions.layout.numel();
        layout.strides[axis] = positions.layout.strides.first().copied().unwrap_or(0);
        self.gather(port, axis, &positions.with_layout(layout), &port.layout.order())
    }

    pub fn scatter(
        &mut self,
        [whole, index, part]: [&Port; 3],
        axis: usize,
        adds: bool,
    ) -> Result<Port> {
        self.may_fail |= index.constant().is_none();
        let dtype = if adds { whole.dtype.widened() } else { whole.dtype };
        let (index, mut part) = (self.cast(index, DType::I64)?, self.cast(part, dtype)?);
        part.layout.shape.clone_from(&index.layout.shape);
        let layout = Layout::dense(whole.shape(), &whole.layout.order())?;
        let direction = if adds { Direction::Add } else { Direction::Put };
        let task = self.task(
            (vec![part, index], &layout),
            |x| kernels::lookup(direction, dtype, axis, [&x[0].layout, &x[1].layout, &layout]),
            move |x, output, _| {
                let [part, index, whole] = [&x[0], &x[1], output].map(|x| Tensor::from(x.clone()));
                let result =
                    whole.scattered(axis as isize + 1, &index, (&part).into(), adds, false)?;
                Out(output).copy_from(&result.array())
            },
        );
        self.aligned(vec![self.copy(whole, &layout, dtype)?, task], layout, dtype)
    }
}
