//! The simulated network: ends of paths, and what is on its way between them.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use doorbell_core::link::{Custody, Delivery, Owner, Shortcut, Transfer, TransferId};
use doorbell_core::ticket::{TICKETS, Ticket};
use doorbell_core::{Access, Error};

use crate::batch::Batch;
use crate::weather::{MAX_DELAY, Seen, Weather};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Datagram,
    Socket,
    Lane(usize),
}

/// Whether a lane is known to lead to its other end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Proof {
    Untried,
    /// A trial runs until then.
    Due(Duration),
    Given,
}

/// One end of a path.
pub(crate) struct End {
    pub(crate) node: usize,
    pub(crate) owner: Owner,
    pub(crate) kind: Kind,
    pub(crate) remote: Option<usize>,
    /// The node that a dialler's frames go to while no end there takes them.
    pub(crate) dialled: Option<usize>,
    /// The end that a lane was offered over.
    pub(crate) first: Option<usize>,
    pub(crate) proof: Proof,
    pub(crate) is_established: bool,
    pub(crate) is_closed: bool,
    pub(crate) is_shut: bool,
    pub(crate) is_reported: bool,
    /// Its frames that the peer has not taken, and those among them that have landed there.
    pub(crate) frames: usize,
    pub(crate) landed: usize,
    pub(crate) transfers: usize,
    pub(crate) last_arrival: Duration,
    pub(crate) last_heard: Duration,
    pub(crate) batch: Batch,
    pub(crate) tickets: Rc<[Ticket; TICKETS as usize]>,
}

/// A frame, or some bytes of a lent one.
#[derive(Clone)]
pub(crate) enum Packet {
    Frame(Vec<u8>),
    Part { header: Vec<u8>, done: usize, left: usize, bytes: Vec<u8> },
}

enum Cargo {
    Packet(Packet),
    /// With the copy of what it writes, if the device took one.
    Transfer(Transfer, Option<Vec<u8>>),
    /// Wakes the end's node.
    Alarm,
}

pub(crate) enum News {
    Packet { from: usize, packet: Packet },
    Transferred { from: usize, id: TransferId, result: Result<(), Error> },
}

/// Memory that a node has opened to one path.
pub(crate) struct Opening {
    pub(crate) end: usize,
    pub(crate) bytes: Range<usize>,
    pub(crate) access: Access,
    pub(crate) is_message: bool,
}

pub(crate) struct Network {
    pub(crate) rng: fastrand::Rng,
    pub(crate) weather: Weather,
    pub(crate) garbles: bool,
    pub(crate) now: Duration,
    pub(crate) ends: Vec<End>,
    pub(crate) is_dead: Vec<bool>,
    pub(crate) inboxes: Vec<VecDeque<News>>,
    /// Something has changed for the node, as would wake a sleeper.
    pub(crate) has_news: Vec<bool>,
    pub(crate) openings: BTreeMap<u64, Opening>,
    /// The buffers of unfinished operations, by start. Devices and peers may touch only these and regions.
    pub(crate) lent: BTreeMap<usize, usize>,
    pub(crate) seen: BTreeSet<Seen>,
    on_the_way: BTreeMap<(Duration, u64), (usize, Cargo)>,
    serial: u64,
}

impl Network {
    pub(crate) fn new(mut rng: fastrand::Rng, nodes: usize) -> Self {
        Self {
            weather: Weather::choose(&mut rng),
            rng,
            garbles: false,
            now: Duration::from_secs(1),
            ends: Vec::new(),
            is_dead: vec![false; nodes],
            inboxes: (0..nodes).map(|_| VecDeque::new()).collect(),
            has_news: vec![false; nodes],
            openings: BTreeMap::new(),
            lent: BTreeMap::new(),
            seen: BTreeSet::new(),
            on_the_way: BTreeMap::new(),
            serial: 0,
        }
    }

    pub(crate) fn serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    pub(crate) fn note(&mut self, seen: Seen) {
        self.seen.insert(seen);
    }

    pub(crate) fn open_end(&mut self, node: usize, owner: Owner, kind: Kind) -> usize {
        self.ends.push(End {
            node,
            owner,
            kind,
            remote: None,
            dialled: None,
            first: None,
            proof: if matches!(kind, Kind::Lane(_)) { Proof::Untried } else { Proof::Given },
            is_established: false,
            is_closed: false,
            is_shut: false,
            is_reported: false,
            frames: 0,
            landed: 0,
            transfers: 0,
            last_arrival: Duration::ZERO,
            last_heard: Duration::ZERO,
            batch: Batch::default(),
            tickets: Rc::default(),
        });
        self.hear(self.ends.len() - 1);
        self.ends.len() - 1
    }

