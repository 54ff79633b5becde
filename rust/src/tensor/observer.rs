//! Lets a recorder follow the ops that run on this thread.

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use super::{Arg, Operator, Size, Sizes, Tensor};
use crate::base::{Error, Result};

/// What [`apply`](super::apply) and the few other ways to change a tensor report to.
pub trait Observer: Send + Sync {
    /// Whether it records `op` as it is, and not as its decomposition.
    fn takes(&self, op: &dyn Operator) -> bool;

    /// An op that it takes has run.
    fn record(&self, op: &dyn Operator, inputs: &[Arg<&Tensor>], results: &[Tensor]) -> Result<()>;

    /// Ends the recording for this reason, even if the caller catches the error.
    fn refuse(&self, why: &str) -> Error;

    /// `tensor` now shares the memory of `other`.
    fn alias(&self, tensor: &Tensor, other: &Tensor);

    /// An op has shared `tensor`'s memory because it has no gaps. If one of these axes of size 1
    /// grew, it would have gaps, and the op would copy it.
    fn share(&self, tensor: &Tensor, axes: &[usize]);

    /// `op` is about to hand the values to code that cannot be followed.
    fn before_read(&self, op: &str, tensor: &Tensor) -> Result<()>;

    /// `target` is about to be given the values of `source`, which has its shape and dtype.
    fn before_write(&self, target: &Tensor, source: &Tensor) -> Result<()>;

    /// The number of the tensor's value, and for each axis whether its size may change.
    fn locate(&self, tensor: &Tensor) -> Option<(usize, Vec<bool>)>;

    /// The recording holds only for inputs that make `condition` 1.
    fn guard(&self, condition: Size, reason: &str);

    /// The recording holds only for inputs of the present sizes, from this axis on.
    fn pin_inputs(&self, first_axis: usize, reason: &str);
}

thread_local! {
    /// Quicker to ask than `OBSERVER`, which has a destructor.
    static IS_OBSERVED: Cell<bool> = const { Cell::new(false) };
    static OBSERVER: RefCell<Option<Arc<dyn Observer>>> = const { RefCell::new(None) };
}

/// Runs `body` with `observer` recording this thread, or with recording off for `None`.
#[inline]
pub fn observe<R>(observer: Option<Arc<dyn Observer>>, body: impl FnOnce() -> R) -> R {
    struct Outer(Option<Arc<dyn Observer>>);
    impl Drop for Outer {
        fn drop(&mut self) {
            IS_OBSERVED.set(self.0.is_some());
            drop(OBSERVER.replace(self.0.take()));
        }
    }

    let changes = IS_OBSERVED.replace(observer.is_some()) || observer.is_some();
    let _outer = changes.then(|| Outer(OBSERVER.replace(observer)));
    body()
}

/// Whether anybody records this thread.
#[inline]
pub fn is_observed() -> bool {
    IS_OBSERVED.get()
}

/// Whoever records this thread.
#[inline]
pub fn current() -> Option<Arc<dyn Observer>> {
    if is_observed() { OBSERVER.with_borrow(Clone::clone) } else { None }
}

impl Tensor {
    /// Its shape, with formulas while it is being recorded.
    #[doc(hidden)]
    pub fn sizes(&self) -> Sizes {
        let mut sizes = self.inspect(|array| Size::each(array.shape()));
        if let Some(observer) = current()
            && let Some((value, is_open)) = observer.locate(self)
        {
            for (axis, size) in
                sizes.iter_mut().enumerate().filter(|(axis, _)| is_open.get(*axis) == Some(&true))
            {
                let now = size.value().to_i64() as usize;
                *size = Size::traced(value, axis, now, Some(Arc::downgrade(&observer)));
            }
        }
        sizes
    }

    /// Code that reads a bare shape would bake it into a recording.
    #[inline]
    pub(super) fn pin_shape(&self) {
        if is_observed() {
            let reason = "forward, or an op that it calls, reads a shape as plain numbers";
            self.sizes().iter().for_each(|size| _ = size.pin(reason));
        }
    }

    /// Tells a recording that it is shared because these axes, outermost first, have no gaps.
    pub(crate) fn note_shared(&self, order: impl DoubleEndedIterator<Item = usize>) {
        let Some(observer) = current() else { return };
        let layout = self.layouts().map_or_else(|| self.layout(), |[_, nominal]| nominal);
        let (mut step, mut hiding) = (1, vec![]);
        for axis in order.rev().filter(|&axis| axis < layout.rank()) {
            match layout.shape[axis] {
                1 if layout.strides[axis] != step => hiding.push(axis),
                1 => {}
                size => step = size * layout.strides[axis],
            }
        }
        observer.share(self, &hiding);
    }

    /// Refuses to let `op` read values out of a forward pass that is being recorded.
    #[doc(hidden)]
    pub fn check_readable(&self, op: &str) -> Result<()> {
        current().map_or(Ok(()), |observer| observer.before_read(op, self))
    }
}
