//! The memory that two peers share: a header page, then the dialler's ring and the listener's.
//!
//! It starts as zeros, and is made of words that are valid for any bits. It holds nothing private.

use std::sync::atomic::AtomicU32;

use doorbell_core::bell::Attention;
use doorbell_core::ring::EXPRESS_SIZE;
use doorbell_core::ticket::{TICKETS, Ticket};

/// Keeps its contents away from their neighbours, on cores that fetch cache lines in pairs too.
#[repr(C, align(128))]
pub(super) struct Apart<T>(pub(super) T);

#[repr(C, align(32))]
pub(super) struct Spaced(pub(super) Ticket);

/// What one side publishes, or is told.
#[repr(C)]
pub(super) struct Side {
    /// Its request to be woken. This line rarely changes, so the other side reads it for nothing.
    pub(super) attention: Attention,
    /// It has given the path up, and may have reused any memory that it exposed.
    pub(super) closed: AtomicU32,
    /// It would like the ring that it sends in to grow, and by how many bytes that ring may have.
    pub(super) wants_growth: AtomicU32,
    pub(super) holds_growth: AtomicU32,
    /// By how many bytes it lets the other side's ring grow.
    pub(super) allows_growth: AtomicU32,
    /// How far it has read.
    pub(super) cursor: Apart<[AtomicU32; 2]>,
    /// For the copies that it receives.
    pub(super) tickets: [Spaced; TICKETS as usize],
}

#[repr(C)]
pub(super) struct Header {
    pub(super) express: Apart<[[AtomicU32; EXPRESS_SIZE / 4]; 2]>,
    pub(super) sides: [Side; 2],
}

static_assertions::const_assert_eq!(size_of::<Header>(), 2688);
static_assertions::const_assert_eq!(std::mem::offset_of!(Header, sides), 128);
static_assertions::const_assert_eq!(std::mem::offset_of!(Side, cursor), 128);
static_assertions::const_assert_eq!(std::mem::offset_of!(Side, tickets), 256);
