//! The elementwise part of a step, forward and backward.

use super::matrix::Matrix;
use crate::backend::Cell;
use crate::cpu::math;
use crate::cpu::number::Number;
use crate::cpu::simd::{Float, Kernels, MAX_LANES, Ptr, Vector, compiled_for, unroll};

/// A float with the functions that gates need.
pub trait GateMath: Float {
    fn sigmoid(self) -> Self;
    fn tanh(self) -> Self;
}

impl GateMath for f32 {
    #[inline(always)]
    fn sigmoid(self) -> Self {
        math::sigmoid(self)
    }

    #[inline(always)]
    fn tanh(self) -> Self {
        math::tanh(self)
    }
}

impl GateMath for f64 {
    #[inline(always)]
    fn sigmoid(self) -> Self {
        1.0 / (1.0 + (-self).exp())
    }

    #[inline(always)]
    fn tanh(self) -> Self {
        f64::tanh(self)
    }
}

/// Rows and columns.
pub type Extent = [usize; 2];

/// Some units of some sequences. Matrices with several gates have `units` columns for each.
#[derive(Clone, Copy)]
pub struct Forward<T> {
    pub cell: Cell,
    pub units: usize,
    /// The input's share of the gates.
    pub given: Matrix<T>,
    /// It comes with the hidden state's share of the gates, and is left with the cell's values.
    pub tape: Matrix<T>,
    /// Where the results go. For a GRU it comes with the last ones.
    pub result: Matrix<T>,
    /// An LSTM's cell, which is updated.
    pub memory: Matrix<T>,
}

/// Like [`Forward`], with the gradient of each.
#[derive(Clone, Copy)]
pub struct Backward<T> {
    pub cell: Cell,
    pub units: usize,
    pub tape: Matrix<T>,
    pub grad_given: Matrix<T>,
    /// That of the hidden state's share. Only a GRU writes it, since only there do the two differ.
    pub grad_fed_back: Matrix<T>,
    /// A GRU leaves the part of it that reaches the last results without passing the weights.
    pub grad_result: Matrix<T>,
    pub grad_memory: Matrix<T>,
}

/// The kernels of one instruction set. Every element within the extent must be valid, and those
/// that are written must be the caller's alone.
#[derive(Clone, Copy)]
pub struct Cells<T> {
    pub forward: unsafe fn(Extent, &Forward<T>),
    pub backward: unsafe fn(Extent, &Backward<T>),
    /// From the first matrix to the second.
    pub copy: unsafe fn(Extent, Matrix<T>, Matrix<T>),
    /// Adds the first matrix to the second.
    pub add: unsafe fn(Extent, Matrix<T>, Matrix<T>),
}

impl<T: GateMath> Kernels<T> for Cells<T> {
    fn compiled_for<V: Vector<Elem = T>>() -> Self {
        Self {
            forward: forward::<T, V>,
            backward: backward::<T, V>,
            copy: copy::<V>,
            add: add::<V>,
        }
    }
}

/// Applies a formula to each element of some matrices, in a function of its own.
macro_rules! map {
    ($V:ty, $extent:expr, $from:expr => $to:expr, |$inputs:pat_param| $formula:expr) => {
        compiled_for!($V, {
            map_vectors::<$V, _, _>(
                $extent,
                $from,
                $to,
                #[inline(always)]
                |$inputs| $formula,
            )
        })
    };
}

/// Rows are short, so their ends go through a whole vector too. An output may be an input.
#[inline(always)]
unsafe fn map_vectors<V: Vector, const FROM: usize, const TO: usize>(
    [rows, columns]: Extent,
    from: [Matrix<V::Elem>; FROM],
    to: [Matrix<V::Elem>; TO],
    formula: impl Fn([V::Elem; FROM]) -> [V::Elem; TO],
) {
    let mut inputs = [[V::Elem::ZERO; MAX_LANES]; FROM];
    let mut outputs = [[V::Elem::ZERO; MAX_LANES]; TO];
    // The ends come last. Their vectors reach into the next gate, and would wait for its stores.
    let whole = columns - columns % V::LANES;
    for (start, end) in [(0, whole), (whole, columns)] {
        for row in 0..rows {
            let mut column = start;
            while column < end {
                let count = columns - column;
                // SAFETY: loads and stores end with the caller's row, and the arrays hold any vector.
                unsafe {
                    unroll!(i < FROM, {
                        V::load_up_to(from[i].at(row, column).first, count)
                            .store(Ptr::to_mut(&mut inputs[i]));
                    });
                    for lane in 0..V::LANES {
                        let mut operands = [V::Elem::ZERO; FROM];
                        unroll!(i < FROM, {
                            operands[i] = inputs[i][lane];
                        });
                        let results = formula(operands);
                        unroll!(i < TO, {
                            outputs[i][lane] = results[i];
                        });
                    }
                    unroll!(i < TO, {
                        V::load(Ptr::to(&outputs[i]))
                            .store_up_to(to[i].at(row, column).first, count);
                    });
                }
                column += V::LANES;
            }
        }
    }
}

