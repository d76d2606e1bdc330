//! Put, get and atomics, from the side that starts them.
//!
//! An access to a mapped region is a plain copy or a CPU atomic, done at once. Others join the send queue,
//! and go to a device or as numbered frames, which the target takes in order. A fence therefore has only
//! two things to do: wait for reads and transfers in flight, and keep shortcuts behind unacknowledged frames.

use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::op::{Flags, Kind, Marks, Op, Phase, Work};
use super::service::{Blocked, Step};
use super::{Endpoint, Engine, Slot, Started};
use crate::blocks::{BLOCK, INLINE, blocks_for};
use crate::buffer::Way;
use crate::link::{Link, Shortcut, Window};
use crate::queue_pair::State::ReadyToSend;
use crate::region::permit;
use crate::sync::{Edge, Ordering};
use crate::table::Id;
use crate::wire::{Envelope, Shape, encode_atomic};
use crate::{Access, Atomic, AtomicOp, Buffer, Counter, Error, Outcome, Peer};

/// What a peer says of one of its regions. [`Endpoint::attach`] fills it in.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct RegionInfo {
    pub(super) length: U64,
    pub(super) window: Window,
    pub(super) access: u8,
}

impl Default for RegionInfo {
    fn default() -> Self {
        Self::new_zeroed()
    }
}

/// A peer's region. It is plain data, and holds nothing open.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Remote {
    peer: Peer,
    access: Access,
    key: u64,
    length: u64,
    window: Window,
}

impl Remote {
    /// A region known only by its key. Each access goes as frames, and the peer checks it.
    pub const fn by_key(peer: Peer, key: u64) -> Self {
        Self { peer, key, length: u64::MAX, access: Access::READ_WRITE, window: Window::NONE }
    }

    /// The same region as its owner describes it: checked here too, and reached by a shortcut if there is
    /// one.
    #[must_use]
    pub fn described_by(self, info: &RegionInfo) -> Self {
        Self {
            length: info.length.get(),
            access: Access::from_bits_truncate(info.access),
            window: info.window,
            ..self
        }
    }

    /// The region's owner.
    pub const fn peer(&self) -> Peer {
        self.peer
    }

    /// The region's length, or `u64::MAX` if it is known only by its key.
    pub const fn length(&self) -> u64 {
        self.length
    }

    /// Whether puts and gets of contiguous buffers can complete while the owner makes no call. Atomics can
    /// too if the region is mapped, but not through a device.
    pub fn is_direct(&self) -> bool {
        self.window.get().is_some()
    }
}

/// The atomic that tells a put's target that the bytes are there.
#[derive(Clone, Copy, Debug)]
pub struct Signal<'a> {
    /// A region of the put's target.
    pub region: &'a Remote,
    /// The word's offset in it.
    pub offset: u64,
    /// What is done to the word.
    pub atomic: Atomic,
}

