//! The simulated network: ends of paths, and what is on its way between them.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use doorbell_core::link::{Delivery, Owner, Shortcut, Transfer, TransferId};
use doorbell_core::ticket::{TICKETS, Ticket};
use doorbell_core::{Access, Error};

/// No frame or transfer takes longer.
pub(crate) const MAX_DELAY: Duration = Duration::from_micros(3000);

/// What a seed has chosen for the data paths. Connection frames always go by a lossy one.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Weather {
    pub(crate) paths: usize,
    pub(crate) delivery: Delivery,
    pub(crate) shortcut: Shortcut,
    pub(crate) shortcut_from: usize,
    pub(crate) second_path_from: usize,
    pub(crate) max_frame: usize,
    /// Frames and transfers that a path has room for.
    pub(crate) depth: usize,
    pub(crate) loss: f32,
}

impl Weather {
    pub(crate) fn choose(rng: &mut fastrand::Rng) -> Self {
        let (paths, delivery, shortcut) = match rng.u8(..8) {
            0 => (1, Delivery::Ordered, Shortcut::None),
            1 | 2 => (1, Delivery::Ordered, Shortcut::Mapped),
            3 => (2, Delivery::Ordered, Shortcut::None),
            4 => (2, Delivery::Ordered, Shortcut::Device),
            5 => (2, Delivery::Reliable, Shortcut::None),
            _ => (2, Delivery::Reliable, Shortcut::Device),
        };
        let (shortcut_from, second_path_from) = (rng.usize(32..5000), rng.usize(1..100));
        let (max_frame, depth, loss) = (rng.usize(320..9000), rng.usize(1..40), rng.f32() * 0.4);
        Self { paths, delivery, shortcut, shortcut_from, second_path_from, max_frame, depth, loss }
    }
}

/// One end of a path.
pub(crate) struct End {
    pub(crate) node: usize,
    pub(crate) owner: Owner,
    /// Which data path it is, or `None` for the lossy one.
    pub(crate) lane: Option<usize>,
    pub(crate) remote: Option<usize>,
    /// The node that a dialler's frames go to while no end there takes them.
    pub(crate) dialled: Option<usize>,
    pub(crate) is_closed: bool,
    pub(crate) is_shut: bool,
    pub(crate) is_reported: bool,
    /// What it has posted that the device still holds.
    pub(crate) in_flight: usize,
    pub(crate) last_arrival: Duration,
    pub(crate) batched: Vec<Vec<u8>>,
    pub(crate) tickets: Rc<[Ticket; TICKETS as usize]>,
}

enum Cargo {
    Frame(Vec<u8>),
    Transfer(Transfer),
}

pub(crate) enum News {
    Frame { from: usize, bytes: Vec<u8> },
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
            on_the_way: BTreeMap::new(),
            serial: 0,
        }
    }

    pub(crate) fn serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    pub(crate) fn open_end(&mut self, node: usize, owner: Owner, lane: Option<usize>) -> usize {
        self.ends.push(End {
            node,
            owner,
            lane,
            remote: None,
            dialled: None,
            is_closed: false,
            is_shut: false,
            is_reported: false,
            in_flight: 0,
            last_arrival: Duration::ZERO,
            batched: Vec::new(),
            tickets: Rc::default(),
        });
        self.ends.len() - 1
    }

    pub(crate) fn wake_all(&mut self) {
        self.has_news.fill(true);
    }

    pub(crate) fn has_ended(&self, end: usize) -> bool {
        let end = &self.ends[end];
        end.is_closed || end.is_shut || self.is_dead[end.node]
    }

    /// Whether the other end has gone and all that it sent has been taken.
    pub(crate) fn is_down(&self, end: usize) -> bool {
        match self.ends[end].remote {
            // A lossy path is closed when a data path takes over, which its other end does not see.
            Some(_) if self.ends[end].lane.is_none() && self.is_joined(end) => false,
            Some(remote) => self.has_ended(remote) && self.ends[remote].in_flight == 0,
            None => self.ends[end].dialled.is_some_and(|node| self.is_dead[node]),
        }
    }

    /// Whether the peer has joined a data path of the connection that this end belongs to.
    fn is_joined(&self, end: usize) -> bool {
        let End { node, owner, .. } = self.ends[end];
        let is_sibling = |other: &End| (other.node, other.owner) == (node, owner) && !other.is_closed;
        let lanes = self
            .ends
            .iter()
            .enumerate()
            .skip(end)
            .filter(|(_, lane)| lane.lane.is_some() && is_sibling(lane));
        lanes
            .into_iter()
            .any(|(index, lane)| lane.remote.is_some_and(|remote| self.ends[remote].remote == Some(index)))
    }

    pub(crate) fn post_frame(&mut self, from: usize, mut bytes: Vec<u8>) {
        if self.garbles && self.rng.u32(..60) == 0 {
            let (at, cut) = (self.rng.usize(..bytes.len().min(56)), self.rng.usize(..bytes.len()));
            match self.rng.u8(..4) {
                0 => bytes.truncate(cut),
                1 => bytes[at..].fill(0xFF),
                _ => bytes[at] ^= 1 << self.rng.u8(..8),
            }
        }
        let lossy = self.ends[from].lane.is_none();
        let copies =
            if lossy { (0..2).filter(|_| self.rng.f32() > self.weather.loss + 0.3).count() } else { 1 };
        for _ in 0..copies {
            self.post(from, Cargo::Frame(bytes.clone()));
        }
    }

    pub(crate) fn post_transfer(&mut self, from: usize, transfer: Transfer) {
        self.post(from, Cargo::Transfer(transfer));
    }

    fn post(&mut self, from: usize, cargo: Cargo) {
        let longest = if self.rng.u8(..10) == 0 { MAX_DELAY.as_micros() as u64 } else { 20 };
        let mut arrival = self.now + Duration::from_micros(self.rng.u64(..longest));
        let end = &mut self.ends[from];
        if end.lane.is_some()
            && self.weather.delivery == Delivery::Ordered
            && matches!(cargo, Cargo::Frame(_))
        {
            arrival = arrival.max(end.last_arrival);
            end.last_arrival = arrival;
        }
        end.in_flight += 1;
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
            let (to, news) = match cargo {
                Cargo::Frame(bytes) => (
                    remote.map(|end| self.ends[end].node).or(dialled).expect("a joined path"),
                    News::Frame { from, bytes },
                ),
                Cargo::Transfer(transfer) => {
                    (node, News::Transferred { from, id: transfer.id, result: self.copy(from, &transfer) })
                }
            };
            self.inboxes[to].push_back(news);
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

    fn copy(&mut self, from: usize, transfer: &Transfer) -> Result<(), Error> {
        let Transfer { window, local, len, access, .. } = *transfer;
        self.assert_lent(local, len);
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
