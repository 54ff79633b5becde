use std::ops::{Deref, Range};
use std::sync::{Arc, OnceLock};

use super::{Backend, Input, Out, Owner, Storage, kernel, launch_as_stored, queue};
use crate::backend::Chain;
use crate::base::{DType, Device, Element, Layout, Result, Scalar, Spec, ensure, tabulate};
use crate::plan::Kernel;

/// Typed, strided elements in a storage: a tensor's value, without identity or history.
#[derive(Clone)]
pub struct Array {
    storage: Arc<Storage>,
    spec: Spec,
}

impl Deref for Array {
    type Target = Spec;

    fn deref(&self) -> &Spec {
        &self.spec
    }
}

impl Array {
    /// Panics if the layout reaches outside the storage, since every kernel relies on that.
    pub fn new(storage: Arc<Storage>, layout: Layout, dtype: DType) -> Self {
        assert!(storage.holds(&layout, dtype));
        Self { spec: Spec { layout, dtype, device: storage.device }, storage }
    }

    /// New memory, not initialised.
    pub fn allocate(spec: Spec) -> Result<Self> {
        Self::with_own_storage(spec, queue::defers_allocation)
    }

    /// It gets its memory when it is first used.
    pub fn unallocated(spec: Spec) -> Result<Self> {
        Self::with_own_storage(spec, |_, _| true)
    }

    fn with_own_storage(spec: Spec, waits: impl FnOnce(usize, Device) -> bool) -> Result<Self> {
        let (bytes, device) = (spec.layout.end() * spec.dtype.size(), spec.device);
        let memory = match waits(bytes, device) {
            true => OnceLock::new(),
            false => Backend::of(device)?.allocate(bytes)?.into(),
        };
        Ok(Self { storage: Storage::of(memory, bytes, device, Owner::Faltung)?, spec })
    }

    /// Other elements of the same storage.
    pub fn with_layout(&self, layout: Layout) -> Self {
        Self::new(self.storage.clone(), layout, self.dtype)
    }

    /// Its elements in row-major order under a shape of the same size: a view, or else a copy.
    pub fn reshaped(&self, shape: &[usize]) -> Result<Self> {
        match self.layout.reshape(shape) {
            Some(layout) => Ok(self.with_layout(layout)),
            None => Ok(self.contiguous()?.with_layout(Layout::contiguous(shape)?)),
        }
    }

    pub fn spec(&self) -> &Spec {
        &self.spec
    }

    pub fn storage(&self) -> &Arc<Storage> {
        &self.storage
    }

    /// The address of the first element, once it has memory.
    pub fn address(&self) -> *mut u8 {
        self.storage.address().wrapping_add(self.layout.offset * self.dtype.size())
    }

    /// Gives it memory first, if it has none.
    pub fn byte_range(&self) -> Result<Range<usize>> {
        self.materialize().map(|()| self.allocated_range())
    }

    pub(super) fn allocated_range(&self) -> Range<usize> {
        self.bytes_from(self.storage.address() as usize)
    }

    fn bytes_from(&self, base: usize) -> Range<usize> {
        let start = base + self.layout.offset * self.dtype.size();
        start..start + self.layout.span() * self.dtype.size()
    }

    /// The byte ranges of both from a common origin, or `None` if they cannot overlap. Two imports
    /// can share bytes without sharing a storage.
    fn comparable_ranges(&self, other: &Self) -> Option<[Range<usize>; 2]> {
        if Arc::ptr_eq(&self.storage, &other.storage) {
            return Some([self.bytes_from(0), other.bytes_from(0)]);
        }
        let exist = !(self.storage.is_unallocated() || other.storage.is_unallocated());
        exist.then(|| [self, other].map(Self::allocated_range))
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.comparable_ranges(other).is_some_and(|[a, b]| a.start.max(b.start) < a.end.min(b.end))
    }

    pub fn starts_with(&self, other: &Self) -> bool {
        self.comparable_ranges(other).is_some_and(|[a, b]| a.start == b.start)
    }

    /// Whether both are the very same elements.
    pub fn coincides(&self, other: &Self) -> bool {
        self.starts_with(other)
            && (self.dtype, self.device) == (other.dtype, other.device)
            && self.layout.matches(&other.layout)
    }

    /// Whether this fills a storage that nothing else refers to.
    pub fn is_unique(&self) -> bool {
        Arc::strong_count(&self.storage) == 1
            && !self.storage.changes_unnoticed()
            && self.layout.numel() * self.dtype.size() == self.storage.bytes
            && self.layout.is_dense()
    }

