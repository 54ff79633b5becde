//! The descriptions by which TMA loads tiles. Every tile is made of swizzled lines of 128 bytes.
//!
//! Lists of axes run from the innermost on, as the driver has them.
#![allow(unsafe_code)]

use cudarc::driver::sys::{self, CUtensorMapDataType as Type};

use crate::base::{DType, Result};
use crate::cuda::function::ArgsLayout;
use crate::cuda::gpu::Gpu;

const DOING: &str = "describing a tensor to TMA";
const INTERLEAVE: sys::CUtensorMapInterleave =
    sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE;
const SWIZZLE: sys::CUtensorMapSwizzle = sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B;
const PROMOTION: sys::CUtensorMapL2promotion =
    sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
const ZERO_FILL: sys::CUtensorMapFloatOOBfill =
    sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE;

#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct Encoded([u64; 16]);

pub struct TensorMap {
    encoded: Encoded,
    /// The address, the sizes and the pitches. Two captures of a step are compared by these, since
    /// only the driver can read the encoding.
    described: [u64; 8],
}

/// What the argument of each of Hopper's kernels starts with.
#[repr(C)]
pub struct TensorMaps {
    encoded: [Encoded; 2],
    described: [[u64; 8]; 2],
}

impl TensorMaps {
    pub const LAYOUT: ArgsLayout = ArgsLayout::after_opaque(size_of::<[Encoded; 2]>());

    pub fn new([a, b]: [TensorMap; 2]) -> Self {
        Self { encoded: [a.encoded, b.encoded], described: [a.described, b.described] }
    }
}

/// The elements of a line.
pub fn line(dtype: DType) -> usize {
    128 / dtype.size()
}

/// The elements of 16 bytes, which addresses and pitches must be multiples of.
pub fn chunk(dtype: DType) -> usize {
    16 / dtype.size()
}

/// TF32 rounds as it loads. The tensor cores would drop the low bits, and shrink every product.
fn element_type(dtype: DType) -> Type {
    match dtype {
        DType::F32 => Type::CU_TENSOR_MAP_DATA_TYPE_TFLOAT32,
        _ => Type::CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
    }
}

/// `count` windows along one axis of an image, the first of which starts at `lower`.
#[derive(Clone, Copy)]
pub struct WindowAxis {
    pub size: usize,
    pub count: usize,
    pub step: usize,
    pub lower: i64,
}

impl WindowAxis {
    /// How far the last window starts from the last pixel.
    fn upper(self) -> i64 {
        self.lower + ((self.count - 1) * self.step) as i64 - (self.size as i64 - 1)
    }

    pub fn is_within_limits(self) -> bool {
        self.step <= 8 && [self.lower, self.upper()].iter().all(|&end| i8::try_from(end).is_ok())
    }
}

impl TensorMap {
    fn unencoded(address: u64, sizes: &[u64], pitches: &[u64]) -> Self {
        let mut words = std::iter::once(&address).chain(sizes).chain(pitches).copied();
        Self { encoded: Encoded([0; 16]), described: [(); 8].map(|()| words.next().unwrap_or(0)) }
    }

    /// Loads one line from each of `lines` neighbours along the last axis. `pitches` are those of
    /// the last two axes, in any order of size.
    pub fn boxes(
        gpu: &Gpu,
        dtype: DType,
        (address, pitches): (u64, [usize; 2]),
        sizes: [usize; 3],
        lines: usize,
    ) -> Result<Self> {
        let pitches = pitches.map(|pitch| (pitch * dtype.size()) as u64);
        let (sizes, tile) = (sizes.map(|size| size as u64), [line(dtype) as u32, 1, lines as u32]);
        let (mut map, steps) = (Self::unencoded(address, &sizes, &pitches), [1; 3]);
        // SAFETY: the map has the driver's size and alignment, and the lists suit the rank.
        gpu.context.call(DOING, || unsafe {
            sys::cuTensorMapEncodeTiled(
                (&raw mut map.encoded).cast(),
                element_type(dtype),
                3,
                address as _,
                sizes.as_ptr(),
                pitches.as_ptr(),
                tile.as_ptr(),
                steps.as_ptr(),
                INTERLEAVE,
                SWIZZLE,
                PROMOTION,
                ZERO_FILL,
            )
        })?;
        Ok(map)
    }

    /// Loads one line of channels from each of `lines` successive windows. The axes are the height
    /// and the width. `pitches` are between pixels, rows and images, and may overlap them.
    pub fn windows(
        gpu: &Gpu,
        dtype: DType,
        (address, pitches): (u64, [usize; 3]),
        [images, channels]: [usize; 2],
        [down, along]: [WindowAxis; 2],
        lines: usize,
    ) -> Result<Self> {
        let sizes = [channels, along.size, down.size, images].map(|size| size as u64);
        let pitches = pitches.map(|pitch| (pitch * dtype.size()) as u64);
        let lower = [along.lower as i32, down.lower as i32];
        let upper = [along.upper() as i32, down.upper() as i32];
        let steps = [1, along.step as u32, down.step as u32, 1];
        let mut map = Self::unencoded(address, &sizes, &pitches);
        // SAFETY: the map has the driver's size and alignment, and the lists suit the rank.
        gpu.context.call(DOING, || unsafe {
            sys::cuTensorMapEncodeIm2col(
                (&raw mut map.encoded).cast(),
                element_type(dtype),
                4,
                address as _,
                sizes.as_ptr(),
                pitches.as_ptr(),
                lower.as_ptr(),
                upper.as_ptr(),
                line(dtype) as u32,
                lines as u32,
                steps.as_ptr(),
                INTERLEAVE,
                SWIZZLE,
                PROMOTION,
                ZERO_FILL,
            )
        })?;
        Ok(map)
    }
}
