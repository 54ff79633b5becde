//! The tensor handle, the description of an op, and the one way to apply that to tensors.

mod apply;
mod arithmetic;
mod backward;
mod grad;
mod history;
mod mode;
mod nominal;
pub(crate) mod observer;
mod operator;
mod size;

pub use apply::{Arrays, apply, apply_all, execute, execute_into, postpone};
pub use arithmetic::Arithmetic;
pub use backward::{Backward, Gradients, Saving};
pub use grad::HookHandle;
pub(crate) use history::{Edge, GradNode, Listener, WeakTensor};
pub use mode::{GradMode, is_grad_enabled, no_grad, set_grad_enabled};
pub use operator::*;
pub use size::{Measure, Size, Sizes};

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::{Mutex, MutexGuard};

use self::nominal::Nominal;
use crate::base::{DType, Device, Dims, Layout, Result, Tuple, prefetch_value};
use crate::storage::{Array, Loan, Owner};

/// A strided array on some device, with an optional gradient and history.
///
/// This is a cheap handle: a clone is the same tensor, as a second name in Python is. A tensor
/// keeps its identity when its memory is swapped, which is how parameters are tied, flattened and
/// moved between devices.
#[derive(Clone)]
pub struct Tensor(Arc<Mutex<State>>);

/// Whatever is replaced here must be dropped after the lock is released: freeing foreign memory or
/// a graph can run Python code.
struct State {
    data: CountedArray,
    /// Present if PyTorch would lay it out otherwise.
    nominal: Option<Nominal>,
    /// Where its gradient goes; present exactly if it requires one.
    edge: Option<Edge>,
    /// A leaf's node, kept with its hooks while the leaf requires no gradient.
    inactive_edge: Option<Edge>,
    view: Option<ViewOf>,
    /// How often a recorded write has replaced its history, and how its views catch up.
    rewritten: Option<(u64, ViewHistory)>,
    /// How often it was pointed at other data, which cuts it off from its views.
    epoch: u64,
    /// Keeps the version rising when the storage changes.
    version_offset: u64,
    grad: Option<Tensor>,
    grad_pinned: bool,
    retains_grad: bool,
}

/// Derives the history of a view with some layout from that of its base.
pub(crate) type ViewHistory = fn(base: &Tensor, view: &Layout) -> Option<Edge>;

#[derive(Clone)]
struct ViewOf {
    /// Never a view itself.
    base: Tensor,
    epoch: u64,
    /// How many of the base's rewrites this view's history reflects; `None` if it was made while
    /// gradients were off, and follows none.
    rewrites: Option<u64>,
}

/// An array that counts towards its storage's `handle_count` for as long as it lives.
struct CountedArray(Array);

impl CountedArray {
    fn new(array: Array) -> Self {
        array.storage().handles().fetch_add(1, Relaxed);
        Self(array)
    }
}

impl Drop for CountedArray {
    fn drop(&mut self) {
        self.0.storage().handles().fetch_sub(1, Relaxed);
    }
}

impl State {
    fn version(&self) -> u64 {
        self.data.0.storage().version().wrapping_add(self.version_offset)
    }

    fn rewrites(&self) -> u64 {
        self.rewritten.map_or(0, |(count, _)| count)
    }
}

impl From<Array> for Tensor {
    fn from(array: Array) -> Self {
        Self::assemble(array, None, None, None)
    }
}

impl Tensor {
    fn assemble(
        array: Array,
        nominal: Option<Nominal>,
        edge: Option<Edge>,
        view: Option<ViewOf>,
    ) -> Self {
        Self(Arc::new(Mutex::new(State {
            data: CountedArray::new(array),
            nominal,
            edge,
            inactive_edge: None,
            view,
            rewritten: None,
            epoch: 0,
            version_offset: 0,
            grad: None,
            grad_pinned: false,
            retains_grad: false,
        })))
    }

