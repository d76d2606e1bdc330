//! What an end has been given and has not sent. Only a ring moves it, and a socket's ring may lag.

use std::collections::VecDeque;
use std::time::Duration;

use crate::network::{Kind, Network, Packet};
use crate::weather::Seen;

pub(crate) enum Item {
    Frame(Vec<u8>),
    /// A payload that is read only as it leaves, of which `done` bytes have.
    Lent {
        header: Vec<u8>,
        payload: *const [u8],
        done: usize,
    },
}

#[derive(Default)]
pub(crate) struct Batch {
    items: VecDeque<Item>,
    /// How many of them came after the last ring.
    pub(crate) unrung: usize,
    clogged_until: Duration,
    pub(crate) busy_until: Duration,
}

impl Batch {
    pub(crate) fn len(&self) -> usize {
        self.items.len()
    }

    /// Whether a frame that ends with these bytes has yet to leave.
    pub(crate) fn holds(&self, tail: &[u8]) -> bool {
        self.items.iter().any(|item| matches!(item, Item::Frame(bytes) if bytes.ends_with(tail)))
    }
}

impl Network {
    pub(crate) fn batch(&mut self, end: usize, mut item: Item) {
        let (Item::Frame(bytes) | Item::Lent { header: bytes, .. }) = &mut item;
        self.garble(bytes);
        let batch = &mut self.ends[end].batch;
        batch.items.push_back(item);
        batch.unrung += 1;
    }

    /// Sends as much as the path takes now, and says whether that was all.
    pub(crate) fn ring(&mut self, end: usize) -> bool {
        let unrung = std::mem::take(&mut self.ends[end].batch.unrung);
        while self.ends[end].batch.len() != 0 {
            if self.is_clogged(end) {
                self.note(Seen::RingLagged);
                return false;
            }
            let is_late = self.ends[end].batch.len() > unrung;
            let packet = self.next_packet(end);
            if is_late && matches!(packet, Packet::Part { .. }) {
                self.note(Seen::LateRead);
            }
            self.post_packet(end, packet);
            self.ends[end].batch.busy_until = self.now + self.weather.busy_for;
        }
        true
    }

    fn is_clogged(&mut self, end: usize) -> bool {
        let may_clog = self.ends[end].kind == Kind::Socket && self.now >= self.ends[end].batch.clogged_until;
        if may_clog && self.rng.f32() < self.weather.socket.clogging {
            let until = self.soon();
            self.ends[end].batch.clogged_until = until;
            self.wake_at(end, until);
        }
        self.now < self.ends[end].batch.clogged_until
    }

    fn next_packet(&mut self, end: usize) -> Packet {
        let (header, payload, done) = match self.ends[end].batch.items.pop_front().unwrap() {
            Item::Frame(bytes) => return Packet::Frame(bytes),
            Item::Lent { header, payload, done } => (header, payload, done),
        };
        let left = payload.len() - done;
        let len = if self.rng.u8(..3) == 0 { left } else { self.rng.usize(1..=left) };
        if len < left {
            let rest = Item::Lent { header: header.clone(), payload, done: done + len };
            self.ends[end].batch.items.push_front(rest);
            self.note(Seen::PartSplit);
        }
        let bytes = self.read_lent(payload.cast::<u8>().cast_mut().wrapping_add(done), len);
        Packet::Part { header, done, left, bytes }
    }

    /// A closed path lingers for the frames that it has copies of, but its stream ends at the first loan.
    pub(crate) fn linger(&mut self, end: usize) {
        for item in std::mem::take(&mut self.ends[end].batch).items {
            let Item::Frame(bytes) = item else { break };
            self.post_packet(end, Packet::Frame(bytes));
        }
    }
}
