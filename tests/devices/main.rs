//! The verbs link on devices that this machine lacks, through the public API.
//!
//! Each test runs in a process of its own, in which the stand-in takes the place of libibverbs. That needs the
//! library to be opened at run time, so the feature `linked-verbs` must be off.

mod endings;
mod fallback;
mod memory;
mod pair;
mod posting;
mod routes;
mod stand_in;
