//! The 64 bytes that name an endpoint and admit their holder to it.

use core::fmt;
use core::str::FromStr;

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::Error;

const MAGIC: u8 = 0xDB;

/// The version of addresses and frames. Peers must have the same.
pub const WIRE_VERSION: u8 = 2;

/// The key with which peers prove that they were given an endpoint's address.
pub type Secret = [u8; 16];

/// Where to knock first. Each link fills in its own fields; further paths are agreed while connecting.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Contact {
    /// The links that listen: [`Self::SHM`] and its siblings.
    pub links: u8,
    /// The service level for datagrams.
    pub service_level: u8,
    /// The TCP port.
    pub port: U16,
    /// The InfiniBand local id.
    pub lid: U16,
    /// An IPv6 address, an IPv4 address mapped into one, or a GID.
    pub ip: [u8; 16],
    /// Further IPv4 addresses to try, or zeros.
    pub more_ipv4: [[u8; 4]; 2],
    /// The number of the datagram queue pair, or the port of the RDMA connection manager.
    pub verbs_service: U32,
    /// Which card behind a proxy, or 0 if the other fields lead to the endpoint itself.
    pub card: U32,
}

impl Contact {
    /// Shared memory, found by the endpoint's id alone.
    pub const SHM: u8 = 1;
    /// A socket at `port` that sets connections up.
    pub const SOCKET: u8 = 2;
    /// An unreliable datagram queue pair that does.
    pub const DATAGRAM: u8 = 4;
    /// The RDMA connection manager, at `ip`.
    pub const RDMACM: u8 = 8;
    /// The socket may carry data too.
    pub const TCP: u8 = 16;
    /// Reliable queue pairs are worth offering.
    pub const VERBS: u8 = 32;
}

/// All that a peer needs to reach an endpoint.
///
/// It contains the endpoint's secret: hand it only to those who may send to the endpoint and reach its
/// regions. `Debug` leaves the secret out. [`Self::expose_hex`] and `parse` carry it as text.
#[derive(Clone, Copy, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Address {
    magic: u8,
    version: u8,
    contact: Contact,
    id: U64,
    secret: Secret,
}

static_assertions::assert_eq_size!(Address, [u8; Address::SIZE]);

impl Address {
    /// The length of an address.
    pub const SIZE: usize = 64;

    pub(crate) fn new(id: u64, secret: Secret, fill: impl FnOnce(&mut Contact)) -> Self {
        let mut contact = Contact::new_zeroed();
        fill(&mut contact);
        Self { magic: MAGIC, version: WIRE_VERSION, contact, id: id.into(), secret }
    }

    /// Reads what [`Self::to_bytes`] wrote.
    ///
    /// # Errors
    /// [`Error::InvalidAddress`], or [`Error::WrongVersion`] for an address from another release.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, Error> {
        match Self::read_from_bytes(bytes) {
            Ok(address @ Self { magic: MAGIC, version: WIRE_VERSION, .. }) => Ok(address),
            Ok(Self { magic: MAGIC, .. }) => Err(Error::WrongVersion),
            _ => Err(Error::InvalidAddress),
        }
    }

    /// The address as bytes, the same on every architecture.
    pub fn to_bytes(&self) -> [u8; Self::SIZE] {
        zerocopy::transmute!(*self)
    }

    /// The address as 128 hexadecimal digits, secret included.
    pub fn expose_hex(&self) -> impl fmt::Display + use<> {
        let bytes = self.to_bytes();
        fmt::from_fn(move |f| bytes.iter().try_for_each(|byte| write!(f, "{byte:02x}")))
    }

    /// The same address without the secret. It reaches only listeners that admit anyone.
    #[must_use]
    pub fn without_secret(self) -> Self {
        Self { secret: Secret::default(), ..self }
    }

    /// The endpoint's id, which is no secret.
    pub fn id(&self) -> u64 {
        self.id.get()
    }

    /// The first contacts.
    pub fn contact(&self) -> &Contact {
        &self.contact
    }

    pub(crate) fn secret(&self) -> Secret {
        self.secret
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Address({:016x})", self.id())
    }
}

impl FromStr for Address {
    type Err = Error;

    /// Reads [`Self::expose_hex`], in either letter case and with any white space around it.
    fn from_str(text: &str) -> Result<Self, Error> {
        let mut digits = text.trim().chars().map(|digit| digit.to_digit(16));
        let mut bytes = [0; Self::SIZE];
        for byte in &mut bytes {
            let (high, low) =
                digits.next().flatten().zip(digits.next().flatten()).ok_or(Error::InvalidAddress)?;
            *byte = (high << 4 | low) as u8;
        }
        if digits.next().is_some() { Err(Error::InvalidAddress) } else { Self::from_bytes(&bytes) }
    }
}

#[cfg(test)]
mod tests {
    use std::format;

    use super::*;

    fn address() -> Address {
        Address::new(7, [0xAB; 16], |contact| contact.links = Contact::SHM)
    }

    #[test]
    fn text_round_trips_as_people_paste_it() {
        let hex = format!("{}", address().expose_hex());
        assert_eq!(format!(" {}\r\n", hex.to_uppercase()).parse(), Ok(address()));
        for bad in [&hex[1..], &format!("{hex}0"), &hex.replace('a', "é"), ""] {
            assert_eq!(bad.parse::<Address>(), Err(Error::InvalidAddress));
        }
    }

    #[test]
    fn another_version_is_named() {
        let mut bytes = address().to_bytes();
        bytes[1] += 1;
        assert_eq!(Address::from_bytes(&bytes), Err(Error::WrongVersion));
        assert_eq!(Address::from_bytes(&[0; 64]), Err(Error::InvalidAddress));
    }

    #[test]
    fn debug_hides_the_secret() {
        assert_eq!(format!("{:?}", address()), "Address(0000000000000007)");
    }
}
