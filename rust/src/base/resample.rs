//! The settings of padding and resizing.

use serde::{Deserialize, Serialize};

/// What a padded axis is extended with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum PadMode {
    /// One value.
    Constant,
    /// The mirror image, without the edge.
    Reflect,
    /// The edge.
    Replicate,
    /// The other end.
    Circular,
}

/// How values between the input's are made up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum ResizeMode {
    /// The input at or before the output's start.
    #[default]
    Nearest,
    /// The input under the output's centre.
    NearestExact,
    /// Two neighbours along each axis.
    Linear,
    /// Four neighbours along each axis, by Keys' kernel with `a = -0.75`.
    Cubic,
}

/// The settings of [`Tensor::resize`](crate::Tensor::resize).
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ResizeOptions {
    /// How values between the input's are made up.
    pub mode: ResizeMode,
    /// A factor for each spatial axis, in place of sizes. The products are rounded down.
    pub scales: Option<Vec<f64>>,
    /// Places the outputs by the rounded sizes, and not by the factors.
    pub recompute: bool,
    /// Lets the centres of the corner pixels coincide, and not their outer edges.
    pub align_corners: bool,
}

/// How an image is read at the positions of a grid.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Sampling {
    /// How values between the pixels are made up.
    pub filter: GridFilter,
    /// What lies outside the image.
    pub padding: GridPadding,
    /// Whether -1 and 1 are the centres of the corner pixels, and not their outer edges.
    pub align_corners: bool,
}

/// The filter of a [`Sampling`].
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum GridFilter {
    /// The nearest pixel, or the even one of two.
    Nearest,
    /// Two neighbours along each axis.
    Linear,
    /// Four neighbours along each axis, by Keys' kernel.
    Cubic,
}

impl GridFilter {
    /// The slope of the cubic filter at a distance of one pixel.
    pub const SHARPNESS: f64 = -0.75;

    /// The pixels that it reads along each axis.
    pub fn taps(self) -> usize {
        match self {
            Self::Nearest => 1,
            Self::Linear => 2,
            Self::Cubic => 4,
        }
    }
}

/// The padding of a [`Sampling`].
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum GridPadding {
    /// Zeros.
    Zeros,
    /// The edge.
    Border,
    /// The mirror image.
    Reflection,
}