impl<L: Link> Endpoint<'_, L> {
    /// Asks a region's owner to describe it, for [`Remote::described_by`].
    ///
    /// # Safety
    /// `info` is writable and otherwise unused until the operation is done or its request has completed.
    ///
    /// # Errors
    /// As for [`Self::send`]. It completes with [`Error::AccessDenied`] if no region has the key.
    pub unsafe fn attach(&mut self, region: &Remote, info: *mut RegionInfo) -> Result<Started, Error> {
        let (region, buffer) = (
            Remote::by_key(region.peer, region.key),
            Buffer::contiguous(info.cast(), size_of::<RegionInfo>()),
        );
        self.queue_access(Kind::Attach, &region, 0, buffer, Atomic::new_zeroed())?.checked(drop)
    }

    /// Where all of a region is mapped, if an access could be made there right now. The link says for how long.
    pub fn view(&mut self, region: &Remote) -> Option<*mut u8> {
        self.reach(region, 0, region.length.try_into().ok()?, region.access).ok()?
    }

    /// Writes to a region. It is complete when the buffer is free; [`Self::flush`] waits for the target.
    ///
    /// # Safety
    /// As for [`Self::send`].
    ///
    /// # Errors
    /// As for [`Self::send`], [`Error::OutOfBounds`] and [`Error::AccessDenied`]. What only the target can
    /// tell is reported by the next flush.
    #[inline(always)]
    pub unsafe fn put(&mut self, to: &Remote, offset: u64, buffer: Buffer) -> Result<Started, Error> {
        // SAFETY: the caller's promise.
        unsafe { self.copy_remote(Way::Pack, to, offset, buffer) }
    }

    /// Reads from a region.
    ///
    /// # Safety
    /// As for [`Self::receive`].
    ///
    /// # Errors
    /// As for [`Self::send`], [`Error::OutOfBounds`] and [`Error::AccessDenied`].
    #[inline(always)]
    pub unsafe fn get(&mut self, from: &Remote, offset: u64, buffer: Buffer) -> Result<Started, Error> {
        // SAFETY: the caller's promise.
        unsafe { self.copy_remote(Way::Unpack, from, offset, buffer) }
    }

    #[inline(always)]
    unsafe fn copy_remote(
        &mut self,
        way: Way,
        region: &Remote,
        offset: u64,
        buffer: Buffer,
    ) -> Result<Started, Error> {
        let (kind, access, counter) = match way {
            Way::Pack => (Kind::Put, Access::WRITE, Counter::Puts),
            Way::Unpack => (Kind::Get, Access::READ, Counter::Gets),
        };
        let theirs = self.reach(region, offset, buffer.len, access)?;
        self.engine.count(counter, 1);
        let Some(theirs) = theirs else {
            return self.queue_access(kind, region, offset, buffer, Atomic::new_zeroed())?.checked(drop);
        };
        // SAFETY: the caller vouches for the buffer, and the link for the view.
        unsafe { buffer.move_all(way, theirs) };
        Ok(Started::Done(()))
    }

    /// A put, and then an atomic that takes effect only once all its bytes are visible.
    ///
    /// # Safety
    /// As for [`Self::send`].
    ///
    /// # Errors
    /// As for [`Self::put`], and [`Error::InvalidArgument`] if the regions are not of one peer.
    pub unsafe fn put_signal(
        &mut self,
        to: &Remote,
        offset: u64,
        buffer: Buffer,
        signal: Signal<'_>,
    ) -> Result<Started, Error> {
        if signal.region.peer != to.peer {
            return Err(Error::InvalidArgument);
        }
        let word = self.reach_word(signal.region, signal.offset, &signal.atomic)?;
        if let Some((theirs, word)) = self.reach(to, offset, buffer.len, Access::WRITE)?.zip(word) {
            self.engine.count(Counter::Puts, 1);
            self.engine.count(Counter::Atomics, 1);
            // SAFETY: the caller vouches for the buffer, and the link for both views. The atomic releases.
            return unsafe {
                buffer.move_all(Way::Pack, theirs);
                signal.atomic.apply(word).map(|_| Started::Done(()))
            };
        }
        // Both go as frames, which keep their order. The signal's request stands for the two.
        let slot = self.open_for_sends(to.peer)?;
        let engine = &mut self.engine;
        let put = engine.new_peer_op(to.peer.bits(), to.key, buffer)?;
        let update = engine
            .new_peer_op(to.peer.bits(), signal.region.key, NO_BUFFER)
            .inspect_err(|_| engine.free_op(put))?;
        engine.ops[put].flags |= Flags::DETACHED;
        let work = engine.access_work(slot, Kind::Put, offset, buffer.len);
        engine.start_work(put, work, Phase::Queued);
        engine.count(Counter::Puts, 1);
        engine.count(Counter::Atomics, 1);
        let work = Work { atomic: signal.atomic, ..engine.access_work(slot, Kind::Signal, signal.offset, 0) };
        engine.start_work(update, work, Phase::Queued);
        self.serve(slot);
        self.engine.started(update).checked(drop)
    }

    /// An atomic whose old value is not wanted. Like a put, it is complete when it is on its way.
    ///
    /// # Errors
    /// As for [`Self::put`], and [`Error::Misaligned`].
    #[inline(always)]
    pub fn update(&mut self, region: &Remote, offset: u64, atomic: Atomic) -> Result<Started, Error> {
        Ok(self.atomic(Kind::Update, region, offset, atomic)?.map(drop))
    }

    /// An atomic that yields the word's old value: at once, or as the `data` of its status.
    ///
    /// # Errors
    /// As for [`Self::get`], and [`Error::Misaligned`].
    #[inline(always)]
    pub fn fetch(&mut self, region: &Remote, offset: u64, atomic: Atomic) -> Result<Started<u64>, Error> {
        self.atomic(Kind::Fetch, region, offset, atomic)
    }

    #[inline(always)]
    fn atomic(
        &mut self,
        kind: Kind,
        region: &Remote,
        offset: u64,
        atomic: Atomic,
    ) -> Result<Started<u64>, Error> {
        let word = self.reach_word(region, offset, &atomic)?;
        self.engine.count(Counter::Atomics, 1);
        match word {
            // SAFETY: the link vouches for the view.
            Some(word) => unsafe { atomic.apply(word) }.map(Started::Done),
            None => self
                .queue_access(kind, region, offset, NO_BUFFER, atomic)?
                .checked(|status| status.data.unwrap_or(0)),
        }
    }

    /// Makes the accesses to `peer` that were started before take effect before those started after.
    ///
    /// # Errors
    /// [`Error::UnknownPeer`].
    #[inline]
    pub fn fence(&mut self, peer: Peer) -> Result<(), Error> {
        Edge::RemoteWrite.fence(Ordering::AcqRel);
        let remote = &mut self.engine.pairs[self.engine.directory.resolve(peer)?].remote;
        if (remote.accesses != 0 || remote.dirty) && !remote.fence_next {
            (remote.fence_next, remote.fences) = (true, remote.fences + 1);
        }
        Ok(())
    }

    /// Completes when all earlier accesses to `peer` have taken effect there.
    ///
    /// # Errors
    /// As for [`Self::send`], or why the peer refused a put or an update since the last flush.
    #[inline]
    pub fn flush(&mut self, peer: Peer) -> Result<Started, Error> {
        Edge::RemoteWrite.fence(Ordering::SeqCst);
        let slot = self.open_for_sends(peer)?;
        let remote = &mut self.engine.pairs[slot].remote;
        remote.asks_ahead = core::mem::take(&mut remote.writes) == 1;
        if remote.accesses == 0 && !remote.dirty {
            return core::mem::take(&mut remote.failure).result().map(Started::Done);
        }
        let id = self.engine.new_peer_op(peer.bits(), 0, NO_BUFFER)?;
        self.enqueue(slot, id, Work::new(Kind::Flush, 0)).checked(drop)
    }

    /// Checks an access as far as is known here, and returns its address if it can be made right now.
    #[inline(always)]
    fn reach(
        &mut self,
        region: &Remote,
        offset: u64,
        len: usize,
        access: Access,
    ) -> Result<Option<*mut u8>, Error> {
        permit(region.length, region.access, offset, len as u64, access)?;
        let pair = &self.engine.pairs[self.engine.slot_in(region.peer.bits())];
        let unhindered = pair.live == region.peer.bits()
            && pair.queue_pair == ReadyToSend
            && pair.remote.fences == 0
            && !pair.remote.barred;
        let window = region.window.get().filter(|_| unhindered);
        Ok(window.and_then(|window| self.link.view(pair.path, window.plus(offset), len, access)))
    }

    #[inline(always)]
    fn reach_word(
        &mut self,
        region: &Remote,
        offset: u64,
        atomic: &Atomic,
    ) -> Result<Option<*mut u8>, Error> {
        let word = self.reach(region, offset, atomic.width.bytes() as usize, access_for(atomic))?;
        match word {
            Some(word) if !(word.addr() as u64).is_multiple_of(atomic.width.bytes()) => {
                Err(Error::Misaligned)
            }
            _ => Ok(word),
        }
    }

    #[inline(never)]
    fn queue_access(
        &mut self,
        kind: Kind,
        region: &Remote,
        offset: u64,
        buffer: Buffer,
        atomic: Atomic,
    ) -> Result<Started<super::Status>, Error> {
        let slot = self.open_for_sends(region.peer)?;
        let id = self.engine.new_peer_op(region.peer.bits(), region.key, buffer)?;
        let work =
            Work { window: region.window, atomic, ..self.engine.access_work(slot, kind, offset, buffer.len) };
        let (started, engine) = (self.enqueue(slot, id, work), &mut self.engine);
        if engine.ops[id].phase == Phase::Device && engine.work[id].marks.contains(Marks::COPIED) {
            // Only a fence or a flush need wait for the device.
            engine.ops[id].flags |= Flags::DETACHED;
            return Ok(Started::Done(engine.status(id)));
        }
        Ok(started)
    }

    /// Takes the next step for the access or flush at the head of the queue.
    pub(super) fn advance_access(&mut self, slot: Slot, id: Id<Op>) -> Step {
        let (remote, work) = (&mut self.engine.pairs[slot].remote, &mut self.engine.work[id]);
        if remote.in_flight != 0 && (work.kind == Kind::Flush || work.marks.contains(Marks::FENCED)) {
            return Err(Blocked);
        }
        if work.marks.contains(Marks::FENCED) {
            work.marks.remove(Marks::FENCED);
            (remote.fences, remote.barred, remote.barrier) =
                (remote.fences - 1, remote.dirty, remote.written);
        }
        if work.kind == Kind::Flush {
            if remote.dirty { self.engine.await_ack(slot, id) } else { self.engine.complete_flush(slot, id) }
        } else if work.window.get().is_none() || !self.take_shortcut(slot, id)? {
            self.engine.work[id].window = Window::NONE;
            self.send_access(slot, id)?;
        }
        Ok(())
    }

    /// Returns false if the access has to go as frames.
    fn take_shortcut(&mut self, slot: Slot, id: Id<Op>) -> Result<bool, Blocked> {
        let (pair, Work { kind, window, offset, total, atomic, .. }) =
            (&mut self.engine.pairs[slot], &self.engine.work[id]);
        let (kind, window, atomic) = (*kind, window.plus(*offset), *atomic);
        let (access, len) = match kind {
            Kind::Put => (Access::WRITE, *total as usize),
            Kind::Get => (Access::READ, *total as usize),
            // A device's atomics are not atomic against the owner's CPU.
            _ if pair.routes.shortcut == Shortcut::Device => return Ok(false),
            _ => (access_for(&atomic), atomic.width.bytes() as usize),
        };
        if pair.remote.barred {
            pair.want_ack();
            return Err(Blocked);
        }
        if pair.routes.shortcut == Shortcut::Device {
            let started = self.start_transfer(slot, id, access)?;
            if started {
                self.engine.note_in_flight(slot, id, Marks::empty());
            }
            return Ok(started);
        }
        let Some(theirs) = self.link.view(pair.path, window, len, access) else { return Ok(false) };
        let engine = &mut self.engine;
        Edge::RemoteWrite.fence(Ordering::AcqRel);
        let mut result = Ok(());
        // SAFETY: the link vouches for the view, and `len` is the capacity of a put's or get's buffer.
        unsafe {
            match kind {
                Kind::Put => engine.move_bytes(id, Way::Pack, 0, theirs, len),
                Kind::Get => engine.move_bytes(id, Way::Unpack, 0, theirs, len),
                _ => result = atomic.apply(theirs).map(|old| engine.set_data(id, old)),
            }
        }
        engine.complete(id, result.into());
        Ok(true)
    }

    fn send_access(&mut self, slot: Slot, id: Id<Op>) -> Step {
        self.engine.require_credit(slot, 0)?;
        let Work { kind, offset, total, atomic, .. } = self.engine.work[id];
        let (shape, answered) = match kind {
            Kind::Put => return self.send_put(slot, id),
            Kind::Get => (Shape::GET, Marks::ANSWERED | Marks::EXPECTS_DATA),
            Kind::Attach => (Shape::ATTACH, Marks::ANSWERED | Marks::EXPECTS_DATA),
            Kind::Fetch => (Shape::ATOMIC, Marks::ANSWERED),
            _ => (Shape::ATOMIC.with(Shape::SIGNAL, kind == Kind::Signal), Marks::empty()),
        };
        let (code, operands) = encode_atomic(&atomic);
        let is_atomic = shape.kind() == Shape::ATOMIC;
        let envelope = Envelope {
            shape: shape.with(Shape::DATA | Shape::LONG, true),
            tag: self.engine.ops[id].pattern.tag,
            data: offset,
            length: if is_atomic { code } else { total },
            token: if answered.is_empty() { 0 } else { self.engine.request(id).bits() },
        };
        let header = envelope.header(self.engine.pairs[slot].allowance.next);
        self.send_header(slot, &if is_atomic { header.and(&operands) } else { header })?;
        self.engine.pairs[slot].allowance.spend(0);
        if answered.is_empty() {
            self.engine.note_written(slot);
            self.engine.join_batch(slot, id);
            self.engine.complete_write(slot, id);
        } else {
            self.engine.note_in_flight(slot, id, answered);
            self.engine.move_to(id, Phase::Waiting);
        }
        Ok(())
    }

    /// Sends one fragment. Where it may have to wait in a sequence ring, it costs blocks like a message.
    fn send_put(&mut self, slot: Slot, id: Id<Op>) -> Step {
        let (pair, Work { offset, total, moved, .. }) = (&self.engine.pairs[slot], &self.engine.work[id]);
        let (offset, total, moved) = (offset.wrapping_add(*moved), *total, *moved);
        let paths = pair.routes.for_length(total);
        let path = paths[pair.allowance.next.number() as usize % paths.len()];
        let mut len = (total - moved).min(self.fragment_size(path) as u64) as usize;
        if !pair.routes.ordered {
            let room = match pair.allowance.tight {
                true => (pair.allowance.blocks() as usize).saturating_mul(BLOCK),
                false => pair.routes.eager_limit as usize,
            };
            len = len.min(room.max(INLINE));
        }
        let blocks = if pair.routes.ordered { 0 } else { blocks_for(len) };
        let (shape, tag) = (Shape::PUT.with(Shape::DATA, true), self.engine.ops[id].pattern.tag);
        let header =
            Envelope { shape, tag, data: offset, ..Envelope::new_zeroed() }.header(pair.allowance.next);
        self.engine.require_credit(slot, blocks)?;
        self.send_fragment(path, &header, id, moved + len as u64)?;
        self.engine.pairs[slot].allowance.spend(blocks);
        self.engine.note_written(slot);
        if self.engine.work[id].moved == total {
            self.engine.complete_write(slot, id);
        }
        Ok(())
    }
}

