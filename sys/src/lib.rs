//! The Linux interfaces that Doorbell stands on. This crate translates, and decides nothing.
//!
//! Every descriptor that it makes is closed on `exec`, and every socket is non-blocking.

pub mod barrier;
mod fork;
mod library;
mod memory;
mod peer;
pub mod pmix;
mod poll;
pub mod process;
pub mod program;
mod socket;
pub mod tcp;
pub mod verbs;

pub use fork::{ForkLocal, Unavailable};
pub use memory::{Mapping, MemoryFile, page_size, total_memory};
pub use peer::PeerOf;
pub use poll::{Alarm, Poller};
pub use socket::{Listener, Packet, Socket};
