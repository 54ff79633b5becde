//! Lets an observer follow the ops that run on this thread.

use std::cell::{Cell, RefCell};
use std::hash::{Hash, Hasher};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::{Instruction, Op, State, Tensor};
use crate::base::Result;

/// Among an op's inputs, `None` stands for a number or for an optional tensor that was left out.
pub trait Observer {
    /// A primitive op has run. One that works in place has its first input as its output.
    fn primitive(&self, op: &Op, inputs: &[Option<&Tensor>], outputs: &[Tensor]);

    /// An op has run, whose parts were not reported.
    fn whole(&self, op: Instruction, inputs: &[Option<&Tensor>], output: &Tensor);

    /// `op` is about to hand the values to code that the observer cannot follow.
    fn before_read(&self, op: &str, tensor: &Tensor) -> Result<()>;

    fn before_write(&self, tensor: &Tensor) -> Result<()>;

    /// `tensor` now shows the memory of `data`.
    fn rebound(&self, tensor: &Tensor, data: &Tensor);
}

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Off,
    On,
    /// Inside an op that is reported as a whole.
    Muted,
}

thread_local! {
    static MODE: Cell<Mode> = const { Cell::new(Mode::Off) };
    static OBSERVER: RefCell<Option<Arc<dyn Observer>>> = const { RefCell::new(None) };
}

/// Runs `body` under the eyes of `observer`, or of nobody.
pub fn observe<R>(observer: Option<Arc<dyn Observer>>, body: impl FnOnce() -> R) -> R {
    struct Outer(Mode, Option<Arc<dyn Observer>>);
    impl Drop for Outer {
        fn drop(&mut self) {
            MODE.set(self.0);
            drop(OBSERVER.replace(self.1.take()));
        }
    }

    let mode = if observer.is_some() { Mode::On } else { Mode::Off };
    let _outer = Outer(MODE.replace(mode), OBSERVER.replace(observer));
    body()
}

/// Whether a forward pass is being recorded on this thread.
#[inline]
pub fn is_tracing() -> bool {
    MODE.get() != Mode::Off
}

#[inline]
fn observer() -> Option<Arc<dyn Observer>> {
    if MODE.get() == Mode::On { OBSERVER.with_borrow(Clone::clone) } else { None }
}

pub(super) fn note(op: &Op, inputs: &[Option<&Tensor>], outputs: &[Tensor]) {
    if let Some(observer) = observer() {
        observer.primitive(op, inputs, outputs);
    }
}

/// Runs `body` without reporting its ops.
pub fn muted<R>(body: impl FnOnce() -> R) -> R {
    struct Outer(Mode);
    impl Drop for Outer {
        fn drop(&mut self) {
            MODE.set(self.0);
        }
    }

    let _outer = is_tracing().then(|| Outer(MODE.replace(Mode::Muted)));
    body()
}

/// Reports `output` as the result of one op, whose parts ran [`muted`].
pub fn note_whole(op: impl FnOnce() -> Instruction, inputs: &[Option<&Tensor>], output: &Tensor) {
    if let Some(observer) = observer() {
        observer.whole(op(), inputs, output);
    }
}

/// Reports `body` as one op. That keeps what its parts would lose: which numbers were asked for,
/// and which merely followed from the input's shape.
pub fn as_one(
    op: impl FnOnce() -> Instruction,
    inputs: &[Option<&Tensor>],
    body: impl FnOnce() -> Result<Tensor>,
) -> Result<Tensor> {
    muted(body).inspect(|output| note_whole(op, inputs, output))
}

pub fn before_write(tensor: &Tensor) -> Result<()> {
    observer().map_or(Ok(()), |observer| observer.before_write(tensor))
}

pub fn rebound(tensor: &Tensor, data: &Tensor) {
    if let Some(observer) = observer() {
        observer.rebound(tensor, data);
    }
}

/// Tells tensors apart for good, without keeping their memory alive.
pub struct Identity(Weak<Mutex<State>>);

impl PartialEq for Identity {
    fn eq(&self, other: &Self) -> bool {
        self.0.ptr_eq(&other.0)
    }
}

impl Eq for Identity {}

impl Hash for Identity {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.0.as_ptr().hash(hasher);
    }
}

impl Tensor {
    pub(crate) fn identity(&self) -> Identity {
        Identity(Arc::downgrade(&self.0))
    }

    /// Refuses to let `op` read values out of a forward pass that is being recorded.
    #[doc(hidden)]
    pub fn check_readable(&self, op: &str) -> Result<()> {
        observer().map_or(Ok(()), |observer| observer.before_read(op, self))
    }
}
