//! Turns arrays into the views that a kernel takes, for as long as their locks are held.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use smallvec::SmallVec;

use super::{Array, Backend, Storage, kernel};
use crate::backend::{Source, View, ViewMut};
use crate::base::{CollectFew, DType, Result, Scalar, Tuple, ensure, prefetch_value, profile};

/// An array to write: a new one, or one that passed `Array::writable`. It must overlap no other
/// argument of the launch, unless the kernel allows that.
pub struct Out<'a>(pub &'a Array);

/// An input of an elementwise kernel.
#[derive(Clone)]
pub enum Input {
    Array(Array),
    Scalar(Scalar),
}

/// The arrays of a launch, each with whether it is written.
pub type Uses<'a> = SmallVec<[(&'a Array, bool); 8]>;

/// Arrays in any nest of tuples, options and vectors. A kernel gets views in the same nest.
pub trait Args {
    type Views<'a>;

    fn list<'a>(&'a self, uses: &mut Uses<'a>);

    fn views<'a>(&self, locked: &mut Locked<'a>) -> Self::Views<'a>;
}

/// The arrays of a launch in the order of `list`, once their locks are held.
pub struct Locked<'a>(std::slice::Iter<'a, (&'a Array, bool)>);

impl<'a> Locked<'a> {
    fn next(&mut self) -> View<'a> {
        let (array, _) = self.0.next().expect("each listed array is taken once");
        view(array)
    }
}

/// Only for an array whose storage is locked, or is not yet known to anybody else.
fn view(array: &Array) -> View<'_> {
    // SAFETY: an array lies inside its storage, which is ours to use and on the kernel's device.
    unsafe { View::new(array.address(), array.dtype, array.shape(), &array.layout.strides) }
}

/// When a kernel gets float32 copies in place of its bfloat16 arrays.
#[derive(Clone, Copy)]
enum Widen {
    Never,
    UnlessComputed,
    Always,
}

macro_rules! launchers {
    ($($(#[$doc:meta])+ $name:ident = $widen:ident;)*) => {$(
        $(#[$doc])+
        pub fn $name<A: Args>(
            op: &str,
            args: A,
            kernel: impl for<'a> FnOnce(Backend, A::Views<'a>) -> Result<()>,
        ) -> Result<()> {
            let mut uses = Uses::new();
            args.list(&mut uses);
            let mut kernel = Some(kernel);
            with_locks(op, Widen::$widen, &uses, &mut |backend, locked| {
                let run = || kernel.take().map_or(Ok(()), |run| run(backend, args.views(locked)));
                profile::timed(|| label(op, &uses), run)
            })
        }
    )*};
}

launchers! {
    /// Runs `kernel` on the device of `args`, unless there are outputs and all are empty. If the
    /// backend does not compute in a 16-bit float, the kernel sees such arrays as float32.
    launch = UnlessComputed;
    /// Like `launch`, for the kernels that take those on every backend.
    launch_as_stored = Never;
    /// Like `launch`, for the kernels that take them on none.
    launch_widened = Always;
}

/// Runs `body` while nobody can write to these storages, which must have their values. An update that
/// another thread has left in one comes later, and computing it could need the queue that is running.
pub(super) fn while_reading<'a>(
    storages: impl Iterator<Item = &'a Arc<Storage>>,
    body: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let mut ordered: SmallVec<[_; 8]> = storages.collect_few();
    ordered.iter().for_each(|storage| prefetch_value(&storage.lock));
    ordered.sort_unstable_by_key(|storage| Arc::as_ptr(storage));
    ordered.dedup_by_key(|storage| Arc::as_ptr(storage));
    let _locks: SmallVec<[_; 8]> = ordered.iter().map(|storage| storage.lock.read()).collect();
    body()
}

/// Runs `body` as one entry of a profile, under the locks that a kernel on these arrays would hold.
pub(super) fn while_locked(op: &str, uses: &Uses, body: impl Fn() -> Result<()>) -> Result<()> {
    with_locks(op, Widen::Never, uses, &mut |_, _| profile::timed(|| label(op, uses), &body))
}

fn label(op: &str, uses: &Uses) -> String {
    format!("{op} on {}", Tuple(uses[0].0.shape()))
}

type Body<'a> = dyn FnMut(Backend, &mut Locked) -> Result<()> + 'a;

