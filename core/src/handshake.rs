//! The connection frame, and the keyed hash that authenticates it.
//!
//! The key is the passive side's secret, which never travels. REP covers the active side's nonce and RTU
//! covers the passive side's, so each proves to the other that it holds the key now.

use siphasher::sip128::SipHasher24;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::connection::Message;
use crate::error::Outcome;
use crate::link::{MIN_FRAME, Offer};
use crate::{Error, Secret, WIRE_VERSION};

/// The most private data that a connection request or its answer carries.
pub const MAX_PRIVATE_DATA: usize = 96;

/// The head of a connection frame, in every version.
pub(crate) const HEAD: u32 = u32::from_le_bytes(*b"\0DBL");

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct PrivateData {
    len: u8,
    bytes: [u8; MAX_PRIVATE_DATA],
}

impl PrivateData {
    pub(crate) fn new(data: &[u8]) -> Result<Self, Error> {
        let mut private = Self { len: data.len() as u8, ..Self::new_zeroed() };
        private.bytes.get_mut(..data.len()).ok_or(Error::InvalidArgument)?.copy_from_slice(data);
        Ok(private)
    }

    pub(crate) fn get(&self) -> &[u8] {
        &self.bytes[..usize::from(self.len).min(MAX_PRIVATE_DATA)]
    }
}

/// How many frames one side has sent: its next number, and a count of its control frames other than credit.
#[derive(Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Tally {
    pub(crate) numbered: U32,
    pub(crate) control: U32,
}

/// All six kinds have this layout. Up to `active_nonce` it is the same in every version, so that
/// another version can be refused in words that it understands.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Handshake {
    head: U32,
    version: u8,
    message: u8,
    /// Why a REJ refuses.
    pub(crate) reason: Outcome,
    pub(crate) active_nonce: U64,
    pub(crate) passive_nonce: U64,
    /// The sender's endpoint id.
    pub(crate) from: U64,
    /// The listener, or zero for the connection that an address stands for.
    pub(crate) port: U32,
    /// Where the sender's counts start.
    pub(crate) first: U32,
    /// The longest message that the sender takes unannounced.
    pub(crate) eager_limit: U32,
    pub(crate) sent: Tally,
    /// The next frame that the sender would take in order.
    pub(crate) received: U32,
    pub(crate) private_data: PrivateData,
    pub(crate) offer: Offer,
    proof: [u8; 16],
}

static_assertions::const_assert_eq!(size_of::<Handshake>(), 264);
static_assertions::const_assert!(size_of::<Handshake>() <= MIN_FRAME);

impl Handshake {
    pub(crate) fn new(message: Message) -> Self {
        Self { head: HEAD.into(), version: WIRE_VERSION, message: message as u8, ..Self::new_zeroed() }
    }

    pub(crate) fn message(&self) -> Option<Message> {
        Message::from_code(self.message)
    }

    pub(crate) fn has_our_version(&self) -> bool {
        self.version == WIRE_VERSION
    }

    pub(crate) fn sign(&mut self, key: &Secret) {
        self.proof = self.digest(key);
    }

    /// Takes the same time wherever the proofs differ.
    pub(crate) fn is_signed_by(&self, key: &Secret) -> bool {
        self.digest(key)
            .iter()
            .zip(self.proof)
            .fold(0, |difference, (ours, theirs)| difference | ours ^ theirs)
            == 0
    }

    fn digest(&self, key: &Secret) -> [u8; 16] {
        keyed_hash(key, &self.as_bytes()[..core::mem::offset_of!(Self, proof)]).to_le_bytes()
    }
}

/// SipHash-2-4, with 128 bits of output.
#[inline(never)]
pub(crate) fn keyed_hash(key: &Secret, bytes: &[u8]) -> u128 {
    SipHasher24::new_with_key(key).hash(bytes).as_u128()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_proof_covers_every_byte_and_needs_the_key() {
        let mut frame = Handshake::new(Message::Req);
        frame.sign(&[1; 16]);
        assert!(frame.is_signed_by(&[1; 16]) && !frame.is_signed_by(&[2; 16]));
        for byte in 0..size_of::<Handshake>() {
            let mut forged = frame;
            forged.as_mut_bytes()[byte] ^= 1;
            assert!(!forged.is_signed_by(&[1; 16]), "byte {byte}");
        }
    }
}
