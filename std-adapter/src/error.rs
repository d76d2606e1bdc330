//! Errors, with the detail that the engine's plain codes leave out.

use std::{fmt, io};

use doorbell_sys::{Unavailable, process};

use crate::{ErrorKind, Received};

/// Why a call or an operation failed.
#[derive(Debug)]
pub struct Error {
    kind: ErrorKind,
    detail: Option<Box<Detail>>,
}

#[derive(Debug)]
enum Detail {
    Truncated(Received),
    Message(String),
}

impl Error {
    /// What kind of failure it is.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// For [`ErrorKind::Truncated`]: the message, with its true length. The buffer holds its beginning.
    pub fn truncated(&self) -> Option<&Received> {
        match self.detail.as_deref() {
            Some(Detail::Truncated(message)) => Some(message),
            _ => None,
        }
    }

    #[cold]
    pub(crate) fn of_truncation(message: Received) -> Self {
        Self { kind: ErrorKind::Truncated, detail: Some(Box::new(Detail::Truncated(message))) }
    }

    pub(crate) fn explained(kind: ErrorKind, message: String) -> Self {
        Self { kind, detail: Some(Box::new(Detail::Message(message))) }
    }

    /// The operating system refused while we tried to do `what`.
    pub(crate) fn system(what: impl fmt::Display, cause: &io::Error) -> Self {
        let mut message = format!("cannot {what}: {cause}");
        if process::is_out_of_descriptors(cause) {
            let limit = process::descriptor_limit();
            message += &format!(
                "; the limit is {limit} descriptors and a peer takes up to two: raise it with `ulimit -n`"
            );
        }
        Self::explained(ErrorKind::System, message)
    }
}

impl From<ErrorKind> for Error {
    #[inline]
    fn from(kind: ErrorKind) -> Self {
        Self { kind, detail: None }
    }
}

/// Why a [`ForkLocal`](doorbell_sys::ForkLocal) gave no access, as an error.
#[inline]
pub fn kind_of(unavailable: Unavailable) -> ErrorKind {
    match unavailable {
        Unavailable::Forked => ErrorKind::Forked,
        Unavailable::Poisoned => ErrorKind::Panicked,
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.detail.as_deref() {
            None => self.kind.fmt(f),
            Some(Detail::Truncated(message)) => write!(f, "{}: it has {} bytes", self.kind, message.len),
            Some(Detail::Message(message)) => f.write_str(message),
        }
    }
}

impl std::error::Error for Error {}

/// An error, with the buffer that the failed operation owned. `?` turns it into an [`Error`].
pub struct Failed<B> {
    /// What went wrong.
    pub error: Error,
    /// The buffer, which nothing uses any more.
    pub buffer: B,
}

impl<B> From<Failed<B>> for Error {
    fn from(failed: Failed<B>) -> Self {
        failed.error
    }
}

impl<B> fmt::Debug for Failed<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<B> fmt::Display for Failed<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<B> std::error::Error for Failed<B> {}