pub(super) const NO_BUFFER: Buffer = Buffer::contiguous(core::ptr::null_mut(), 0);

/// The rights that an atomic needs.
pub(super) fn access_for(atomic: &Atomic) -> Access {
    if atomic.op == AtomicOp::Load { Access::READ } else { Access::READ_WRITE }
}

impl Engine<'_> {
    /// The work of a new access, which takes on a fence that is waiting for one.
    fn access_work(&mut self, slot: Slot, kind: Kind, offset: u64, len: usize) -> Work {
        let fenced = core::mem::take(&mut self.pairs[slot].remote.fence_next);
        Work {
            offset,
            marks: if fenced { Marks::FENCED } else { Marks::empty() },
            ..Work::new(kind, len as u64)
        }
    }

    fn note_in_flight(&mut self, slot: Slot, id: Id<Op>, marks: Marks) {
        self.work[id].marks |= marks | Marks::IN_FLIGHT;
        self.pairs[slot].remote.in_flight += 1;
    }

    fn note_written(&mut self, slot: Slot) {
        let pair = &mut self.pairs[slot];
        (pair.remote.dirty, pair.remote.written) = (true, pair.allowance.next);
    }

    fn complete_write(&mut self, slot: Slot, id: Id<Op>) {
        let pair = &mut self.pairs[slot];
        pair.remote.writes = pair.remote.writes.saturating_add(1);
        if core::mem::take(&mut pair.remote.asks_ahead) {
            pair.want_ack();
        }
        self.complete(id, Outcome::OK);
    }

    pub(super) fn complete_flush(&mut self, slot: Slot, id: Id<Op>) {
        Edge::RemoteWrite.fence(Ordering::SeqCst);
        let failure = core::mem::take(&mut self.pairs[slot].remote.failure);
        self.complete(id, failure);
    }
}
