//! Doorbell's engine: tagged messages and remote memory, with no operating system and no heap.
//!
//! Most programs want the `doorbell` crate, which wraps this one in a safe API. From the bottom up:
//!
//! - [`ring`], [`bell`] and [`ticket`] are the lock-free protocols from which links over shared memory are
//!   built. [`Regions`] and [`Counters`] are the two things that threads share.
//! - `barrier` and [`lock`] synchronise peers through their regions.
//! - [`link`] is the boundary to a transport.
//! - [`queue_pair`] and [`connection`] are the state machines, and [`sequence`] restores order.
//! - [`Endpoint`] holds all protocol logic: matching, flow control, rendezvous and remote access.
//!
//! The caller lends all [`Memory`] and supplies the time. Nothing that a peer or a caller passes in causes
//! a panic, and a full table is an ordinary [`Error`].

#![no_std]
#![deny(unsafe_code, clippy::unwrap_used, clippy::expect_used, clippy::panic)]
// Under loom only the lock-free protocols are exercised.
#![cfg_attr(loom, allow(dead_code, unused_imports))]

#[cfg(any(test, loom))]
extern crate std;

mod address;
mod atomic;
#[cfg(target_has_atomic = "64")]
pub mod barrier;
pub mod bell;
mod blocks;
mod buffer;
mod chains;
pub mod connection;
mod copy;
mod counters;
mod credit;
mod endpoint;
mod error;
mod handshake;
pub mod link;
pub mod lock;
mod matching;
mod memory;
mod peer;
pub mod queue_pair;
mod region;
pub mod ring;
pub mod sequence;
mod sync;
mod table;
pub mod ticket;
mod wire;

pub use address::{Address, Contact, Secret, WIRE_VERSION};
pub use atomic::{Atomic, AtomicOp, Width};
pub use buffer::{Buffer, Packer, Piece};
pub use copy::copy_whole;
pub use counters::{Counter, Counters, SplitCount};
pub use endpoint::{
    Admission, Caller, Capacity, Claim, Completion, Config, Endpoint, Label, Queue, RegionInfo, Remote,
    Request, Signal, Stall, Started, Status, Until,
};
pub use error::{Error, Outcome};
pub use handshake::MAX_PRIVATE_DATA;
pub use matching::Match;
#[cfg(any(test, feature = "standalone-matcher"))]
pub use matching::Matcher;
pub use memory::Memory;
pub use peer::Peer;
pub use region::{Access, Pinned, Region, RegionSlot, Regions};
pub use sync::Shared;
#[cfg(loom)]
pub use sync::{Edge, ModelWord};
