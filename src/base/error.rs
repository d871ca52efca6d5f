//! The one error type: a sentence for the user, and a kind for the code that must decide what to do.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

/// What an [`Error`] means for whoever gets it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The request was wrong, and would be again. Everything else goes on.
    Refused,
    /// The request has had no effect, and may succeed if it is sent again.
    TryAgain,
    /// The job has ended, so every later request fails too.
    JobFailed,
    /// A process has run out of memory or of file descriptors.
    Exhausted,
}

/// A failure, described by a message that names its cause.
#[derive(Clone, PartialEq, Eq)]
pub struct Error(Arc<(ErrorKind, String)>);

/// The result of anything that can fail with an [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    /// An error with this message, of the kind [`ErrorKind::Refused`].
    pub fn new(message: impl fmt::Display) -> Self {
        Self(Arc::new((ErrorKind::Refused, message.to_string())))
    }

    /// What the error means for its receiver.
    pub fn kind(&self) -> ErrorKind {
        self.0.0
    }

    pub(crate) fn with_kind(mut self, kind: ErrorKind) -> Self {
        Arc::make_mut(&mut self.0).0 = kind;
        self
    }

    /// Turns `cause` into `prefix: cause`, of the same kind.
    pub(crate) fn prefixed(&self, prefix: impl fmt::Display) -> Self {
        Self::new(format_args!("{prefix}: {self}")).with_kind(self.kind())
    }

    /// The error for a panic that was caught.
    pub(crate) fn from_panic(panic: &(dyn Any + Send)) -> Self {
        let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
        Self::new(format_args!("internal error in kvscope: {}", text.unwrap_or("a panic")))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.1)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Error {}

/// Puts what was being attempted in front of a failure's own message.
pub trait Context<T> {
    /// Turns `cause` into `attempt: cause`. An [`Error`] keeps its kind.
    fn context<D: fmt::Display>(self, attempt: impl FnOnce() -> D) -> Result<T>;
}

impl<T, E: fmt::Display + 'static> Context<T> for Result<T, E> {
    fn context<D: fmt::Display>(self, attempt: impl FnOnce() -> D) -> Result<T> {
        self.map_err(|cause| match (&cause as &dyn Any).downcast_ref::<Error>() {
            Some(cause) => cause.prefixed(attempt()),
            None => error!("{}: {cause}", attempt()),
        })
    }
}

/// Formats an [`Error`].
macro_rules! error {
    ($($message:tt)*) => { $crate::base::Error::new(format_args!($($message)*)) };
}

/// Returns a formatted [`Error`].
macro_rules! bail {
    ($($message:tt)*) => { return Err($crate::base::error!($($message)*)) };
}

/// Returns a formatted [`Error`] unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)*) => {
        match $condition {
            true => {}
            false => $crate::base::bail!($($message)*),
        }
    };
}

pub(crate) use {bail, ensure, error};
