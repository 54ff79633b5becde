//! The layout that a tensor would have in PyTorch, which decides what shares memory with it.
//!
//! Kernels pick their own layouts, channels last as a rule, and a program must not be able to tell.
//! So such a tensor also knows its *nominal* layout. When a reshape would be a view under that but
//! cannot be one here, the memory is rearranged into the nominal layout, and every tensor that shows
//! it follows when it is next used.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use smallvec::SmallVec;

use super::{Arg, CountedArray, NominalOrder, Operator, Output, State, Tensor, observer};
use crate::base::{Dims, Layout, Result, Spec, error};
use crate::storage::{Array, Storage};

/// Where a tensor's elements would lie in PyTorch.
#[derive(Clone)]
pub struct Nominal {
    /// `None` for the whole result.
    view: Option<Arc<Layout>>,
    placement: Arc<Placement>,
}

/// What a result shares with all of its views.
struct Placement {
    /// The whole result, as it is stored and as PyTorch would store it.
    stored: Layout,
    nominal: Layout,
    /// Whether the program has asked for the strides that are stored.
    is_known: AtomicBool,
    resolution: OnceLock<Resolution>,
}

/// How the difference between the two layouts was settled.
enum Resolution {
    /// The stored layout counts as the nominal one.
    Stays,
    /// The old storage is kept if its address has left the crate.
    Moved { to: Arc<Storage>, _from: Option<Arc<Storage>> },
}

impl Nominal {
    pub fn layout(&self) -> &Layout {
        self.view.as_deref().unwrap_or(&self.placement.nominal)
    }

    /// For new memory that PyTorch would lay out in this order. `None` if it is laid out so.
    fn new(stored: &Layout, order: &[usize]) -> Option<Self> {
        if order.len() != stored.rank() || stored.is_dense_in(order) {
            return None;
        }
        let nominal = Layout::dense(&stored.shape, order).ok()?;
        let (stored, is_known) = (stored.clone(), false.into());
        let placement = Placement { stored, nominal, is_known, resolution: OnceLock::new() };
        Some(Self { view: None, placement: placement.into() })
    }

    /// For the result of an op on inputs with these nominal layouts.
    pub(super) fn of_result<'a>(
        stored: &Layout,
        rule: NominalOrder,
        mut inputs: impl Iterator<Item = &'a Layout>,
    ) -> Option<Self> {
        let rank = stored.rank();
        let spread = |layout: &Layout| {
            layout
                .shape
                .iter()
                .zip(&layout.strides)
                .filter(|&(&n, &step)| n > 1 && step > 0)
                .count()
        };
        let order = match rule {
            NominalOrder::AsStored => return None,
            NominalOrder::RowMajor if stored.is_contiguous() => return None,
            _ if spread(stored) < 2 => return None,
            NominalOrder::RowMajor => None,
            NominalOrder::LikeInputs => inputs
                .filter(|input| input.rank() == rank)
                .reduce(|best, next| if spread(next) > spread(best) { next } else { best })
                .map(Layout::order),
            NominalOrder::LikeImages => inputs
                .next()
                .filter(|first| {
                    matches!(rank, 4 | 5) && first.rank() == rank && !first.is_contiguous()
                })
                .map(Layout::order)
                .filter(|order| *order == Layout::innermost(1, rank)),
        };
        Self::new(stored, &order.unwrap_or_else(|| Layout::row_major(rank)))
    }

    /// The nominal layouts of the views that `op` takes of a tensor like `spec`.
    pub(super) fn views(
        &self,
        op: &dyn Operator,
        spec: &Spec,
    ) -> Option<SmallVec<[Option<Self>; 2]>> {
        let spec = Spec { layout: self.layout().clone(), ..*spec };
        let outputs = op.boxed().infer(&[Arg::Tensor(&spec)].into_iter().collect()).ok()?;
        let nominal = |output| match output {
            Output::View(layout) => Some(Self { view: Some(layout.into()), ..self.clone() }),
            _ => None,
        };
        Some(outputs.into_iter().map(nominal).collect())
    }
}

impl State {
    /// Follows its memory, if that has been rearranged through another tensor.
    #[inline]
    pub(super) fn follow_rearrangement(&mut self) {
        if let Some(nominal) = self.nominal.take_if(|own| own.placement.resolution.get().is_some())
        {
            self.follow(&nominal);
        }
    }

    #[cold]
    fn follow(&mut self, nominal: &Nominal) {
        if let Some(Resolution::Moved { to, .. }) = nominal.placement.resolution.get() {
            // The copy that filled the new memory changed no value.
            self.version_offset = self.version().wrapping_sub(1);
            self.data = CountedArray::new(Array::new(
                to.clone(),
                nominal.layout().clone(),
                self.data.0.dtype,
            ));
        }
    }
}