    /// Starts a datagram end's time of silence afresh.
    pub(crate) fn hear(&mut self, end: usize) {
        if let Some(datagrams) = self.weather.datagrams.filter(|_| self.ends[end].kind == Kind::Datagram) {
            self.ends[end].last_heard = self.now;
            self.wake_at(end, self.now + datagrams.silence);
        }
    }

    pub(crate) fn wake_at(&mut self, end: usize, when: Duration) {
        self.schedule(when, end, Cargo::Alarm);
    }

    pub(crate) fn wake_all(&mut self) {
        self.has_news.fill(true);
    }

    pub(crate) fn has_ended(&self, end: usize) -> bool {
        let end = &self.ends[end];
        end.is_closed || end.is_shut || self.is_dead[end.node]
    }

    pub(crate) fn is_full(&self, end: usize) -> bool {
        let end = &self.ends[end];
        end.kind != Kind::Datagram && end.frames + end.transfers + end.batch.len() >= self.weather.depth
    }

    /// Why an end is down, if it is.
    pub(crate) fn cause(&self, end: usize) -> Option<(Error, Seen)> {
        let (end, weather) = (&self.ends[end], &self.weather);
        let remote = end.remote.map(|remote| &self.ends[remote]);
        if end.kind == Kind::Datagram {
            let is_silent = self.now >= end.last_heard + weather.datagrams?.silence;
            return is_silent.then_some((Error::TimedOut, Seen::DatagramTimedOut));
        }
        // Only a peer can give up its mapping.
        if end.is_shut && weather.lanes.shortcut != Shortcut::Mapped {
            return remote.is_none_or(|remote| remote.landed == 0).then_some((Error::PeerLost, Seen::Shut));
        }
        let silence = weather.deaths_are_silent.then_some((Error::TimedOut, Seen::TimedOut));
        let Some(remote) = remote else {
            let refusal = silence.unwrap_or((Error::Unreachable, Seen::Unreachable));
            return self.is_dead[end.dialled?].then_some(refusal);
        };
        let has_witness = end.first.is_some_and(|first| self.is_open_socket(first));
        if remote.frames != 0 || end.proof != Proof::Given || remote.proof != Proof::Given {
            None
        } else if remote.is_closed || remote.is_shut {
            Some((Error::Disconnected, Seen::Disconnected))
        } else if !self.is_dead[remote.node] || has_witness && weather.lanes.trust_witness {
            None
        } else {
            silence.or(Some((Error::PeerLost, Seen::PeerLost)))
        }
    }

    pub(crate) fn is_open_socket(&self, end: usize) -> bool {
        self.ends[end].kind == Kind::Socket && !self.ends[end].is_closed
    }

    pub(crate) fn garble(&mut self, bytes: &mut Vec<u8>) {
        if self.garbles && self.rng.u32(..60) == 0 {
            let (at, cut) = (self.rng.usize(..bytes.len().min(56)), self.rng.usize(..bytes.len()));
            match self.rng.u8(..4) {
                0 => bytes.truncate(cut),
                1 => bytes[at..].fill(0xFF),
                _ => bytes[at] ^= 1 << self.rng.u8(..8),
            }
        }
    }

    pub(crate) fn post_packet(&mut self, from: usize, packet: Packet) {
        let Some(datagrams) = self.weather.datagrams.filter(|_| self.ends[from].kind == Kind::Datagram)
        else {
            return self.post_once(from, packet);
        };
        for _ in 0..2 {
            if self.rng.f32() > datagrams.loss {
                self.post_once(from, packet.clone());
            }
        }
    }

    fn post_once(&mut self, from: usize, packet: Packet) {
        let (mut arrival, is_ordered) = (self.soon(), self.delivery(from) == Delivery::Ordered);
        let end = &mut self.ends[from];
        if is_ordered {
            arrival = arrival.max(end.last_arrival);
            end.last_arrival = arrival;
        }
        end.frames += 1;
        self.schedule(arrival, from, Cargo::Packet(packet));
    }

