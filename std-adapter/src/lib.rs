//! Tagged messages and remote memory between processes and hosts, with no kernel in the data path.
//!
//! An [`Endpoint`] has an [`Address`]. Whoever holds that can add it as a [`Peer`] and send to it.
//!
//! ```
//! use doorbell::{Endpoint, Match};
//!
//! let mut server = Endpoint::new()?;
//! let address = server.address();
//! let client = std::thread::spawn(move || {
//!     let mut client = Endpoint::new()?;
//!     let server = client.add_peer(&address)?;
//!     client.send(server, 7, "hello")
//! });
//!
//! let mut text = [0u8; 16];
//! let received = server.recv(Match::any_tag(), &mut text)?;
//! assert_eq!((received.tag, &text[..received.len]), (7, &b"hello"[..]));
//! # client.join().unwrap()?;
//! # Ok::<(), doorbell::Error>(())
//! ```
//!
//! - **Blocking calls borrow** their buffers: [`Endpoint::send`], [`Endpoint::recv`], [`Endpoint::put`].
//! - **Posted operations own** theirs, and [`Endpoint::wait`] hands them back: [`Endpoint::post_send`].
//! - **Memory that a peer can write is [`SharedBytes`]**, never a slice. A [`SharedBuffer`] is copied once
//!   on its way to a local peer, and a [`Region`] can be read and written by peers.
//!
//! This crate adds the operating system to the engine in `doorbell-core`: links, memory, waiting and
//! [`Settings`]. Faces that need the engine itself find it in [`raw`].

mod buffer;
mod domain;
mod driver;
mod endpoint;
mod error;
mod extents;
mod heap;
pub mod launch;
mod links;
mod notice;
mod orphans;
mod pace;
mod patience;
mod pins;
mod region;
mod request;
pub mod settings;
mod shared;
mod shm;
mod slots;
mod sparse;
mod tcp;
mod verbs;

pub use buffer::{Gather, Owned, Pack, Part, Scatter, Source, Target, Unpack};
pub use domain::Domain;
pub use doorbell_core::connection::State as ConnectionState;
pub use doorbell_core::{
    Access, Address, Admission, Atomic, AtomicOp, Counter, Counters, Error as ErrorKind, Label,
    MAX_PRIVATE_DATA, Match, Peer, Queue, Remote, Signal, Stall, Until, WIRE_VERSION, Width,
};
pub use endpoint::{Claimed, Endpoint, Incoming};
pub use error::{Error, Failed};
pub use heap::SharedBuffer;
pub use region::Region;
pub use request::{Output, Received, Request};
pub use settings::Settings;
pub use shared::SharedBytes;
pub use shm::Abilities;
pub use tcp::Addresses as TcpAddresses;
pub use verbs::{RdmaGid, RdmaPort, Verdict};

/// The engine behind an [`Endpoint`], for faces that manage buffers and requests themselves.
pub mod raw {
    pub use doorbell_core::{
        Buffer, Caller, Capacity, Claim, Completion, Contact, Outcome, Packer, Piece, RegionInfo, Request,
        Started, Status, barrier, copy_whole, lock,
    };

    pub use doorbell_sys::ForkLocal;

    pub use crate::driver::{Driver, Engine};
    pub use crate::error::kind_of;
    pub use crate::extents::Extents;
    pub use crate::notice::print as print_notice;
    pub use crate::patience::Patience;
    pub use crate::sparse::SparseRegion;
}
