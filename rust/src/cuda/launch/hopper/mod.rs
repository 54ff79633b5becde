//! Convolutions and matrix products by Hopper's own instructions: TMA loads the tiles, and `wgmma`
//! multiplies them.
//!
//! Whether a convolution runs here depends on the layer alone, short of tensors that need 64-bit
//! offsets and targets that are not aligned. For a product it also depends on the strides.

mod dense;
mod matmul;
mod tensor_map;
mod thin;
mod tiles;

pub use matmul::HopperMatmul;
pub use tiles::force_tile;

use self::dense::{Dense, Images};
use self::thin::Thin;
use super::map::{aligned, packed};
use crate::backend::View;
use crate::base::{DType, ParamsConv2D, Result};
use crate::cuda::array::{DeviceArray, address, address_or_null};
use crate::cuda::gpu::Gpu;
use crate::cuda::{experimental, tf32};

/// Of a result, or its channels. Fewer would waste most of the narrowest tile.
const FEWEST_COLUMNS: usize = 16;

fn is_hopper(gpu: &Gpu) -> bool {
    experimental() && gpu.properties.capability == (9, 0)
}

/// A layer that the kernels can take, as it is or rearranged.
pub enum Hopper {
    Dense(Dense),
    Thin(Box<Thin>),
}

impl Hopper {
    /// `None` leaves the pass that writes `target` to the portable kernels.
    pub fn plan(gpu: &Gpu, params: &ParamsConv2D, target: &View) -> Option<Self> {
        let dtype = target.dtype();
        let suits = is_hopper(gpu)
            && (dtype == DType::BF16 || (dtype == DType::F32 && tf32()))
            && params.groups() == 1
            && params.out_channels() >= FEWEST_COLUMNS
            && address(target).is_multiple_of(16);
        if !suits {
            return None;
        }
        let channels = [params.in_channels(), params.out_channels()];
        let layer = Dense { dtype, batch: params.batch(), channels, axes: params.axes() };
        let thin = Thin::new(layer).map(Box::new).map(Self::Thin);
        thin.or_else(|| layer.fits().then_some(Self::Dense(layer)))
    }

    /// The forward pass, or if `backward` the input gradient.
    pub fn gather(
        &self,
        gpu: &Gpu,
        backward: bool,
        [source, weight]: [View; 2],
        bias: Option<View>,
        target: View,
    ) -> Result<()> {
        let (bias, weight) = (address_or_null(bias.as_ref()), DeviceArray::from(weight));
        match self {
            Self::Dense(layer) => {
                let order = if backward { [1, 2, 3, 0] } else { [0, 2, 3, 1] };
                let (source, weight) =
                    (aligned(gpu, source)?, packed(gpu, weight.permute(&order))?);
                let images = Images::dense(source.address);
                layer.gather(gpu, backward, images, weight.address, bias, &target.into())
            }
            Self::Thin(layer) if backward => {
                let grad = aligned(gpu, source)?;
                layer.input_grad(gpu, grad.address, &weight, bias, &target.into())
            }
            Self::Thin(layer) => layer.forward(gpu, &source.into(), &weight, bias, &target.into()),
        }
    }

    pub fn weight_grad(&self, gpu: &Gpu, [input, grad]: [View; 2], target: View) -> Result<()> {
        let (grad, target) =
            (aligned(gpu, grad)?, DeviceArray::from(target).permute(&[0, 2, 3, 1]));
        match self {
            Self::Dense(layer) => {
                let input = aligned(gpu, input)?;
                layer.weight_grad(gpu, Images::dense(input.address), grad.address, &target)
            }
            Self::Thin(layer) => layer.weight_grad(gpu, &input.into(), grad.address, &target),
        }
    }
}
