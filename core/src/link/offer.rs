//! What links tell each other about further paths while a connection is made.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::Contact;

/// Which end of a connection opens paths, and what it knows of the other.
#[derive(Clone, Copy, Debug)]
pub enum Side<'a> {
    /// The one that has dialled these contacts.
    Active(&'a Contact),
    /// The one that has been made this offer.
    Passive(&'a Offer),
}

/// Whether an offered path leads to the peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Joined {
    /// It does not, and the engine closes it.
    No,
    /// The active side's link is finding out, in bounded time and with no help from the peer.
    Trying,
    /// It does.
    Yes,
}

/// A record for each offered path, under a kind that its link has chosen.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub struct Offer([u8; 96]);

impl Offer {
    /// Adds a record under a non-zero `kind`. Returns false if it does not fit.
    pub fn add(&mut self, kind: u8, record: &[u8]) -> bool {
        let used: usize = self.all().map(|(_, record)| record.len() + 2).sum();
        let Some([head_kind, len, bytes @ ..]) = self.0.get_mut(used..used + record.len() + 2) else {
            return false;
        };
        (*head_kind, *len) = (kind, record.len() as u8);
        bytes.copy_from_slice(record);
        true
    }

    /// The records of this kind.
    pub fn records(&self, kind: u8) -> impl Iterator<Item = &[u8]> {
        self.all().filter_map(move |(found, record)| (found == kind).then_some(record))
    }

    fn all(&self) -> impl Iterator<Item = (u8, &[u8])> {
        let mut rest = &self.0[..];
        core::iter::from_fn(move || {
            let &[kind @ 1..=u8::MAX, len] = rest.split_off(..2)? else { return None };
            Some((kind, rest.split_off(..usize::from(len))?))
        })
    }
}

#[cfg(test)]
mod tests {
    use zerocopy::FromZeros;

    use super::*;

    #[test]
    fn an_offer_holds_records_until_it_is_full() {
        let mut offer = Offer::new_zeroed();
        assert!(offer.add(1, b"one") && offer.add(2, &[7; 84]) && offer.add(1, b"two"));
        assert!(!offer.add(3, b""));
        assert!(offer.records(1).eq([b"one", b"two"]) && offer.records(2).eq([&[7; 84]]));
        assert_eq!(offer.records(3).next(), None);
    }

    #[test]
    fn a_record_that_overruns_the_offer_is_absent() {
        assert_eq!(Offer([200; 96]).records(200).next(), None);
    }
}
