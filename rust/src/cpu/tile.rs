//! Small matrices of elements, and how to move them between any dtypes and strides.
//!
//! Strided kernels work a tile at a time. One that is not already dense and of the right dtype
//! passes through a `Stage`, which stays in the L1 cache.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::slice::{from_raw_parts, from_raw_parts_mut};

use super::gemm::{Dim, Gemm};
use super::isa::{Isa, vectorize};
use super::number::{Number, with_number, with_size};
use super::simd::{Float, Ptr};
use crate::backend::Axis;
use crate::base::DType;

/// The elements that a `Stage` holds.
pub const TILE: usize = 1024;

/// The size of a tile.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    pub rows: usize,
    pub columns: usize,
}

impl Extent {
    #[inline(always)]
    pub fn len(self) -> usize {
        self.rows * self.columns
    }
}

/// Where a tile lies. Strides count elements.
#[derive(Clone, Copy)]
pub struct Tile {
    pub address: *mut u8,
    pub dtype: DType,
    pub row_stride: usize,
    pub column_stride: usize,
}

// SAFETY: only unsafe functions use the address, and their callers answer for who has the memory.
unsafe impl Sync for Tile {}

impl Tile {
    /// Rows of `columns` elements, one after the other.
    #[inline(always)]
    pub fn dense(address: *mut u8, dtype: DType, columns: usize) -> Self {
        Self { address, dtype, row_stride: columns, column_stride: 1 }
    }

    /// The tile that starts `offset` elements later.
    #[inline(always)]
    pub fn shifted(self, offset: usize) -> Self {
        Self { address: self.address.wrapping_add(offset * self.dtype.size()), ..self }
    }

    #[inline(always)]
    pub fn is_dense(self, extent: Extent) -> bool {
        (extent.columns == 1 || self.column_stride == 1)
            && (extent.rows == 1 || self.row_stride == extent.columns)
    }

    #[inline(always)]
    fn at<T>(self, row: usize, column: usize) -> *mut T {
        self.address.cast::<T>().wrapping_add(row * self.row_stride + column * self.column_stride)
    }
}

/// Room for one tile of any dtype. The spare line keeps neighbours out of each other's cache sets.
#[repr(align(64))]
pub struct Stage(MaybeUninit<[u64; TILE + 8]>);

impl Stage {
    #[inline(always)]
    pub const fn new() -> Self {
        Self(MaybeUninit::uninit())
    }

    #[inline(always)]
    pub fn address(&mut self) -> *mut u8 {
        self.0.as_mut_ptr().cast()
    }

    #[inline(always)]
    pub fn tile(&mut self, dtype: DType, extent: Extent) -> Tile {
        assert!(extent.len() <= TILE);
        Tile::dense(self.address(), dtype, extent.columns)
    }
}

/// Copies a tile, converting its elements. Unless the dtypes agree, it must fit a `Stage`.
///
/// # Safety
/// `from` must be readable and `to` writable over `extent`, with no element in common.
pub unsafe fn transfer(from: Tile, to: Tile, extent: Extent) {
    // SAFETY: the caller's promise.
    unsafe { transfer_stack(from, to, extent, Axis::UNIT) }
}

/// Copies a stack of tiles. Its strides are those of `to` and of `from`.
///
/// # Safety
/// As for `transfer`, for each tile.
pub unsafe fn transfer_stack(from: Tile, to: Tile, extent: Extent, stack: Axis<2>) {
    // SAFETY: the caller's promise.
    unsafe {
        if from.dtype == to.dtype {
            with_size!(from.dtype, T => relocate::<T>(from, to, extent, stack));
        } else {
            stacked(from, to, stack).for_each(|[from, to]| convert(from, to, extent));
        }
    }
}

#[inline(always)]
fn stacked(from: Tile, to: Tile, stack: Axis<2>) -> impl Iterator<Item = [Tile; 2]> {
    let Axis { size, strides: [to_step, from_step] } = stack;
    (0..size).map(move |index| [from.shifted(index * from_step), to.shifted(index * to_step)])
}

/// `to[row * to_stride + column] = from[column * from_stride + row]`.
pub fn transpose<T: Number>(
    from: &[T],
    from_stride: usize,
    to: &mut [T],
    to_stride: usize,
    extent: Extent,
) {
    let Extent { rows, columns } = extent;
    assert!(rows <= from_stride && (columns - 1) * from_stride + rows <= from.len());
    assert!(columns <= to_stride && (rows - 1) * to_stride + columns <= to.len());
    let address = from.as_ptr().cast_mut().cast();
    let from = Tile { address, dtype: T::DTYPE, row_stride: 1, column_stride: from_stride };
    // SAFETY: both tiles were just seen to lie within their slices.
    unsafe { transfer(from, Tile::dense(to.as_mut_ptr().cast(), T::DTYPE, to_stride), extent) };
}

#[inline(never)]
unsafe fn convert(mut from: Tile, to: Tile, extent: Extent) {
    let (mut before, mut after) = (Stage::new(), Stage::new());
    // SAFETY: the tiles are valid as in `transfer`, and a stage checks that the extent fits.
    unsafe {
        if !from.is_dense(extent) {
            let staged = before.tile(from.dtype, extent);
            transfer(from, staged, extent);
            from = staged;
        }
        let dense = if to.is_dense(extent) { to } else { after.tile(to.dtype, extent) };
        with_number!(from.dtype, S => with_number!(to.dtype, D => cast::<S, D>(
            from_raw_parts(from.address.cast(), extent.len()),
            from_raw_parts_mut(dense.address.cast(), extent.len()),
        )));
        if dense.address != to.address {
            transfer(dense, to, extent);
        }
    }
}

