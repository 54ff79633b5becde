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
    unsafe {
        if from.dtype == to.dtype {
            with_size!(from.dtype, T => relocate::<T>(from, to, extent));
        } else {
            convert(from, to, extent);
        }
    }
}

/// Copies a stack of tiles. Its strides are those of `to` and of `from`.
///
/// # Safety
/// As for `transfer`, for each tile.
pub unsafe fn transfer_stack(from: Tile, to: Tile, extent: Extent, stack: Axis<2>) {
    let Axis { size, strides: [to_step, from_step] } = stack;
    // `relocate` has faster ways for broadcasts, and to interleave two or three long planes.
    let has_few_planes = (extent.columns < 4 && to.is_dense(extent))
        || (extent.rows < 4 && from.column_stride == extent.rows);
    let interleaves = has_few_planes && extent.len() >= 64;
    let is_transposed = from.row_stride == 1 && from.column_stride > 1 && !interleaves;
    let has_vectors = to.column_stride == 1 && (from.column_stride == 1 || is_transposed);
    // SAFETY: the caller's promise.
    unsafe {
        if from.dtype == to.dtype && to.dtype.size() == 4 && has_vectors {
            let rows = Dim::new(extent.rows, from.row_stride, to.row_stride);
            let columns = Dim::new(extent.columns, from.column_stride, 1);
            let dims = [Dim::new(size, from_step, to_step), rows, columns];
            return words().rearrange(word(from), word(to), dims);
        }
        for index in 0..size {
            transfer(from.shifted(index * from_step), to.shifted(index * to_step), extent);
        }
    }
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
unsafe fn relocate<T: Number>(from: Tile, to: Tile, extent: Extent) {
    let Extent { rows, columns } = extent;
    // SAFETY: each arm touches the elements of the two tiles alone, which are valid as in
    // `transfer`, and makes slices only of those that are adjacent.
    unsafe {
        let source = |row, column, len| from_raw_parts(from.at::<T>(row, column), len);
        let target = |row, len| from_raw_parts_mut(to.at::<T>(row, 0), len);
        let packed = to.is_dense(extent);
        match (from.row_stride, from.column_stride, to.column_stride) {
            _ if packed && from.is_dense(extent) => {
                target(0, extent.len()).copy_from_slice(source(0, 0, extent.len()));
            }
            (0, 0, _) if packed => target(0, extent.len()).fill(*from.at(0, 0)),
            (_, 0, 1) => (0..rows).for_each(|row| target(row, columns).fill(*from.at(row, 0))),
            // Short rows are not worth a call each.
            (_, 1, 1) if size_of::<T>() == 4 && (2..=256).contains(&columns) => {
                let [rows, columns] =
                    [Dim::new(rows, from.row_stride, to.row_stride), Dim::new(columns, 1, 1)];
                words().rearrange(word(from), word(to), [Dim::ONE, rows, columns]);
            }
            (_, 1, 1) if columns >= 8 => {
                for row in 0..rows {
                    target(row, columns).copy_from_slice(source(row, 0, columns));
                }
            }
            (1, _, 1) if packed && columns == 3 => {
                interleave([0, 1, 2].map(|column| source(0, column, rows)), target(0, 3 * rows));
            }
            (1, 3, 1) if rows == 3 => {
                deinterleave(source(0, 0, 3 * columns), [0, 1, 2].map(|row| target(row, columns)));
            }
            (1, _, 1) if packed && columns == 2 => {
                interleave([0, 1].map(|column| source(0, column, rows)), target(0, 2 * rows));
            }
            (1, 2, 1) if rows == 2 => {
                deinterleave(source(0, 0, 2 * columns), [0, 1].map(|row| target(row, columns)));
            }
            (1, _, 1) if size_of::<T>() == 4 && rows >= 4 && columns >= 4 => {
                let [rows, columns] =
                    [Dim::new(rows, 1, to.row_stride), Dim::new(columns, from.column_stride, 1)];
                words().rearrange(word(from), word(to), [Dim::ONE, rows, columns]);
            }
            _ => {
                for row in 0..rows {
                    for column in 0..columns {
                        *to.at::<T>(row, column) = *from.at(row, column);
                    }
                }
            }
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

/// Planes, such as those of three colours, become pixels.
fn interleave<T: Number, const N: usize>(planes: [&[T]; N], pixels: &mut [T]) {
    vectorize!(f32, {
        let pixels = pixels.as_chunks_mut::<N>().0;
        let planes = planes.map(|plane| &plane[..pixels.len()]);
        for index in 0..pixels.len() {
            for plane in 0..N {
                pixels[index][plane] = planes[plane][index];
            }
        }
    });
}

fn deinterleave<T: Number, const N: usize>(pixels: &[T], planes: [&mut [T]; N]) {
    vectorize!(f32, {
        let pixels = pixels.as_chunks::<N>().0;
        let planes = planes.map(|plane| &mut plane[..pixels.len()]);
        for index in 0..pixels.len() {
            for plane in 0..N {
                planes[plane][index] = pixels[index][plane];
            }
        }
    });
}
