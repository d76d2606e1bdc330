//! A Cortex-M4 image that uses every operation of the core, in 64 KiB of code and 64 KiB of RAM.
//!
//! `make footprint` links it and runs it on QEMU, where it checks each result and measures its stack. The
//! processor has no 64-bit atomics.

#![no_std]
#![no_main]

mod board;
mod wire;

use core::ffi::c_void;
use core::mem::MaybeUninit;
use core::time::Duration;

use doorbell_core::link::{Both, Loopback};
use doorbell_core::*;

use crate::wire::Wire;

const CAPACITY: Capacity = Capacity {
    peers: 16,
    requests: 32 + 32,
    unexpected_messages: 48,
    unexpected_bytes: 8 << 10,
    early: 4,
    listeners: 1,
};

type Card<'m> = Endpoint<'m, Both<Wire<'m>, Loopback<'m>>>;

/// Fails the run at this line, with none of the formatting that a panic would link in.
macro_rules! check {
    ($condition:expr) => {
        if !$condition {
            board::fail(line!());
        }
    };
}

fn bytes(bytes: &mut [u8]) -> Buffer {
    Buffer::contiguous(bytes.as_mut_ptr(), bytes.len())
}

// As firmware would, it calls the paths that are inlined for speed from one place each.

#[inline(never)]
fn step(card: &mut Card<'_>) {
    card.progress_outlined();
    card.tick(card.next_deadline().unwrap_or(Duration::ZERO));
}

#[inline(never)]
fn wait(card: &mut Card<'_>, request: Request) -> Result<Status, Error> {
    for _ in 0..10_000 {
        match card.take(request)? {
            Some(status) => return status.outcome.result().map(|()| status),
            None => step(card),
        }
    }
    Err(Error::TimedOut)
}

#[inline(never)]
fn finish(card: &mut Card<'_>, started: Started) -> Result<(), Error> {
    if let Started::Pending(request) = started { wait(card, request).map(drop) } else { Ok(()) }
}

/// The buffer must outlive the operation.
#[inline(never)]
unsafe fn send(card: &mut Card<'_>, to: Peer, label: Label, buffer: Buffer) -> Result<Started, Error> {
    // SAFETY: the caller's promise.
    unsafe { card.send(to, label, buffer) }
}

/// The buffer must outlive the operation.
#[inline(never)]
unsafe fn receive(card: &mut Card<'_>, pattern: Match, buffer: Buffer) -> Result<Started<Status>, Error> {
    // SAFETY: the caller's promise.
    unsafe { card.receive(pattern, buffer) }
}

fn pending<T>(started: Started<T>) -> Request {
    if let Started::Pending(request) = started { request } else { board::fail(line!()) }
}

fn received(card: &mut Card<'_>, started: Started<Status>) -> Result<Status, Error> {
    match started {
        Started::Done(status) => Ok(status),
        Started::Pending(request) => wait(card, request),
    }
}

/// Connects to the card's own listener, and returns both ends.
#[inline(never)]
fn connect(card: &mut Card<'_>) -> Result<(Peer, Peer), Error> {
    let (address, mut server) = (Address::from_bytes(&card.address().to_bytes())?, Err(Error::Rejected));
    card.listen(1, Admission::AddressHolders)?;
    let mut client = Err(Error::Rejected);
    for accepts in [false, true] {
        let peer = card.connect(&address, 1, Queue::Own, b"hello")?;
        let caller = loop {
            match card.next_caller()? {
                Some((caller, ..)) => break caller,
                None => step(card),
            }
        };
        if accepts {
            server = card.accept(caller, Queue::default(), b"yes")
        } else {
            card.reject(caller, b"no")?
        }
        client = card.established(peer).and_then(|started| finish(card, started)).map(|()| peer);
        check!(client.is_ok() == accepts && card.private_data(peer)?.len() == 2 + usize::from(accepts));
        if !accepts {
            card.remove_peer(peer)?;
        }
    }
    card.stop_listening(1)?;
    Ok((client?, server?))
}

unsafe extern "C" fn count_up(_: *mut c_void, offset: usize, to: *mut u8, len: usize) {
    // SAFETY: the engine lends the fragment.
    (0..len).for_each(|at| unsafe { to.add(at).write((offset + at) as u8) });
}

