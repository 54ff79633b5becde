use std::fmt;
use std::sync::Arc;

/// The result of every fallible call in this crate.
pub type Result<T> = std::result::Result<T, Error>;

/// What went wrong, in the classes that a caller may want to tell apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A shape or an argument has a value that the op cannot take.
    Value,
    /// A dtype does not suit the op.
    Type,
    /// An index or an axis is out of range.
    Index,
    /// An allocation failed.
    Memory,
    /// The request makes sense, but is not implemented.
    Unsupported,
    /// The gradient graph was misused.
    Autograd,
    /// A device is missing or has failed, or tensors are on different ones.
    Device,
}

/// A failure, with a message that names the op, what it got and what would work.
#[derive(Clone, Debug)]
pub struct Error {
    kind: ErrorKind,
    message: Box<str>,
    source: Option<Arc<dyn std::error::Error + Send + Sync>>,
}

impl Error {
    /// An error of the given kind.
    pub fn new(kind: ErrorKind, message: impl Into<Box<str>>) -> Self {
        Self { kind, message: message.into(), source: None }
    }

    /// Carries an error of your own out of a hook or a gradient rule, as this one's `source`.
    pub fn external(source: impl std::error::Error + Send + Sync + 'static) -> Self {
        let message = format!("backward: {source}");
        Self { source: Some(Arc::new(source)), ..Self::new(ErrorKind::Autograd, message) }
    }

    /// The class of the failure.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.source.as_deref().map(|source| source as _)
    }
}

/// Builds an [`Error`] from a kind and a format string.
macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        $crate::base::Error::new($crate::base::ErrorKind::$kind, format!($($message)+))
    };
}

/// Returns early with an [`Error`].
macro_rules! bail {
    ($($error:tt)+) => {
        return Err($crate::base::error!($($error)+))
    };
}

/// Returns early with an [`Error`] unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($error:tt)+) => {{
        let holds: bool = $condition;
        if !holds {
            $crate::base::bail!($($error)+);
        }
    }};
}

pub(crate) use {bail, ensure, error};
