//! How a failure crosses the boundary.

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

use faltung::ErrorKind;

/// The outcome of a call.
#[repr(C)]
#[derive(Clone, Copy)]
#[allow(clippy::enum_variant_names, reason = "C has one namespace")]
pub enum Status {
    /// It succeeded.
    FaltungOk = 0,
    /// A pointer is null, or a count, shape, dtype or value does not suit the model.
    FaltungInvalidArgument = 1,
    /// The file cannot be read, is damaged, or holds no frozen model.
    FaltungInvalidFile = 2,
    /// The model cannot do this, as when it needs the whole signal and so does not stream.
    FaltungUnsupported = 3,
    /// An allocation failed.
    FaltungOutOfMemory = 4,
    /// A bug in faltung. Please report it.
    FaltungInternalError = 5,
}

pub struct Failure(pub Status, pub String);

pub type Result<T> = std::result::Result<T, Failure>;

impl From<faltung::Error> for Failure {
    fn from(error: faltung::Error) -> Self {
        let status = match error.kind() {
            ErrorKind::Unsupported => Status::FaltungUnsupported,
            ErrorKind::Memory => Status::FaltungOutOfMemory,
            _ => Status::FaltungInvalidArgument,
        };
        Self(status, error.to_string())
    }
}

pub fn invalid(message: String) -> Failure {
    Failure(Status::FaltungInvalidArgument, message)
}

/// What a pointer leads to, unless it is null.
pub fn present<T>(target: Option<T>, name: &str) -> Result<T> {
    target.ok_or_else(|| invalid(format!("{name} is a null pointer")))
}

thread_local!(static MESSAGE: RefCell<CString> = RefCell::default());

/// A call that succeeds touches no thread-local, whose first use in a plug-in can allocate.
pub fn guarded(body: impl FnOnce() -> Result<()>) -> Status {
    let Failure(status, message) = match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => return Status::FaltungOk,
        Ok(Err(failure)) => failure,
        Err(payload) => {
            let text = payload.downcast_ref::<String>().map(String::as_str);
            let text = text.or(payload.downcast_ref::<&str>().copied()).unwrap_or("a panic");
            Failure(Status::FaltungInternalError, format!("internal error in faltung: {text}"))
        }
    };
    keep(message);
    status
}

#[cold]
#[inline(never)]
fn keep(message: String) {
    _ = MESSAGE
        .try_with(|own| own.replace(CString::new(message.replace('\0', " ")).unwrap_or_default()));
}

/// The message of this thread's last failure, in UTF-8, or an empty one. It is valid until the
/// thread's next failure.
#[unsafe(no_mangle)]
pub extern "C" fn faltung_last_error() -> *const c_char {
    MESSAGE.try_with(|own| own.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}
