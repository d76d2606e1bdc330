//! Shared libraries that are opened at run time, so that neither building nor starting needs them.

use std::mem::ManuallyDrop;

use libloading::os::unix::{self, RTLD_LOCAL, RTLD_NOW};

/// A library that stays loaded for good, since it may leave threads and handlers behind.
pub(crate) struct Library {
    handle: ManuallyDrop<unix::Library>,
    file: &'static str,
}

impl Library {
    pub(crate) fn open(file: &'static str) -> Result<Self, String> {
        // SAFETY: the initializers of the libraries that this crate names ask nothing of the process.
        match unsafe { unix::Library::open(Some(file), RTLD_NOW | RTLD_LOCAL) } {
            Ok(handle) => Ok(Self { handle: ManuallyDrop::new(handle), file }),
            Err(error) => Err(format!("cannot load {file}: {error}")),
        }
    }

    /// Of a symbol with several versions this finds the default one, which the headers describe.
    pub(crate) fn find(&self, name: &str, oldest_release: &str) -> Result<*const (), String> {
        // SAFETY: the symbol is taken only as an address.
        match unsafe { self.handle.get::<*const ()>(name.as_bytes()) } {
            Ok(address) => Ok(*address),
            Err(_) => Err(format!("{} has no {name}: {oldest_release} or later is needed", self.file)),
        }
    }
}
