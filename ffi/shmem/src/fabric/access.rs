//! Puts, gets and atomics on PEs that are not mapped, and their order and completion.

use std::collections::BTreeMap;
use std::sync::MutexGuard;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};

use doorbell::raw::{Buffer, Engine, RegionInfo, SparseRegion, Started};
use doorbell::{Atomic, ErrorKind, Peer, Remote, Signal, Width};

use super::{Event, Fabric, State, fail};
use crate::call::Call;

/// The accesses that may be under way while their calls have returned.
const WINDOW: usize = 4096;

/// A put up to this long is copied, so that its call need not wait and it can travel with others.
const SHORT: usize = 96;

/// A place in another PE's segment.
#[derive(Clone, Copy)]
pub(crate) struct Far {
    pub(crate) pe: u32,
    pub(crate) key: u64,
    pub(crate) offset: usize,
}

impl Far {
    pub(crate) fn plus(self, bytes: usize) -> Self {
        Self { offset: self.offset + bytes, ..self }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Way {
    Put,
    Get,
}

/// When the local buffer of a transfer is done with.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Completion {
    /// When the call returns.
    Blocking,
    /// After the next quiet.
    Deferred,
}

/// The local side of a put or a get.
#[derive(Clone, Copy)]
pub(crate) struct Transfer {
    pub(crate) way: Way,
    pub(crate) ours: *mut u8,
    pub(crate) len: usize,
    pub(crate) completion: Completion,
}

impl Transfer {
    #[inline(always)]
    pub(crate) fn new<T>(way: Way, ours: *const T, len: usize, completion: Completion) -> Self {
        Self { way, ours: ours.cast_mut().cast(), len, completion }
    }

    /// If so, it is quicker in a frame with its signal than by RDMA and a fence.
    pub(crate) fn fits_a_frame(&self) -> bool {
        self.len <= 8 << 10
    }
}

/// Where an atomic's old value goes.
#[derive(Clone, Copy)]
pub(crate) enum Reply {
    None,
    /// To the caller, who waits.
    Now,
    /// There, by the next quiet.
    Later(*mut u8, Width),
}

impl Reply {
    pub(crate) unsafe fn give(self, old: u64) -> u64 {
        // SAFETY: the crate's terms.
        unsafe {
            match self {
                Self::Later(result, Width::U64) => result.cast::<u64>().write_unaligned(old),
                Self::Later(result, Width::U32) => result.cast::<u32>().write_unaligned(old as u32),
                Self::None | Self::Now => {}
            }
        }
        old
    }
}

/// The accesses of one context. Fencing it, and flushing it when it is clean, take no lock.
pub(crate) struct Stream {
    is_dirty: AtomicBool,
    fences: AtomicU64,
}

impl Stream {
    pub(crate) const fn new() -> Self {
        Self { is_dirty: AtomicBool::new(false), fences: AtomicU64::new(0) }
    }

    /// Each PE's next access passes the fence on to the engine.
    #[inline(always)]
    pub(crate) fn fence(&self) {
        if self.is_dirty.load(Relaxed) {
            self.fences.fetch_add(1, Relaxed);
        }
    }

    fn id(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }
}

/// A stream has made accesses to a PE that may not have taken effect.
struct Dirt {
    /// The stream's fences before the last of them, and its number among all accesses.
    fences: u64,
    serial: u64,
}

struct Slot {
    call: Call,
    pe: u32,
    reply: Reply,
    bytes: [u8; SHORT],
}

/// The accesses that are under way.
pub(super) struct Window {
    /// It never outgrows its capacity, so the bytes stay in place.
    slots: Vec<Slot>,
    vacant: Vec<u32>,
    /// By stream and PE.
    dirt: BTreeMap<(usize, u32), Dirt>,
    serial: u64,
    /// The list of the last flush, kept for the next.
    spare_flushes: Vec<(u32, u64, Result<Started, ErrorKind>)>,
}

// SAFETY: the pointers are to the program's buffers, which it has lent until the next quiet in any thread.
unsafe impl Send for Window {}

impl Window {
    pub(super) fn new() -> Self {
        Self {
            slots: Vec::with_capacity(WINDOW),
            vacant: Vec::new(),
            dirt: BTreeMap::new(),
            serial: 0,
            spare_flushes: Vec::new(),
        }
    }

    fn has_room(&self) -> bool {
        !self.vacant.is_empty() || self.slots.len() < WINDOW
    }