    #[inline]
    fn state(&self) -> MutexGuard<'_, State> {
        let mut state = self.0.lock();
        state.follow_rearrangement();
        state
    }

    /// Its value now.
    pub(crate) fn array(&self) -> Array {
        self.state().data.0.clone()
    }

    /// Its value, its nominal layout and perhaps where its gradient goes, all at one moment.
    #[inline(always)]
    fn read(&self, with_history: bool) -> (Array, Option<Nominal>, Option<Edge>) {
        let mut state = self.state();
        if with_history && state.view.is_some() {
            drop(state);
            self.edge();
            state = self.state();
        }
        let edge = if with_history { state.edge.clone() } else { None };
        (state.data.0.clone(), state.nominal.clone(), edge)
    }

    /// Asks for all that is known of many tensors, without their values. An op that meets them one by
    /// one would wait for memory several times for each.
    pub(crate) fn prefetch_all(tensors: &[Self]) {
        tensors.iter().for_each(|tensor| prefetch_value(&*tensor.0));
        tensors
            .iter()
            .for_each(|tensor| tensor.inspect(|array| prefetch_value(&**array.storage())));
    }

    pub(crate) fn inspect<R>(&self, look: impl FnOnce(&Array) -> R) -> R {
        look(&self.state().data.0)
    }

    /// The size of each axis.
    pub fn shape(&self) -> Dims {
        self.pin_shape();
        self.layout().shape
    }

    /// How it is stored. Asking leaves no trace, in a recording or for `as_strided`.
    #[doc(hidden)]
    pub fn layout(&self) -> Layout {
        self.inspect(|array| array.layout.clone())
    }

    /// The number of axes.
    pub fn rank(&self) -> usize {
        self.inspect(|array| array.rank())
    }

    /// The number of elements.
    pub fn numel(&self) -> usize {
        self.pin_shape();
        self.inspect(|array| array.layout.numel())
    }

    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.inspect(|array| array.dtype)
    }

    /// Where its memory is.
    pub fn device(&self) -> Device {
        self.inspect(|array| array.device)
    }

    /// Whether it is row-major without gaps.
    pub fn is_contiguous(&self) -> bool {
        self.inspect(|array| array.layout.is_contiguous())
    }

    /// Whether it has no gaps, and axis 1 is innermost.
    pub fn is_channels_last(&self) -> bool {
        self.inspect(|array| array.layout.is_dense_in(&Layout::innermost(1, array.rank())))
    }

    /// The address of its first element, on its device. Access through it bypasses all locks.
    pub fn data_ptr(&self) -> Result<*mut u8> {
        let array = self.array();
        array.storage().lend().map(|()| array.address())
    }

    /// Its memory, for another library to use.
    #[doc(hidden)]
    pub fn lend(&self) -> Result<Loan> {
        Loan::new(self.array())
    }

    /// The elements between the start of its storage and its first.
    pub fn storage_offset(&self) -> usize {
        observer::current().inspect(|observer| observer.pin_inputs(0, "forward reads an offset"));
        self.inspect(|array| array.layout.offset)
    }

    /// The number of elements in its storage, including those outside this view.
    pub fn storage_len(&self) -> usize {
        observer::current()
            .inspect(|observer| observer.pin_inputs(0, "forward reads the length of a storage"));
        self.inspect(|array| array.storage().bytes() / array.dtype.size())
    }

    /// A number that is equal for live tensors that view one storage.
    pub fn storage_id(&self) -> usize {
        self.inspect(|array| Arc::as_ptr(array.storage()) as usize)
    }

    /// Whether it shares memory that was lent read-only.
    pub fn is_read_only(&self) -> bool {
        self.inspect(|array| array.storage().owner() == Owner::Foreign { read_only: true })
    }

    /// A number that rises whenever this crate changes its values.
    pub fn version(&self) -> u64 {
        self.state().version()
    }

    /// Whether both handles are the same tensor.
    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// The same memory, without history.
    pub fn detach(&self) -> Self {
        self.snapshot(false)
    }

    /// Another tensor for what it is now, which does not change when this one is given other data.
    pub(crate) fn snapshot(&self, with_history: bool) -> Self {
        let (array, nominal, edge) = self.read(with_history);
        let snapshot = Self::assemble(array, nominal, edge, None);
        observer::current().inspect(|observer| observer.alias(&snapshot, self));
        snapshot
    }

    /// Where its gradient goes, once any write to its base is taken into account.
    pub(crate) fn edge(&self) -> Option<Edge> {
        let state = self.state();
        let Some(ViewOf { base, epoch, rewrites: Some(seen) }) = &state.view else {
            return state.edge.clone();
        };
        let base_state = base.0.lock();
        let news =
            base_state.rewritten.filter(|(count, _)| count != seen && base_state.epoch == *epoch);
        drop(base_state);
        let Some((count, derive)) = news else { return state.edge.clone() };
        let (base, layout) = (base.clone(), state.data.0.layout.clone());
        drop(state);
        let edge = derive(&base, &layout);
        self.0.lock().view.iter_mut().for_each(|view| view.rewrites = Some(count));
        self.set_edge(edge.clone());
        edge
    }

    /// The link that a new view of this tensor gets.
    fn new_view(&self) -> ViewOf {
        let inherited = self.0.lock().view.clone();
        let inherited = inherited.filter(|view| view.base.0.lock().epoch == view.epoch);
        let tracked = is_grad_enabled() && inherited.as_ref().is_none_or(|v| v.rewrites.is_some());
        let base = inherited.map_or_else(|| self.clone(), |view| view.base);
        let state = base.0.lock();
        let (epoch, rewrites) = (state.epoch, tracked.then(|| state.rewrites()));
        drop(state);
        ViewOf { base, epoch, rewrites }
    }

    /// The tensor whose history a write to this one changes: its base, or else itself. `None` if
    /// this is a view that was made while gradients were off.
    pub(crate) fn history_owner(&self) -> Option<Self> {
        let view = self.new_view();
        view.rewrites.map(|_| view.base)
    }

    /// Whether no other tensor or library can see its memory, so that it may move unnoticed.
    pub(crate) fn is_alone(&self) -> bool {
        let state = self.state();
        let storage = state.data.0.storage();
        // A base that only this view keeps alive is seen by nobody.
        let hidden = state.view.as_ref().is_some_and(|view| {
            Arc::strong_count(&view.base.0) == 1 && view.base.0.lock().epoch == view.epoch
        });
        storage.owner() == Owner::Faltung && storage.handle_count() == 1 + usize::from(hidden)
    }

    /// Replaces its history after a recorded write. Its views follow when they are next used.
    pub(crate) fn rewrite_history(&self, edge: Option<Edge>, views: ViewHistory) {
        self.set_edge(edge);
        let mut state = self.0.lock();
        state.rewritten = Some((state.rewrites() + 1, views));
    }

    /// A handle on what it is now that nobody else has.
    pub(crate) fn into_private(self) -> Self {
        if Arc::strong_count(&self.0) == 1 { self } else { self.snapshot(true) }
    }

    /// `Ok` if this was the last reference to its memory, which may then be reused.
    pub(crate) fn into_unique(self) -> std::result::Result<Self, Self> {
        if Arc::strong_count(&self.0) > 1 || self.edge().is_some() {
            return Err(self);
        }
        // The base of a view may be all else that holds the memory.
        let view = self.state().view.take();
        drop(view);
        if self.inspect(Array::is_unique) { Ok(self) } else { Err(self) }
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tensor({}, {}, {})", Tuple(&self.layout().shape), self.dtype(), self.device())
    }
}