#[inline(never)]
fn messages(card: &mut Card<'_>, client: Peer, server: Peer) -> Result<(), Error> {
    let (mut word, mut long) = (*b"doorbell", [0u8; 600]);
    // SAFETY: every operation is over before its buffers go, or else the run has failed.
    unsafe {
        // 32 receives and 32 synchronous sends at once, matched in reverse.
        let (mut requests, room) = ([Request::from_bits(0); 64], long.as_mut_ptr());
        for (number, request) in requests[..32].iter_mut().enumerate() {
            let (pattern, buffer) =
                (Match::tag(number as u64).ignoring(1 << 40), Buffer::contiguous(room.add(8 * number), 8));
            *request = pending(receive(card, pattern, buffer)?);
        }
        for (number, request) in requests[32..].iter_mut().enumerate() {
            let label = Label::tag(31 - number as u64).until(Until::Matched);
            *request = pending(send(card, client, label, bytes(&mut word))?);
        }
        requests.into_iter().try_for_each(|request| wait(card, request).map(drop))?;
        check!(long[248..256] == word);

        // Packed, announced, claimed and scattered.
        let sent = send(
            card,
            client,
            Label::tag(1).with_data(7).until(Until::Delivered),
            Buffer::packed(count_up, core::ptr::null_mut(), 600),
        )?;
        while card.probe(Match::any_tag().from(server))?.is_none() {
            step(card);
        }
        let (claim, _) = card.claim(Match::tag(1))?.ok_or(Error::UnknownRequest)?;
        let pieces = [(100, 500), (0, 100)].map(|(at, len)| Piece { start: long.as_mut_ptr().add(at), len });
        let started =
            card.receive_claimed(claim, Buffer::scattered(&pieces).ok_or(Error::InvalidArgument)?)?;
        check!(received(card, started)?.data == Some(7) && (long[100], long[0]) == (0, 244));
        finish(card, sent)?;

        // To itself, into a multi-receive buffer that is then cancelled.
        let (me, buffer) = (
            card.add_peer(&card.address())?,
            card.receive_many(Match::untagged(), (long.as_mut_ptr(), 600), 8, 5)?,
        );
        if let Started::Pending(request) =
            send(card, me, Label::untagged().until(Until::Matched), bytes(&mut word))?
        {
            card.notify(request, 6)?;
        }
        (0..10).for_each(|_| step(card));
        card.cancel(buffer)?;
        check!(
            [5, 6, 5]
                .into_iter()
                .all(|context| card.next_completion().is_some_and(|entry| entry.context == context))
        );
        check!(long[..8] == word && card.stall().is_none() && card.paths(me)?.count() == 1);
    }
    Ok(())
}

#[inline(never)]
fn remote_access(card: &mut Card<'_>, regions: &Regions<'_>, peer: Peer) -> Result<(), Error> {
    let (mut memory, mut text, mut info) = ([u64::from(u32::MAX), 0, 0], *b"doorbell", RegionInfo::default());
    let (region, add) = (Remote::by_key(peer, 9), Atomic::u64(AtomicOp::Add, 1));
    // SAFETY: every operation is over, and the region closed, before the memory goes.
    unsafe {
        regions.register(Region {
            key: 9,
            base: memory.as_mut_ptr().cast(),
            len: 24,
            access: Access::READ_WRITE,
        })?;
        card.attach(&region, &raw mut info).and_then(|started| finish(card, started))?;
        let region = &region.described_by(&info);
        card.put(region, 8, bytes(&mut text)).and_then(|started| finish(card, started))?;
        card.put_signal(region, 16, bytes(&mut text[4..]), Signal { region, offset: 0, atomic: add })
            .and_then(|started| finish(card, started))?;
        card.update(region, 0, Atomic::u32(AtomicOp::Or, 4)).and_then(|started| finish(card, started))?;
        card.fence(peer)?;
        let fetch = pending(card.fetch(region, 0, add)?);
        check!(wait(card, fetch)?.data == Some((1 << 32) + 4));
        card.get(region, 12, bytes(&mut text)).and_then(|started| finish(card, started))?;
        card.flush(peer).and_then(|started| finish(card, started))?;
    }
    check!(text == *b"bellbell");
    regions.deregister(9)
}

/// All that the endpoint borrows.
struct Storage {
    tables: [MaybeUninit<u8>; CAPACITY.memory_size()],
    frames: [[u8; Loopback::MIN_BUFFER]; 3],
}

fn run() -> Result<(), Error> {
    #[unsafe(link_section = ".uninit")]
    static mut STORAGE: MaybeUninit<Storage> = MaybeUninit::uninit();
    // SAFETY: this runs once, and zeros are valid for all of it.
    let Storage { tables, frames: [there, back, own] } = unsafe {
        let storage = (&raw mut STORAGE).cast::<Storage>();
        storage.write_bytes(0, 1);
        &mut *storage
    };
    let (slots, counters) = ([RegionSlot::EMPTY; 4], Counters::default());
    let (regions, link) = (Regions::new(&slots), Both::new(Wire::new([there, back]), Loopback::new(own)?));
    let config = Config { eager_limit: 512, ..Config::new(1, [7; 16], CAPACITY) };
    let card = &mut Endpoint::new(config, Memory::new(tables), link, &regions, &counters)?;

    let (client, server) = connect(card)?;
    messages(card, client, server)?;
    remote_access(card, &regions, client)?;
    let ended = card.ended(server)?;
    card.disconnect(client).and_then(|started| finish(card, started)).and_then(|()| finish(card, ended))?;
    card.close();
    while !card.is_closed() {
        step(card);
    }
    card.abort();
    check!(!card.lends_memory() && card.state(client) == Ok(connection::State::Closed));
    check!(counters.get(Counter::MessagesReceived) == 34);
    Ok(())
}
