//! The few things that the library says unasked, each once, on standard error.

use std::fmt::Display;
use std::io::Write;

/// Prints a line. It is written whole, so that lines from several processes do not mix.
pub fn print(text: impl Display) {
    let line = format!("doorbell[{}]: {text}\n", std::process::id());
    _ = std::io::stderr().write_all(line.as_bytes());
}

/// A notice that is worth saying only the first time.
#[derive(Debug, Default)]
pub(crate) struct Once(bool);

impl Once {
    pub(crate) fn print(&mut self, text: impl Display) {
        if !std::mem::replace(&mut self.0, true) {
            print(text);
        }
    }

    pub(crate) fn is_spent(&self) -> bool {
        self.0
    }
}