#[inline(never)]
fn cast<S: Number, D: Number>(from: &[S], to: &mut [D]) {
    #[inline(always)]
    fn each<S: Number, D: Number>(from: &[S], to: &mut [D]) {
        for (to, from) in to.iter_mut().zip(from) {
            *to = from.cast();
        }
    }
    const fn is_worth_vectors(from: DType, to: DType) -> bool {
        // Equal dtypes never get here, and the rarer ones are not worth the room.
        use DType::{BF16, Bool, F32, F64, I64, U8};
        matches!(
            (from, to),
            (F32, Bool | U8 | I64 | BF16 | F64) | (Bool | U8 | I64 | BF16 | F64, F32)
        )
    }
    if const { is_worth_vectors(S::DTYPE, D::DTYPE) } {
        vectorize!(f32, { each(from, to) });
    } else {
        each(from, to);
    }
}

#[inline(never)]
unsafe fn relocate<T: Number>(from: Tile, to: Tile, extent: Extent, stack: Axis<2>) {
    let (Extent { rows, columns }, is_word) = (extent, size_of::<T>() == 4);
    let (packed, is_single) = (to.is_dense(extent), stack.size == 1);
    // Short planes of a stack are better transposed together.
    let weaves = is_single || !is_word || extent.len() >= 32;
    let tiles = stacked(from, to, stack);
    // SAFETY: each arm touches the elements of the tiles alone, which are valid as in
    // `transfer`, and makes slices only of those that are adjacent.
    unsafe {
        let source = |from: Tile, row, len| from_raw_parts(from.at::<T>(row, 0), len);
        let target = |to: Tile, row, len| from_raw_parts_mut(to.at::<T>(row, 0), len);
        let in_vectors = || {
            let dims = [
                Dim::new(stack.size, stack.strides[1], stack.strides[0]),
                Dim::new(rows, from.row_stride, to.row_stride),
                Dim::new(columns, from.column_stride, 1),
            ];
            words().rearrange(word(from), word(to), dims);
        };
        match (from.row_stride, from.column_stride, to.column_stride) {
            _ if packed && from.is_dense(extent) && is_single => {
                target(to, 0, extent.len()).copy_from_slice(source(from, 0, extent.len()));
            }
            (0, 0, _) if packed => {
                tiles.for_each(|[from, to]| target(to, 0, extent.len()).fill(*from.at(0, 0)));
            }
            (_, 0, 1) => tiles.for_each(|[from, to]| {
                (0..rows).for_each(|row| target(to, row, columns).fill(*from.at(row, 0)));
            }),
            // Short rows are not worth a call each.
            (_, 1, 1) if is_word && (2..=256).contains(&columns) => in_vectors(),
            (_, 1, 1) if columns >= 8 => tiles.for_each(|[from, to]| {
                for row in 0..rows {
                    target(to, row, columns).copy_from_slice(source(from, row, columns));
                }
            }),
            (1, _, 1) if weaves && packed && columns == 3 => interleave::<T, 3>(tiles, rows),
            (1, _, 1) if weaves && packed && columns == 2 => interleave::<T, 2>(tiles, rows),
            (1, 3, 1) if weaves && rows == 3 => deinterleave::<T, 3>(tiles, columns),
            (1, 2, 1) if weaves && rows == 2 => deinterleave::<T, 2>(tiles, columns),
            (1, _, 1) if is_word && (!is_single || rows.min(columns) >= 4) => in_vectors(),
            _ => tiles.for_each(|[from, to]| {
                for row in 0..rows {
                    for column in 0..columns {
                        *to.at::<T>(row, column) = *from.at(row, column);
                    }
                }
            }),
        }
    }
}

/// The kernels that move floats, which leave the bits of any four bytes alone.
fn words() -> Gemm<f32> {
    f32::kernels(Isa::current())
}

fn word(tile: Tile) -> Ptr<f32> {
    Ptr::NULL.elsewhere(tile.address.expose_provenance())
}

/// Planes, such as those of three colours, become so many pixels.
///
/// # Safety
/// The planes must be the dense columns of each source, and the pixels its dense target.
unsafe fn interleave<T: Number, const N: usize>(
    tiles: impl Iterator<Item = [Tile; 2]>,
    len: usize,
) {
    #[inline(always)]
    fn each<T: Number, const N: usize>(planes: [&[T]; N], pixels: &mut [[T; N]]) {
        for index in 0..pixels.len() {
            for plane in 0..N {
                pixels[index][plane] = planes[plane][index];
            }
        }
    }
    vectorize!(f32, move {
        for [from, to] in tiles {
            // SAFETY: the caller's promise.
            unsafe {
                let planes = std::array::from_fn(|plane| from_raw_parts(from.at(0, plane), len));
                each::<T, N>(planes, from_raw_parts_mut(to.address.cast(), len));
            }
        }
    });
}

/// # Safety
/// The pixels must be each dense source, and the planes the dense rows of its target.
unsafe fn deinterleave<T: Number, const N: usize>(
    tiles: impl Iterator<Item = [Tile; 2]>,
    len: usize,
) {
    #[inline(always)]
    fn each<T: Number, const N: usize>(pixels: &[[T; N]], planes: [&mut [T]; N]) {
        for index in 0..pixels.len() {
            for plane in 0..N {
                planes[plane][index] = pixels[index][plane];
            }
        }
    }
    vectorize!(f32, move {
        for [from, to] in tiles {
            // SAFETY: the caller's promise.
            unsafe {
                let planes = std::array::from_fn(|plane| from_raw_parts_mut(to.at(plane, 0), len));
                each::<T, N>(from_raw_parts(from.address.cast(), len), planes);
            }
        }
    });
}