    fn begin(&mut self, call: Call, pe: u32, reply: Reply) -> (u32, *mut u8) {
        let index = self.vacant.pop().unwrap_or_else(|| {
            self.slots.push(Slot { call, pe, reply, bytes: [0; SHORT] });
            self.slots.len() as u32 - 1
        });
        // SAFETY: the slot exists. No reference is made, since the engine may be reading the bytes of others.
        unsafe {
            let slot = self.slots.as_mut_ptr().add(index as usize);
            ((*slot).call, (*slot).pe, (*slot).reply) = (call, pe, reply);
            (index, (&raw mut (*slot).bytes).cast())
        }
    }

    /// Delivers what an access has fetched, and returns its call and its PE.
    pub(super) fn end(&mut self, index: u32, fetched: Option<u64>) -> (Call, u32) {
        self.vacant.push(index);
        // SAFETY: the slot is one that `begin` gave out, with a reply on the crate's terms.
        unsafe {
            let Slot { call, pe, reply, .. } = *self.slots.as_ptr().add(index as usize);
            fetched.map(|old| reply.give(old));
            (call, pe)
        }
    }
}

type Begun<T = ()> = Result<Started<T>, ErrorKind>;

impl State {
    /// The PE's handle, with the stream's fences passed on. `dirties` says that the access may outlast its call.
    fn open(&mut self, stream: &Stream, pe: u32, dirties: bool) -> Result<Peer, ErrorKind> {
        let (peer, fences, window) = (self.peer(pe)?, stream.fences.load(Relaxed), &mut self.window);
        window.serial += 1;
        let dirt = Dirt { fences, serial: window.serial };
        let fenced_before = match window.dirt.get_mut(&(stream.id(), pe)) {
            Some(known) if dirties => std::mem::replace(known, dirt).fences,
            Some(known) => std::mem::replace(&mut known.fences, fences),
            None if dirties => {
                window.dirt.insert((stream.id(), pe), dirt);
                stream.is_dirty.store(true, Relaxed);
                fences
            }
            None => fences,
        };
        if fenced_before != fences {
            self.driver().engine().fence(peer)?;
        }
        Ok(peer)
    }

    /// Starts an access that is not waited for. `start` is given [`SHORT`] bytes that last as long.
    fn defer(
        &mut self,
        call: Call,
        (stream, pe): (&Stream, u32),
        reply: Reply,
        start: impl FnOnce(&mut Engine, Peer, *mut u8) -> Begun<Option<u64>>,
    ) -> Begun {
        let (peer, (slot, bytes)) = (self.open(stream, pe, true)?, self.window.begin(call, pe, reply));
        match start(self.driver().engine_for_access(), peer, bytes)? {
            Started::Done(fetched) => _ = self.window.end(slot, fetched),
            Started::Pending(request) => {
                self.driver().engine().notify(request, Event::Access(slot).bits())?
            }
        }
        self.reap();
        Ok(Started::Done(()))
    }

    /// Starts a transfer by `start`, in the way that its length and its completion allow.
    unsafe fn begin(
        &mut self,
        call: Call,
        (stream, pe): (&Stream, u32),
        Transfer { way, ours, len, completion }: Transfer,
        start: impl FnOnce(&mut Engine, Peer, Buffer) -> Begun,
    ) -> Begun {
        let is_copied = way == Way::Put && len <= SHORT;
        if completion == Completion::Blocking && !is_copied {
            let peer = self.open(stream, pe, way == Way::Put)?;
            return start(self.driver().engine(), peer, Buffer::contiguous(ours, len));
        }
        self.defer(call, (stream, pe), Reply::None, |engine, peer, spare| {
            if is_copied {
                // SAFETY: the crate's terms, and the slot has room.
                unsafe { spare.copy_from_nonoverlapping(ours, len) };
            }
            start(engine, peer, Buffer::contiguous(if is_copied { spare } else { ours }, len))
                .map(|started| started.map(|()| None))
        })
    }
}

impl Fabric {
    /// The state, with room in the window.
    fn engage_for_access(&self) -> MutexGuard<'_, State> {
        loop {
            let state = self.engage();
            if state.window.has_room() {
                return state;
            }
            drop(state);
            self.serve_until(|state| state.window.has_room());
        }
    }

    pub(super) fn attach(&self, call: Call, pe: u32, key: u64) -> Remote {
        let mut info = RegionInfo::default();
        let started = self.engage().start(pe, |engine, peer| {
            let region = Remote::by_key(peer, key);
            // SAFETY: `info` outlives the wait below.
            Ok((region, unsafe { engine.attach(&region, &raw mut info) }?))
        });
        let (region, started) = started.unwrap_or_else(|cause| fail(call, pe, cause));
        self.finish(call, pe, Ok(started));
        region.described_by(&info)
    }

