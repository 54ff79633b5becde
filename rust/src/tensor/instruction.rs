//! The ops of a recorded graph. Their serialised form is the format of frozen files, so a name here
//! must never change its meaning.

use serde::{Deserialize, Serialize};

use super::size::{Number, Size};
use crate::backend::{Divisor, Pointwise};
use crate::base::{ConvOptions, PadMode, Padding, PoolOptions, ResizeOptions};

/// An op with one result, and all that its inputs do not say. It never writes to an input.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "op", rename_all = "snake_case")]
pub enum Instruction {
    Input,
    Constant {
        name: String,
    },
    /// An operand of `Pointwise` that is no tensor.
    Number {
        value: Number,
    },
    Full {
        sizes: Vec<Size>,
        value: Number,
    },

    Pointwise {
        #[serde(with = "pointwise_name")]
        name: Pointwise,
    },
    Cast,
    Reduce {
        name: Summary,
        axes: Vec<usize>,
        keep: bool,
        correction: f64,
    },
    Cumsum {
        axis: usize,
    },
    Argsort {
        axis: usize,
        descending: bool,
    },
    Softmax {
        axis: usize,
        log: bool,
    },

    Reshape {
        sizes: Vec<Size>,
    },
    Permute {
        axes: Vec<usize>,
    },
    Expand {
        sizes: Vec<Size>,
    },
    Slice(Span),
    /// The first input, with the second in place of a slice.
    Overwrite(Span),
    Select {
        axis: usize,
        index: Size,
    },
    Unfold {
        axis: usize,
        size: usize,
        step: usize,
    },
    Cat {
        axis: usize,
    },
    Pad {
        sides: Vec<[Size; 2]>,
        mode: PadMode,
        value: Number,
    },
    Resize {
        sizes: Option<Vec<Size>>,
        #[serde(flatten)]
        options: ResizeOptions,
    },
    Gather {
        axis: usize,
    },
    IndexSelect {
        axis: usize,
    },
    Scatter {
        axis: usize,
        accumulate: bool,
    },

    Matmul,
    Linear,
    Conv(ConvSettings),
    ConvTranspose {
        #[serde(flatten)]
        settings: ConvSettings,
        output_padding: Vec<usize>,
    },
    MaxPool {
        #[serde(flatten)]
        settings: PoolSettings,
        /// The result is the winners' positions.
        indices: bool,
    },
    AvgPool {
        #[serde(flatten)]
        settings: PoolSettings,
        #[serde(with = "DivisorName")]
        divisor: Divisor,
    },
    AdaptiveMaxPool {
        sizes: Vec<Size>,
        indices: bool,
    },
    AdaptiveAvgPool {
        sizes: Vec<Size>,
    },
    /// Takes the activations, weight, bias, mean and variance. Without the last two it uses the
    /// batch's own.
    BatchNorm {
        eps: f64,
    },
    /// Takes the activations, weight and bias. Without `groups`, each channel is one.
    GroupNorm {
        groups: Option<usize>,
        eps: f64,
    },
    /// Takes the same, and normalises this many last axes.
    LayerNorm {
        axes: usize,
        eps: f64,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Summary {
    Sum,
    Prod,
    Amax,
    Amin,
    Mean,
    Var,
    Norm,
    Argmax,
    Argmin,
}

/// A slice by Python's rules: a negative bound counts from the end, and both are clamped.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Span {
    pub axis: usize,
    pub start: Size,
    pub stop: Size,
    pub step: usize,
}

/// [`ConvOptions`] for any number of axes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ConvSettings {
    pub stride: Vec<usize>,
    pub padding: ConvPadding,
    pub dilation: Vec<usize>,
    pub groups: usize,
    /// Whether the direct algorithm was asked for.
    pub direct: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ConvPadding {
    Same,
    Causal,
    #[serde(untagged)]
    Sides(Vec<[usize; 2]>),
}

/// [`PoolOptions`] for any number of axes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PoolSettings {
    pub kernel: Vec<Size>,
    pub stride: Vec<Size>,
    pub padding: Vec<usize>,
    pub dilation: Vec<usize>,
    pub ceil_mode: bool,
}