    /// Checks that memory which a user can see may be written.
    pub fn writable(&self, op: &str) -> Result<Out<'_>> {
        self.storage.check_writable(op)?;
        self.storage.seal();
        self.check_distinct(op).map(|()| Out(self))
    }

    pub(super) fn check_distinct(&self, op: &str) -> Result<()> {
        ensure!(
            !self.layout.may_self_overlap(),
            Value,
            "{op}: elements of the tensor share memory, as after expand(); write to a clone()"
        );
        Ok(())
    }

    pub fn broadcast_to(&self, op: &str, shape: &[usize]) -> Result<Self> {
        Ok(self.with_layout(self.broadcast_layout(op, shape)?))
    }

    /// A dense copy with the axes in the given order.
    pub fn copied(&self, order: &[usize]) -> Result<Self> {
        let copy = Self::allocate(self.sibling(self.shape(), order)?)?;
        Out(&copy).copy_from(self)?;
        Ok(copy)
    }

    /// A copy under another dense layout, which is to take the place of its whole storage.
    pub fn successor(&self, layout: &Layout) -> Result<Self> {
        let copy = Self::allocate(Spec { layout: layout.clone(), ..self.spec })?;
        Out(&copy).copy_from(self)?;
        _ = copy.storage.predecessor.set(Arc::downgrade(&self.storage));
        if self.storage.is_lent() {
            self.mirror(&copy, false)?;
        }
        Ok(copy)
    }

    /// The same values, dense in the given order: this array if it is so already, else a copy.
    pub fn arranged(&self, order: &[usize]) -> Result<Self> {
        if self.layout.is_dense_in(order) { Ok(self.clone()) } else { self.copied(order) }
    }

    pub fn contiguous(&self) -> Result<Self> {
        if self.layout.is_contiguous() {
            Ok(self.clone())
        } else {
            self.copied(&Layout::row_major(self.rank()))
        }
    }

    /// A dense copy in another dtype, on any device.
    pub fn converted(&self, dtype: DType, device: Device) -> Result<Self> {
        let copy = Self::allocate(Spec { device, ..self.dense(dtype)? })?;
        Out(&copy).copy_from(self)?;
        Ok(copy)
    }

    pub fn from_values<T: Element>(values: &[T], layout: Layout) -> Result<Self> {
        let mut bytes = tabulate(size_of_val(values), |_| 0)?;
        bytes.chunks_exact_mut(size_of::<T>()).zip(values).for_each(|(to, value)| value.write(to));
        Self::from_bytes(&bytes, layout, T::DTYPE)
    }

    /// The elements in row-major order, converted to `T`.
    pub fn to_values<T: Element>(&self) -> Result<Vec<T>> {
        let typed =
            if self.dtype == T::DTYPE { self } else { &self.converted(T::DTYPE, self.device)? };
        let bytes = typed.to_bytes()?;
        tabulate(self.layout.numel(), |at| T::read(&bytes[at * size_of::<T>()..][..size_of::<T>()]))
    }

    /// A CPU array of a dense layout, from the bytes of its elements.
    pub fn from_bytes(bytes: &[u8], layout: Layout, dtype: DType) -> Result<Self> {
        let array = Self::allocate(Spec { layout, dtype, device: Device::Cpu })?;
        array.upload(bytes).map(|()| array)
    }

    /// The bytes of its elements in row-major order.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        self.contiguous()?.download()
    }

    /// A hash of those bytes.
    pub fn digest(&self) -> Result<u64> {
        Ok(xxhash_rust::xxh3::xxh3_64(&self.to_bytes()?))
    }

    /// The value of its first element.
    pub fn item(&self) -> Result<Scalar> {
        Ok(match self.dtype {
            DType::Bool => self.to_values::<bool>()?[0].into(),
            dtype if dtype.is_float() => self.to_values::<f64>()?[0].into(),
            _ => self.to_values::<i64>()?[0].into(),
        })
    }

    fn upload(&self, bytes: &[u8]) -> Result<()> {
        launch_as_stored("upload", Out(self), |backend, output| {
            kernel!(backend.upload(bytes, output))
        })
    }

    /// Copies a dense array to one of the same dtype and layout on another device.
    #[allow(unsafe_code)]
    fn send_to(&self, target: &Self) -> Result<()> {
        if self.device != Device::Cpu || self.is_empty() {
            return target.upload(&self.download()?);
        }
        // No launch on a GPU starts one on the CPU, so the locks cannot cross.
        launch_as_stored("upload", self, |_, view| {
            let len = view.numel() * view.dtype().size();
            // SAFETY: the view is dense, in host memory, and locked.
            target.upload(unsafe { std::slice::from_raw_parts(view.address(), len) })
        })
    }

    fn download(&self) -> Result<Vec<u8>> {
        let mut bytes = tabulate(self.layout.numel() * self.dtype.size(), |_| 0)?;
        if !self.is_empty() {
            launch_as_stored("download", self, |backend, input| {
                kernel!(backend.download(input, &mut bytes))
            })?;
        }
        Ok(bytes)
    }
}

impl Out<'_> {
    pub fn fill(self, value: impl Into<Scalar>) -> Result<()> {
        let args = (&Input::Scalar(value.into()), self);
        launch_as_stored("fill", args, |backend, (input, output)| {
            kernel!(backend.copy(input, output))
        })
    }

    /// Gives each position along `axis` its value, or zero: the result of summing no products.
    pub fn fill_channels(self, values: Option<&Array>, axis: usize) -> Result<()> {
        let Some(values) = values else { return self.fill(0) };
        let column = (axis + 1..self.0.rank()).fold(values.layout.clone(), |l, _| l.unsqueeze(1));
        let values = values.with_layout(column).broadcast_to("bias", self.0.shape())?;
        self.copy_from(&values)
    }

    /// Copies an array of the same shape, whatever its dtype, device and place in memory.
    pub fn copy_from(self, source: &Array) -> Result<()> {
        let Out(target) = self;
        assert_eq!(source.shape(), target.shape());
        let source = if source.device != target.device {
            let dense = source.arranged(&source.layout.order())?;
            let layout = Layout { offset: 0, ..dense.layout.clone() };
            if dense.dtype == target.dtype && layout.matches(&target.layout) {
                return dense.send_to(target);
            }
            let moved =
                Array::allocate(Spec { layout, dtype: dense.dtype, device: target.device })?;
            dense.send_to(&moved)?;
            moved
        } else if source.coincides(target) {
            return Ok(());
        } else if source.overlaps(target) {
            source.copied(&target.layout.order())?
        } else {
            source.clone()
        };
        let may_wait = queue::current().is_some() && target.dtype == DType::F32;
        if may_wait && queue::submit(Kernel::Chain(Chain::default()), &[&source], &[target])? {
            return Ok(());
        }
        launch_as_stored("copy", (&Input::Array(source), self), |backend, (input, output)| {
            kernel!(backend.copy(input, output))
        })
    }
}
