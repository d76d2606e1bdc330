//! The C API, from which cbindgen makes `doorbell.h`. It translates names and types, and nothing else.
//!
//! Its conventions are in `docs/c-api.md`. Every entry point has the same terms of safety: each pointer is
//! null or valid for what its type and the documentation say, and an endpoint is used by one thread at a
//! time.

#![expect(clippy::missing_safety_doc, reason = "the terms are the same for all, and are stated above")]

mod connections;
mod domain;
mod endpoint;
mod error;
mod guard;
mod messages;
mod remote;
mod requests;

pub use connections::*;
pub use domain::*;
pub use endpoint::*;
pub use error::*;
pub use messages::*;
pub use remote::*;
pub use requests::*;