#[inline(always)]
fn blocks<T: Float, const N: usize>(matrix: Matrix<T>, units: usize) -> [Matrix<T>; N] {
    std::array::from_fn(|block| matrix.at(0, block * units))
}

unsafe fn forward<T: GateMath, V: Vector<Elem = T>>(extent: Extent, step: &Forward<T>) {
    let Forward { cell, units, given, tape, result, memory } = *step;
    let ([g0, g1, g2, g3], [t0, t1, t2, t3, t4]) = (blocks(given, units), blocks(tape, units));
    // SAFETY: each cell touches only the blocks that it has.
    unsafe {
        match cell {
            Cell::RnnTanh => map!(V, extent, [g0, t0] => [t0, result], |[given, fed_back]| {
                [(given + fed_back).tanh(); 2]
            }),
            Cell::RnnRelu => map!(V, extent, [g0, t0] => [t0, result], |[given, fed_back]| {
                [if given + fed_back <= T::ZERO { T::ZERO } else { given + fed_back }; 2]
            }),
            Cell::Gru => map!(
                V, extent, [g0, g1, g2, t0, t1, t2, result] => [t0, t1, t3, result],
                |[r, z, n, r_back, z_back, n_back, previous]| {
                    let (reset, update) = ((r + r_back).sigmoid(), (z + z_back).sigmoid());
                    let new = (n + reset * n_back).tanh();
                    [reset, update, new, new + update * (previous - new)]
                }
            ),
            Cell::Lstm => map!(
                V, extent,
                [g0, g1, g2, g3, t0, t1, t2, t3, memory] => [t0, t1, t2, t3, t4, memory, result],
                |[i, f, n, o, i_back, f_back, n_back, o_back, old]| {
                    let (enter, keep) = ((i + i_back).sigmoid(), (f + f_back).sigmoid());
                    let (new, leave) = ((n + n_back).tanh(), (o + o_back).sigmoid());
                    let memory = keep * old + enter * new;
                    [enter, keep, new, leave, old, memory, leave * memory.tanh()]
                }
            ),
        }
    }
}

unsafe fn backward<T: GateMath, V: Vector<Elem = T>>(extent: Extent, step: &Backward<T>) {
    let Backward { cell, units, tape, grad_given, grad_fed_back, grad_result, grad_memory } = *step;
    let ([g0, g1, g2, g3], [f0, f1, f2]) =
        (blocks(grad_given, units), blocks(grad_fed_back, units));
    // A GRU has four blocks of its own, so its fifth is the previous hidden state.
    let [t0, t1, t2, t3, t4] = blocks(tape, units);
    // SAFETY: each cell touches only the blocks that it has.
    unsafe {
        match cell {
            Cell::RnnTanh => map!(V, extent, [t0, grad_result] => [g0], |[result, grad]| {
                [grad * tanh_slope(result)]
            }),
            Cell::RnnRelu => map!(V, extent, [t0, grad_result] => [g0], |[result, grad]| {
                [if result <= T::ZERO { T::ZERO } else { grad }]
            }),
            Cell::Gru => map!(
                V, extent,
                [t0, t1, t2, t3, t4, grad_result] => [g0, g1, g2, f0, f1, f2, grad_result],
                |[reset, update, n_back, new, previous, grad]| {
                    let n = grad * (T::ONE - update) * tanh_slope(new);
                    let r = n * n_back * sigmoid_slope(reset);
                    let z = grad * (previous - new) * sigmoid_slope(update);
                    [r, z, n, r, z, n * reset, grad * update]
                }
            ),
            Cell::Lstm => map!(
                V, extent,
                [t0, t1, t2, t3, t4, grad_result, grad_memory] => [g0, g1, g2, g3, grad_memory],
                |[enter, keep, new, leave, old, grad, from_later]| {
                    let shown = (keep * old + enter * new).tanh();
                    let memory = from_later + grad * leave * tanh_slope(shown);
                    [
                        memory * new * sigmoid_slope(enter),
                        memory * old * sigmoid_slope(keep),
                        memory * enter * tanh_slope(new),
                        grad * shown * sigmoid_slope(leave),
                        memory * keep,
                    ]
                }
            ),
        }
    }
}

#[inline(always)]
fn sigmoid_slope<T: Float>(result: T) -> T {
    result * (T::ONE - result)
}

#[inline(always)]
fn tanh_slope<T: Float>(result: T) -> T {
    T::ONE - result * result
}

unsafe fn copy<V: Vector>(extent: Extent, from: Matrix<V::Elem>, to: Matrix<V::Elem>) {
    // SAFETY: the caller vouches for both.
    unsafe { map!(V, extent, [from] => [to], |value| value) }
}

unsafe fn add<V: Vector>(extent: Extent, from: Matrix<V::Elem>, to: Matrix<V::Elem>) {
    // SAFETY: the caller vouches for both.
    unsafe { map!(V, extent, [from, to] => [to], |[term, sum]| [sum + term]) }
}
