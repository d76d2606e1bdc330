//! Frames that must be kept: unexpected messages, early arrivals, and requests still to be answered.

use zerocopy::FromZeros;

use super::{Capacity, Engine, Slot};
use crate::blocks::{Blocks, Chain, Cursor, INLINE, blocks_for};
use crate::copy::copy;
use crate::credit::Room;
use crate::link::Frame;
use crate::matching::{Key, Stored, Unexpected};
use crate::table::{Id, Linked, Links, Pool, Table};
use crate::wire::{Envelope, Shape};
use crate::{Error, Memory, Outcome};

/// Why a parcel is kept.
#[derive(Clone, Copy, PartialEq, Eq, FromZeros)]
#[repr(u8)]
pub(super) enum Keeping {
    Free = 0,
    /// In a sequence ring.
    Early,
    /// In the unexpected queue.
    Unexpected,
    /// A probe has claimed it.
    Claimed,
    /// It was claimed, and then its sender went before the payload came. `data` is the cause.
    Orphaned,
    /// A get or attach on its connection's list of answers. `body` counts the bytes sent.
    Serving,
    /// On that list too, to tell operation `token` its value `data` and its outcome `length`.
    Finishing,
}

/// A numbered frame's envelope, with its payload if that is short.
#[derive(FromZeros)]
#[repr(C)]
pub(super) struct Parcel {
    pub(super) tag: u64,
    pub(super) length: u64,
    pub(super) data: u64,
    pub(super) token: u64,
    pub(super) body: [u8; INLINE],
    links: Links<Parcel>,
    pub(super) source: u32,
    pub(super) generation: u16,
    pub(super) shape: Shape,
    pub(super) status: Keeping,
}

static_assertions::assert_eq_size!(Parcel, [u8; 64]);

impl Linked for Parcel {
    #[inline(always)]
    fn links(&mut self) -> &mut Links<Self> {
        &mut self.links
    }
}

impl Stored for Parcel {
    #[inline(always)]
    fn key(&self) -> Key {
        Key { tag: self.tag, source: self.source }
    }
}

impl Parcel {
    #[inline(always)]
    pub(super) fn envelope(&self) -> Envelope {
        Envelope { shape: self.shape, tag: self.tag, data: self.data, length: self.length, token: self.token }
    }

    /// The length of the payload, where that is not a fixed record.
    #[inline(always)]
    fn payload_len(&self) -> usize {
        if matches!(self.shape.kind(), Shape::MESSAGE | Shape::PUT) { self.length as usize } else { 0 }
    }
}

/// All that counts against the cap on unexpected traffic.
pub(super) struct Store<'m> {
    pub(super) unexpected: Unexpected<'m, Parcel>,
    pub(super) parcels: Pool<'m, Parcel>,
    payloads: Table<'m, Chain, Parcel>,
    blocks: Blocks<'m>,
    pub(super) used: u32,
}

impl<'m> Store<'m> {
    pub(super) const fn size(capacity: &Capacity) -> usize {
        Table::<Parcel>::size(capacity.unexpected_messages)
            .saturating_add(Table::<Chain>::size(capacity.unexpected_messages))
            .saturating_add(Unexpected::<Parcel>::size(capacity.unexpected_messages))
            .saturating_add(Blocks::size(capacity.blocks()))
    }

    pub(super) fn new(memory: &mut Memory<'m>, capacity: &Capacity) -> Result<Self, Error> {
        Ok(Self {
            unexpected: Unexpected::new(memory, capacity.unexpected_messages)?,
            parcels: Pool::new(memory, capacity.unexpected_messages)?,
            payloads: Table::new(memory, capacity.unexpected_messages)?,
            blocks: Blocks::new(memory, capacity.blocks())?,
            used: 0,
        })
    }

    pub(super) fn free(&self) -> Room {
        Room { messages: self.parcels.capacity() - self.used, blocks: self.blocks.available() }
    }

    /// Appends to a stored payload, which must have room for `bytes` after `cursor`.
    pub(super) fn append(&mut self, cursor: &mut Cursor, bytes: Frame<'_>) {
        let mut done = 0;
        while done < bytes.len() {
            let (to, run) = self.blocks.run(cursor, bytes.len() - done);
            // SAFETY: the run lies in the store's blocks, and is no longer than the rest of the frame.
            unsafe { copy(bytes.start().add(done), to, run) };
            done += run;
        }
    }

    #[inline(never)]
    fn store_payload(&mut self, id: Id<Parcel>, len: usize, first: Frame<'_>) -> Option<Cursor> {
        self.payloads[id] = self.blocks.allocate(blocks_for(len))?;
        let mut cursor = self.payloads[id].start();
        self.append(&mut cursor, first);
        Some(cursor)
    }

    fn free_payload(&mut self, id: Id<Parcel>) {
        if self.parcels[id].payload_len() > INLINE {
            self.blocks.free(self.payloads[id]);
        }
    }
}

