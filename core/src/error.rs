//! The one error type. Its first line says what failed and where; indented lines give the values and the remedy.

use std::any::Any;
use std::fmt::Display;

/// A result whose error is an [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The broad cause of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A program or a call is wrong: a shape, a type, a name.
    Invalid,
    /// A setting is out of range, or does not go with another.
    Setting,
    /// Data or a file's content is wrong.
    Data,
    /// The operating system refused something: a file, memory, a thread.
    System,
    /// The loss or the weights are no longer finite.
    Diverged,
    /// Every block of a program waits on a channel.
    Deadlock,
    /// The run was stopped from outside.
    Cancelled,
    /// Another rank or place has failed, is silent, or does not agree.
    Peer,
    /// Code panicked.
    Panic,
    /// Another rank has ended the job, and it is that one which has the cause.
    Aborted,
}

/// What went wrong, where, and what to do about it.
#[derive(Clone, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

impl Error {
    /// An error of the given kind.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }

    /// The broad cause.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Puts `headline` above the message, which becomes its explanation.
    pub fn context(self, headline: impl Display) -> Self {
        Self { message: format!("{headline}\n  {}", self.message), ..self }
    }
}

/// The error for a panic that was caught.
pub fn panicked(payload: Box<dyn Any + Send>) -> Error {
    let text = payload.downcast_ref::<&str>().copied().or(payload.downcast_ref::<String>().map(String::as_str));
    Error::new(ErrorKind::Panic, format!("it panicked: {}", text.unwrap_or("no message")))
}

/// So that `?` works on files in a generator, a dataset or `main`.
impl From<std::io::Error> for Error {
    fn from(cause: std::io::Error) -> Self {
        Self::new(ErrorKind::System, cause.to_string())
    }
}

/// `main` and `unwrap` show errors through `Debug`, where the plain message reads best.
impl std::fmt::Debug for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.message)
    }
}

/// Makes an [`Error`] of the named [`ErrorKind`] from a format string.
#[macro_export]
macro_rules! error {
    ($kind:ident, $($message:tt)+) => { $crate::Error::new($crate::ErrorKind::$kind, format!($($message)+)) };
}

/// Returns an [`error!`].
#[macro_export]
macro_rules! bail {
    ($($error:tt)+) => { return Err($crate::error!($($error)+)) };
}

/// Returns an [`error!`] unless the condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $($error:tt)+) => {{
        let holds: bool = $condition;
        if !holds {
            $crate::bail!($($error)+);
        }
    }};
}