/// Here and in `while_reading`, storages are locked all at once and in address order, so that ops on
/// different threads cannot deadlock.
fn with_locks(op: &str, widen: Widen, listed: &Uses, body: &mut Body) -> Result<()> {
    let Some(&(first, _)) = listed.first() else { return Ok(()) };
    for (array, _) in listed {
        ensure!(
            array.device == first.device,
            Device,
            "{op}: got tensors on {} and {}; move them to one device with to()",
            first.device,
            array.device
        );
    }
    let mut outputs = listed.iter().filter(|(_, written)| *written).peekable();
    if outputs.peek().is_some() && outputs.all(|(array, _)| array.is_empty()) {
        return Ok(());
    }

    // A write sorts before the reads of its storage, and so is the use that stays.
    let mut uses: Uses = listed.iter().copied().collect_few();
    uses.sort_unstable_by_key(|&(array, written)| (Arc::as_ptr(array.storage()), !written));
    uses.dedup_by_key(|(array, _)| Arc::as_ptr(array.storage()));
    super::usage::note_launch(&uses);
    // Not in the order of addresses, since what is asked for first decides the plan, and so the bits.
    listed.iter().try_for_each(|(array, written)| array.storage().settle(*written))?;
    let (mut reading, mut writing) = (SmallVec::<[_; 8]>::new(), SmallVec::<[_; 8]>::new());
    for &(array, written) in &uses {
        let storage = array.storage();
        if written {
            writing.push(storage.lock.write());
            // Computing a deferred value changes nothing that anybody has seen.
            storage.version.fetch_add(u64::from(!storage.is_pending()), Relaxed);
        } else {
            reading.push(storage.lock.read());
        }
    }
    let backend = first.storage().backend;
    let mut dtypes = listed.iter().map(|(array, _)| array.dtype);
    let widens = match widen {
        Widen::Never => false,
        Widen::UnlessComputed => dtypes.any(|dtype| backend.widens(dtype)),
        Widen::Always => dtypes.any(DType::is_half),
    };
    let outcome = match widens {
        true => in_float32(backend, listed, body),
        false => body(backend, &mut Locked(listed.iter())),
    };
    // Even after an error, since the other library may free its memory once this returns.
    if matches!(backend, Backend::Cuda(_)) && uses.iter().any(|(x, _)| x.storage().is_lent()) {
        backend.submit()?;
    }
    outcome?;
    drop((reading, writing));
    uses.iter()
        .filter(|(_, written)| *written)
        .try_for_each(|(array, _)| array.storage().reconcile())
}

/// Runs `body` on float32 copies of the locked arrays of 16-bit floats, and rounds those that it
/// writes back into place. Outputs are widened too, since some kernels update theirs.
#[cold]
fn in_float32(backend: Backend, listed: &Uses, body: &mut Body) -> Result<()> {
    let copy = |from: &Array, to: &Array| match from.is_empty() {
        true => Ok(()),
        // SAFETY: `to` is a new array or a locked output, and one of the two is new.
        false => kernel!(backend.copy(Source::View(view(from)), unsafe { ViewMut::new(view(to)) })),
    };
    let widen = |&(array, _): &(&Array, bool)| match array.dtype {
        dtype if dtype.is_half() => {
            let wide = Array::allocate(array.dense(DType::F32)?)?;
            wide.materialize()?;
            copy(array, &wide).map(|()| wide)
        }
        _ => Ok(array.clone()),
    };
    let copies = listed.iter().map(widen).collect::<Result<Vec<_>>>()?;
    let uses: Uses = copies.iter().zip(listed).map(|(wide, use_)| (wide, use_.1)).collect();
    body(backend, &mut Locked(uses.iter()))?;
    for (wide, &(array, written)) in copies.iter().zip(listed) {
        if written && array.dtype.is_half() {
            copy(wide, array)?;
        }
    }
    Ok(())
}

impl Args for &Array {
    type Views<'a> = View<'a>;

    fn list<'a>(&'a self, uses: &mut Uses<'a>) {
        uses.push((self, false));
    }

    fn views<'a>(&self, locked: &mut Locked<'a>) -> View<'a> {
        locked.next()
    }
}

impl Args for Out<'_> {
    type Views<'a> = ViewMut<'a>;

    fn list<'a>(&'a self, uses: &mut Uses<'a>) {
        uses.push((self.0, true));
    }

    fn views<'a>(&self, locked: &mut Locked<'a>) -> ViewMut<'a> {
        // SAFETY: the storage is locked for writing, and whoever made the `Out` ruled out overlap.
        unsafe { ViewMut::new(locked.next()) }
    }
}

impl Args for &Input {
    type Views<'a> = Source<'a>;

    fn list<'a>(&'a self, uses: &mut Uses<'a>) {
        if let Input::Array(array) = self {
            uses.push((array, false));
        }
    }

    fn views<'a>(&self, locked: &mut Locked<'a>) -> Source<'a> {
        match self {
            Input::Array(_) => Source::View(locked.next()),
            Input::Scalar(value) => Source::Scalar(*value),
        }
    }
}

impl<A: Args> Args for Option<A> {
    type Views<'a> = Option<A::Views<'a>>;

    fn list<'a>(&'a self, uses: &mut Uses<'a>) {
        self.iter().for_each(|args| args.list(uses));
    }

    fn views<'a>(&self, locked: &mut Locked<'a>) -> Self::Views<'a> {
        self.as_ref().map(|args| args.views(locked))
    }
}

impl<A: Args> Args for SmallVec<[A; 4]> {
    type Views<'a> = SmallVec<[A::Views<'a>; 4]>;

    fn list<'a>(&'a self, uses: &mut Uses<'a>) {
        self.iter().for_each(|args| args.list(uses));
    }

    fn views<'a>(&self, locked: &mut Locked<'a>) -> Self::Views<'a> {
        self.iter().map(|args| args.views(locked)).collect_few()
    }
}

macro_rules! tuple_args {
    ($(($($A:ident $index:tt),+))*) => {$(
        impl<$($A: Args),+> Args for ($($A,)+) {
            type Views<'a> = ($($A::Views<'a>,)+);

            fn list<'a>(&'a self, uses: &mut Uses<'a>) {
                $(self.$index.list(uses);)+
            }

            fn views<'a>(&self, locked: &mut Locked<'a>) -> Self::Views<'a> {
                ($(self.$index.views(locked),)+)
            }
        }
    )*};
}

tuple_args!((A 0, B 1) (A 0, B 1, C 2) (A 0, B 1, C 2, D 3) (A 0, B 1, C 2, D 3, E 4));