    pub(crate) fn delivery(&self, end: usize) -> Delivery {
        match self.ends[end].kind {
            Kind::Datagram => Delivery::Lossy,
            Kind::Socket => Delivery::Ordered,
            Kind::Lane(_) => self.weather.lanes.delivery,
        }
    }

    pub(crate) fn post_transfer(&mut self, from: usize, transfer: Transfer) -> Custody {
        let is_inline = transfer.access == Access::WRITE && transfer.len < self.weather.lanes.inline;
        let (copy, arrival) = (is_inline.then(|| self.read_lent(transfer.local, transfer.len)), self.soon());
        self.ends[from].transfers += 1;
        self.schedule(arrival, from, Cargo::Transfer(transfer, copy));
        if !is_inline {
            return Custody::Device;
        }
        self.note(Seen::InlineWrite);
        Custody::Owner
    }

    /// A moment that is mostly near, and now and then far.
    pub(crate) fn soon(&mut self) -> Duration {
        let longest = if self.rng.u8(..10) == 0 { MAX_DELAY.as_micros() as u64 } else { 20 };
        self.now + Duration::from_micros(self.rng.u64(..longest))
    }

    fn schedule(&mut self, arrival: Duration, from: usize, cargo: Cargo) {
        let serial = self.serial();
        self.on_the_way.insert((arrival, serial), (from, cargo));
    }

    pub(crate) fn next_arrival(&self) -> Option<Duration> {
        self.on_the_way.keys().next().map(|key| key.0)
    }

    /// Lands all that is due.
    pub(crate) fn advance_to(&mut self, now: Duration) {
        self.now = self.now.max(now);
        while let Some(due) = self.on_the_way.first_entry().filter(|entry| entry.key().0 <= now) {
            let (from, cargo) = due.remove();
            let End { node, remote, dialled, .. } = self.ends[from];
            let to = match cargo {
                Cargo::Packet(packet) => {
                    let to = remote.map(|end| self.ends[end].node).or(dialled).expect("a joined path");
                    self.ends[from].landed += 1;
                    self.inboxes[to].push_back(News::Packet { from, packet });
                    to
                }
                Cargo::Transfer(transfer, copy) => {
                    let result = self.copy(from, &transfer, copy);
                    self.inboxes[node].push_back(News::Transferred { from, id: transfer.id, result });
                    node
                }
                Cargo::Alarm => node,
            };
            self.has_news[to] = true;
        }
    }

    /// The address of a range in a window, if the end's peer has it open.
    pub(crate) fn locate(
        &self,
        end: usize,
        name: u64,
        start: u64,
        len: usize,
        access: Access,
    ) -> Option<*mut u8> {
        let remote = self.ends[end].remote.filter(|&remote| !self.has_ended(remote))?;
        let opening = self
            .openings
            .get(&name)
            .filter(|opening| opening.end == remote && opening.access.contains(access))?;
        let start = opening.bytes.start.checked_add(start as usize)?;
        (start.checked_add(len)? <= opening.bytes.end).then(|| std::ptr::with_exposed_provenance_mut(start))
    }

    pub(crate) fn assert_lent(&self, start: *mut u8, len: usize) {
        let buffer = self.lent.range(..=start.addr()).next_back();
        assert!(
            len == 0 || buffer.is_some_and(|(at, size)| start.addr() + len <= at + size),
            "a buffer was used after its completion"
        );
    }

    pub(crate) fn read_lent(&self, start: *mut u8, len: usize) -> Vec<u8> {
        self.assert_lent(start, len);
        // SAFETY: the range was just found to be in a live buffer, and an empty one has a real address too.
        unsafe { std::slice::from_raw_parts(start, len) }.to_vec()
    }

    fn copy(&mut self, from: usize, transfer: &Transfer, mut copy: Option<Vec<u8>>) -> Result<(), Error> {
        let Transfer { window, local, len, access, .. } = *transfer;
        if copy.is_none() {
            self.assert_lent(local, len);
        }
        let local = copy.as_mut().map_or(local, Vec::as_mut_ptr);
        let theirs =
            self.locate(from, window.name.get(), window.start.get(), len, access).ok_or(Error::PeerLost)?;
        if self.openings[&window.name.get()].is_message {
            self.assert_lent(theirs, len);
        }
        // SAFETY: both ranges were just found to be in live buffers.
        unsafe {
            if access == Access::READ { theirs.copy_to(local, len) } else { local.copy_to(theirs, len) }
        };
        Ok(())
    }
}