impl Engine<'_> {
    /// Keeps a frame, whose payload is no longer than its envelope says. Credit has promised the room, so
    /// this fails only for a peer that sent more than it was granted.
    #[inline(always)]
    pub(super) fn keep(
        &mut self,
        slot: Slot,
        key: Key,
        envelope: &Envelope,
        payload: Frame<'_>,
        status: Keeping,
    ) -> Option<Id<Parcel>> {
        let store = &mut self.store;
        let id = store.parcels.allocate()?;
        let parcel = &mut store.parcels[id];
        (parcel.tag, parcel.source, parcel.shape, parcel.status) =
            (key.tag, key.source, envelope.shape, status);
        (parcel.length, parcel.data, parcel.token) = (envelope.length, envelope.data, envelope.token);
        let len = parcel.payload_len();
        if len <= INLINE {
            // SAFETY: the length is cut to both sides.
            unsafe { copy(payload.start(), parcel.body.as_mut_ptr(), payload.len().min(INLINE)) };
        } else if let Some(cursor) = store.store_payload(id, len, payload) {
            if payload.len() < len {
                let assembly = &mut self.pairs[slot].assembly;
                (assembly.remaining, assembly.parcel, assembly.cursor) = (len - payload.len(), id, cursor);
            }
        } else {
            store.parcels[id].status = Keeping::Free;
            store.parcels.free(id);
            return None;
        }
        store.used += 1;
        self.pairs[slot].held += 1;
        Some(id)
    }

    /// Frees a parcel that is in no queue.
    #[inline(always)]
    pub(super) fn discard(&mut self, id: Id<Parcel>) {
        let slot = self.slot_in(self.store.parcels[id].source);
        if self.store.parcels[id].payload_len() > INLINE {
            self.drop_payload(slot, id);
        }
        self.discard_short(slot, id);
    }

    /// As [`Self::discard`], for one that has no blocks.
    #[inline(always)]
    pub(super) fn discard_short(&mut self, slot: Slot, id: Id<Parcel>) {
        let store = &mut self.store;
        let parcel = &mut store.parcels[id];
        (parcel.status, parcel.generation) = (Keeping::Free, parcel.generation.wrapping_add(1));
        store.used -= 1;
        if store.used == 0 {
            store.parcels.rewind();
        } else {
            store.parcels.free(id);
        }
        let pair = &mut self.pairs[slot];
        pair.held -= 1;
        if pair.held | pair.live == 0 {
            core::hint::cold_path();
            self.schedule(slot);
        }
    }

    /// Frees a message's payload. Fragments that are still to come will be dropped.
    pub(super) fn drop_payload(&mut self, slot: Slot, id: Id<Parcel>) {
        self.store.free_payload(id);
        self.store.parcels[id].shape = Shape::ANNOUNCE;
        if self.pairs[slot].assembly.parcel == id {
            self.pairs[slot].assembly.parcel = Id::NONE;
        }
    }

    /// How much of a parcel's payload has arrived.
    #[inline(always)]
    pub(super) fn arrived(&self, slot: Slot, id: Id<Parcel>) -> usize {
        let assembly = &self.pairs[slot].assembly;
        self.store.parcels[id].payload_len() - if assembly.parcel == id { assembly.remaining } else { 0 }
    }

    /// Shows `visit` the first `len` bytes of a parcel's payload, a run at a time with its offset.
    #[inline(always)]
    pub(super) fn each_run(
        &mut self,
        id: Id<Parcel>,
        len: usize,
        mut visit: impl FnMut(&mut Self, usize, Frame<'_>),
    ) {
        if self.store.parcels[id].payload_len() <= INLINE {
            let body = self.store.parcels[id].body;
            return visit(self, 0, body[..len.min(INLINE)].into());
        }
        let (mut cursor, mut done) = (self.store.payloads[id].start(), 0);
        while done < len {
            let (start, run) = self.store.blocks.run(&mut cursor, len - done);
            // SAFETY: the run lies in the parcel's blocks, which no visitor frees.
            visit(self, done, unsafe { Frame::from_raw(start, run) });
            done += run;
        }
    }

    /// Turns a parcel that is in no queue into the news that its sender's operation is over.
    pub(super) fn answer(&mut self, id: Id<Parcel>, result: Result<u64, Error>) {
        let slot = self.slot_in(self.store.parcels[id].source);
        self.drop_payload(slot, id);
        let parcel = &mut self.store.parcels[id];
        (parcel.data, parcel.length) = (result.unwrap_or(0), Outcome::from(result.map(drop)).code().into());
        parcel.status = Keeping::Finishing;
        self.queue_answer(slot, id);
    }

    pub(super) fn queue_answer(&mut self, slot: Slot, id: Id<Parcel>) {
        self.pairs[slot].answers.push(&mut self.store.parcels, id);
        self.schedule(slot);
    }

    /// Drops an unexpected message, and tells its sender why if that is waiting.
    pub(super) fn turn_away(&mut self, id: Id<Parcel>, why: Error) {
        self.store.unexpected.remove(&mut self.store.parcels, id);
        if self.store.parcels[id].token == 0 { self.discard(id) } else { self.answer(id, Err(why)) }
    }

    /// Whether a connection's unexpected messages will never be received.
    #[inline(always)]
    pub(super) fn is_unwanted(&self, slot: Slot) -> bool {
        self.pairs[slot].leaving && (self.closing || self.directory[slot].forgotten)
    }
}