    /// Puts or gets, one part of the far segment at a time.
    pub(crate) unsafe fn transfer(&self, call: Call, stream: &Stream, mut transfer: Transfer, mut far: Far) {
        while transfer.len != 0 {
            let (key, part) = SparseRegion::part(far.key, far.offset);
            let mut state = self.engage_for_access();
            let Some(&region) = state.parts.get(&(far.pe, key)) else {
                drop(state);
                let region = self.attach(call, far.pe, key);
                self.glance().parts.insert((far.pe, key), region);
                continue;
            };
            let (offset, len) = ((far.offset - part.start) as u64, transfer.len.min(part.end - far.offset));
            // SAFETY: the crate's terms, and a blocking transfer is finished below.
            let started = unsafe {
                state.begin(call, (stream, far.pe), Transfer { len, ..transfer }, |engine, _, buffer| {
                    match transfer.way {
                        Way::Put => engine.put(&region, offset, buffer),
                        Way::Get => engine.get(&region, offset, buffer),
                    }
                })
            };
            drop(state);
            self.finish(call, far.pe, started);
            (transfer.ours, transfer.len, far) =
                (transfer.ours.wrapping_add(len), transfer.len - len, far.plus(len));
        }
    }

    pub(crate) unsafe fn put_signal(
        &self,
        call: Call,
        stream: &Stream,
        transfer: Transfer,
        far: Far,
        (word, atomic): (Far, Atomic),
    ) {
        // SAFETY: as in `transfer`.
        let started = unsafe {
            self.engage_for_access().begin(call, (stream, far.pe), transfer, |engine, peer, buffer| {
                let signal =
                    Signal { region: &Remote::by_key(peer, word.key), offset: word.offset as u64, atomic };
                engine.put_signal(&Remote::by_key(peer, far.key), far.offset as u64, buffer, signal)
            })
        };
        self.finish(call, far.pe, started);
    }

    /// Returns the old value if that is the reply.
    pub(crate) unsafe fn atomic(
        &self,
        call: Call,
        stream: &Stream,
        Far { pe, key, offset }: Far,
        atomic: Atomic,
        reply: Reply,
    ) -> u64 {
        let mut state = self.engage_for_access();
        let fetch =
            |engine: &mut Engine, peer| engine.fetch(&Remote::by_key(peer, key), offset as u64, atomic);
        let started = match reply {
            Reply::Now => state.open(stream, pe, false).and_then(|peer| fetch(state.driver().engine(), peer)),
            _ => {
                let started = state.defer(call, (stream, pe), reply, |engine, peer, _| match reply {
                    Reply::None => {
                        Ok(engine.update(&Remote::by_key(peer, key), offset as u64, atomic)?.map(|()| None))
                    }
                    _ => Ok(fetch(engine, peer)?.map(Some)),
                });
                started.map(|_| Started::Done(0))
            }
        };
        drop(state);
        match started {
            Ok(Started::Done(old)) => old,
            _ => self.finish(call, pe, started).and_then(|status| status.data).unwrap_or(0),
        }
    }

    /// Waits until every access to a PE has taken effect.
    pub(crate) fn flush_one(&self, call: Call, pe: u32) {
        let started = self.engage().start(pe, Engine::flush);
        self.finish(call, pe, started);
    }

    /// Waits until every access of a stream has taken effect.
    #[inline(always)]
    pub(crate) fn flush(&self, call: Call, stream: &Stream) {
        if stream.is_dirty.load(Acquire) {
            self.flush_dirty(call, stream);
        }
    }

    /// The dirt stays until its flush is complete, so that another thread which flushes meanwhile waits too.
    #[inline(never)]
    fn flush_dirty(&self, call: Call, stream: &Stream) {
        let (mut state, all) = (self.engage(), (stream.id(), 0)..=(stream.id(), u32::MAX));
        let mut flushes = std::mem::take(&mut state.window.spare_flushes);
        flushes.extend(
            state
                .window
                .dirt
                .range(all.clone())
                .map(|(&(_, pe), dirt)| (pe, dirt.serial, Ok(Started::Done(())))),
        );
        flushes.iter_mut().for_each(|(pe, _, started)| *started = state.start(*pe, Engine::flush));
        drop(state);
        flushes.iter().for_each(|&(pe, _, started)| _ = self.finish(call, pe, started));

        let mut state = self.glance();
        state.reap();
        for (pe, serial, _) in flushes.drain(..) {
            if state.window.dirt.get(&(stream.id(), pe)).is_some_and(|dirt| dirt.serial == serial) {
                state.window.dirt.remove(&(stream.id(), pe));
            }
        }
        stream.is_dirty.store(state.window.dirt.range(all).next().is_some(), Release);
        state.window.spare_flushes = flushes;
    }
}