impl ConvSettings {
    pub fn new<const D: usize>(options: &ConvOptions<D>, direct: bool) -> Self {
        let padding = match options.padding {
            Padding::Sides(sides) => ConvPadding::Sides(sides.to_vec()),
            Padding::Same => ConvPadding::Same,
            Padding::Causal => ConvPadding::Causal,
        };
        let (stride, dilation) = (options.stride.to_vec(), options.dilation.to_vec());
        Self { stride, padding, dilation, groups: options.groups, direct }
    }
}

impl<const D: usize> From<&PoolOptions<D>> for PoolSettings {
    fn from(options: &PoolOptions<D>) -> Self {
        Self {
            kernel: Size::each(&options.kernel),
            stride: Size::each(&options.stride),
            padding: options.padding.to_vec(),
            dilation: options.dilation.to_vec(),
            ceil_mode: options.ceil_mode,
        }
    }
}

impl Instruction {
    /// The name in error messages.
    pub fn name(&self) -> String {
        let form = serde_json::to_value(self).unwrap_or_default();
        let name = form.get("name").unwrap_or(&form["op"]).as_str().unwrap_or_default();
        match self {
            Self::Conv(settings) | Self::ConvTranspose { settings, .. } => {
                format!("{name}{}d", settings.stride.len())
            }
            Self::MaxPool { settings, .. } | Self::AvgPool { settings, .. } => {
                format!("{name}{}d", settings.kernel.len())
            }
            Self::AdaptiveMaxPool { sizes, .. } | Self::AdaptiveAvgPool { sizes } => {
                format!("{name}{}d", sizes.len())
            }
            Self::Softmax { log: true, .. } => "log_softmax".into(),
            Self::Resize { .. } => "interpolate".into(),
            _ => name.into(),
        }
    }

    /// All of its integers that may follow the shapes of other values.
    pub fn sizes_mut(&mut self) -> Vec<&mut Size> {
        match self {
            Self::Number { value } => value.size_mut().into_iter().collect(),
            Self::Full { sizes, value } => sizes.iter_mut().chain(value.size_mut()).collect(),
            Self::Pad { sides, value, .. } => {
                sides.iter_mut().flatten().chain(value.size_mut()).collect()
            }
            Self::Reshape { sizes }
            | Self::Expand { sizes }
            | Self::Resize { sizes: Some(sizes), .. }
            | Self::AdaptiveMaxPool { sizes, .. }
            | Self::AdaptiveAvgPool { sizes } => sizes.iter_mut().collect(),
            Self::Slice(span) | Self::Overwrite(span) => vec![&mut span.start, &mut span.stop],
            Self::Select { index, .. } => vec![index],
            Self::MaxPool { settings, .. } | Self::AvgPool { settings, .. } => {
                settings.kernel.iter_mut().chain(&mut settings.stride).collect()
            }
            _ => vec![],
        }
    }

    /// The values and axes whose sizes it depends on.
    pub fn dims(&self) -> Vec<(usize, usize)> {
        self.clone().sizes_mut().iter().flat_map(|size| size.dims()).collect()
    }
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Divisor", rename_all = "snake_case")]
enum DivisorName {
    Inside,
    Padded,
    Fixed(i64),
}

mod pointwise_name {
    use serde::de::Error;
    use serde::{Deserialize, Deserializer, Serializer};

    use super::Pointwise;

    pub fn serialize<S: Serializer>(op: &Pointwise, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_str(op.name())
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Pointwise, D::Error> {
        let name = String::deserialize(from)?;
        let found = Pointwise::ALL.iter().find(|op| op.name() == name);
        found.copied().ok_or_else(|| D::Error::custom(format!("unknown op `{name}`")))
    }
}