impl Tensor {
    /// Its stored and its nominal layout, if they differ.
    pub(crate) fn layouts(&self) -> Option<[Layout; 2]> {
        let state = self.state();
        state
            .nominal
            .as_ref()
            .map(|nominal| [state.data.0.layout.clone(), nominal.layout().clone()])
    }

    /// The order of its axes in PyTorch.
    pub(crate) fn nominal_order(&self) -> Dims {
        let state = self.state();
        state.nominal.as_ref().map_or(&state.data.0.layout, Nominal::layout).order()
    }

    /// Says in which order PyTorch would lay out this new tensor, which has no views yet.
    pub(crate) fn with_nominal_order(self, order: &[usize]) -> Self {
        let mut state = self.state();
        state.nominal = Nominal::new(&state.data.0.layout, order);
        drop(state);
        self
    }

    /// Rearranges its memory into the nominal layout, for all tensors that show it.
    #[doc(hidden)]
    pub fn rearrange(&self) -> Result<()> {
        let (array, Some(Nominal { placement, .. }), _) = self.read(false) else { return Ok(()) };
        let moved = array.with_layout(placement.stored.clone()).successor(&placement.nominal)?;
        let layouts = || [placement.stored.clone(), placement.nominal.clone()].into();
        *moved.storage().outdated_layout.lock() = placement.is_known.load(Relaxed).then(layouts);
        let _from = array.storage().is_lent().then(|| array.storage().clone());
        _ = placement.resolution.set(Resolution::Moved { to: moved.storage().clone(), _from });
        Ok(())
    }

    /// Makes the stored layout the nominal one, for a view that exists only under that.
    pub(crate) fn keep_arrangement(&self) {
        self.state()
            .nominal
            .iter()
            .for_each(|nominal| _ = nominal.placement.resolution.set(Resolution::Stays));
    }

    /// Like [`rearrange`](Self::rearrange), unless the program has asked for the stored strides.
    #[doc(hidden)]
    pub fn rearrange_unless_known(&self) -> Result<()> {
        let is_known = |nominal: &Nominal| nominal.placement.is_known.load(Relaxed);
        let is_known = self.state().nominal.as_ref().is_some_and(is_known);
        if is_known { Ok(()) } else { self.rearrange() }
    }

    /// The elements between neighbours along each axis.
    pub fn strides(&self) -> Dims {
        if let Some(observer) = observer::current() {
            let reason = "forward reads the strides";
            // No stride depends on the batch if that is outermost in memory that has no gaps.
            let (layout, sizes) = (self.layout(), self.sizes());
            let mut inner = layout.shape.iter().zip(&layout.strides).skip(1);
            let is_outermost =
                inner.all(|(&size, &step)| size == 1 || size * step <= layout.strides[0]);
            let first_axis = usize::from(is_outermost && layout.is_dense());
            observer.pin_inputs(first_axis, reason);
            sizes.iter().skip(first_axis).for_each(|size| _ = size.pin(reason));
        }
        let (array, nominal, _) = self.read(false);
        nominal.inspect(|nominal| nominal.placement.is_known.store(true, Relaxed));
        array.storage().outdated_layout.lock().take();
        array.layout.strides.clone()
    }

    /// The layout that the arguments of `as_strided` mean. They refer to the stored layout if the
    /// program has read its strides or repeats them, and otherwise to the nominal layout. Without
    /// an offset the view starts where this tensor does.
    pub(crate) fn resolve_strided_view(
        &self,
        shape: &[usize],
        strides: &[usize],
        offset: Option<usize>,
    ) -> Result<Layout> {
        if let (array, Some(nominal), _) = self.read(false)
            && ((array.shape(), &array.layout.strides[..]) != (shape, strides)
                || nominal.layout().strides[..] == *strides)
        {
            self.rearrange_unless_known()?;
        }
        let array = self.array();
        let Some([old, new]) = array.storage().outdated_layout.lock().as_deref().cloned() else {
            return Layout::strided(shape, strides, offset.unwrap_or(array.layout.offset));
        };
        let start =
            || Some(Layout::strided(&[], &[], array.layout.offset).ok()?.moved(&new, &old)?.offset);
        let view = Layout::strided(shape, strides, offset.or_else(start).unwrap_or(usize::MAX))?;
        let view = view.moved(&old, &new).ok_or_else(|| {
            error!(Value, "as_strided: a reshape has rearranged the memory since stride() was called; call it again")
        })?;
        Layout::strided(&view.shape, &view.strides, view.offset)
    }
}
