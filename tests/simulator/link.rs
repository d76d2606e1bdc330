//! A node's link to the simulated network. It behaves like a device: what is posted stays its own until it
//! lands, room is scarce, and batched frames wait for the doorbell. It also checks how the engine uses it.

use std::cell::{RefCell, RefMut};
use std::collections::BTreeMap;
use std::rc::Rc;

use doorbell_core::link::{Call, Custody, Direction, Exposure, Flow, Frame, Joined, Link, Offer, Owner};
use doorbell_core::link::{Part, Path, PathInfo, Post, Shortcut, Side, Sink, Transfer, Usage, Window};
use doorbell_core::ticket::{TICKETS, Ticket};
use doorbell_core::{Access, Address, Contact, Error};

use crate::batch::Item;
use crate::network::{End, Kind, Network, News, Opening, Packet, Proof};
use crate::weather::{Seen, Unread, Weather};

const OFFER_KIND: u8 = 9;

pub(crate) struct SimLink {
    network: Rc<RefCell<Network>>,
    node: usize,
    /// Our open ends, each with the tickets of both directions once it is joined.
    ends: BTreeMap<usize, Vec<Rc<[Ticket; TICKETS as usize]>>>,
}

impl SimLink {
    pub(crate) fn new(network: Rc<RefCell<Network>>, node: usize) -> Self {
        Self { network, node, ends: BTreeMap::new() }
    }

    /// No path is open.
    pub(crate) fn is_idle(&self) -> bool {
        self.ends.is_empty()
    }

    /// The frames that have been batched since their path was last rung.
    pub(crate) fn unrung(&self) -> usize {
        self.ends.keys().map(|&end| self.network.borrow().ends[end].batch.unrung).sum()
    }

    pub(crate) fn assert_rung(&self) {
        assert_eq!(self.unrung(), 0, "a batch was not rung for");
    }

    /// A message's last bytes stand for it, if there are enough to tell it from others.
    pub(crate) fn assert_has_left(&self, message: &[u8]) {
        let Some(tail) = message.last_chunk::<8>() else { return };
        let is_held = self.ends.keys().any(|&end| self.network.borrow().ends[end].batch.holds(tail));
        assert!(!is_held, "a send was done before it had left");
    }

    fn open(&mut self, owner: Owner, kind: Kind) -> usize {
        let end = self.network.borrow_mut().open_end(self.node, owner, kind);
        self.ends.insert(end, Vec::new());
        end
    }

    fn network(&self, path: Path) -> (RefMut<'_, Network>, usize) {
        assert!(self.ends.contains_key(&(path.0 as usize)), "a closed path was used");
        (self.network.borrow_mut(), path.0 as usize)
    }

    /// The end of ours that takes a frame. A socket gets one for its first, and a datagram if it has none.
    fn end_for(&mut self, from: usize) -> Option<usize> {
        let End { remote, dialled, kind, .. } = self.network.borrow().ends[from];
        if let Some(end) = remote.filter(|end| self.ends.contains_key(end)) {
            return (!self.network.borrow().ends[end].is_reported).then_some(end);
        }
        dialled.filter(|_| remote.is_none() || kind == Kind::Datagram)?;
        let end = self.open(Owner::NOBODY, kind);
        let ends = &mut self.network.borrow_mut().ends;
        (ends[end].remote, ends[from].remote) = (Some(from), Some(end));
        Some(end)
    }

    fn deliver(&mut self, news: News, sink: &mut impl Sink) -> Flow {
        self.network.borrow_mut().wake_all();
        let (from, packet) = match news {
            News::Packet { from, packet } => (from, packet),
            News::Transferred { from, id, result } => {
                self.network.borrow_mut().ends[from].transfers -= 1;
                sink.transferred(id, result);
                return Flow::Continue;
            }
        };
        let (end, mut network) = (self.end_for(from), self.network.borrow_mut());
        network.ends[from].frames -= 1;
        network.ends[from].landed -= 1;
        let Some(end) = end else { return Flow::Continue };
        network.hear(end);
        let (owner, path) = (network.ends[end].owner, Path(end as u32));
        match packet {
            Packet::Frame(bytes) => sink.frames(owner, path, std::iter::once(bytes[..].into())),
            Packet::Part { header, done, left, bytes } => {
                let part = Part { header: header[..].into(), done, left };
                let Some(place) = network.rng.bool().then(|| sink.place(owner, &part)).flatten() else {
                    network.note(Seen::PartCopied);
                    return sink.part(owner, path, &part, bytes[..].into());
                };
                network.note(Seen::PartPlaced);
                network.assert_lent(place, left);
                // SAFETY: the place was just found to be in a live buffer, with room for these bytes.
                let placed = unsafe {
                    place.copy_from(bytes.as_ptr(), bytes.len());
                    Frame::from_raw(place, bytes.len())
                };
                sink.part(owner, path, &part, placed)
            }
        }
    }

    /// Notes what a connection has made of its paths, as one of them starts to carry data.
    fn note_roles(&self, network: &mut Network, end: usize) {
        let (End { first, .. }, weather) = (&network.ends[end], network.weather);
        let Some(first) = *first else {
            let is_by_right = weather.socket.usage == Usage::Data;
            assert!(network.ends[end].kind == Kind::Socket && weather.socket.usage != Usage::Setup);
            network.note(if is_by_right { Seen::DataSocket } else { Seen::LastResort });
            if !is_by_right && weather.lanes.count != 0 {
                network.note(Seen::FallBack);
            }
            return;
        };
        let lanes = self.ends.keys().filter(|&&lane| network.ends[lane].first == Some(first)).count();
        if lanes < weather.lanes.count {
            network.note(Seen::SomeLanes);
        }
        if network.ends[first].kind == Kind::Socket && weather.socket.usage != Usage::Data {
            network.note(if network.is_open_socket(first) { Seen::Witness } else { Seen::Dismissal });
        }
    }
}

/// How the trial of a lane stands. Only the dialler's end has one.
fn try_lane(network: &mut Network, end: usize, lane: usize) -> Joined {
    let (End { proof, first, remote, .. }, lanes) = (&network.ends[end], network.weather.lanes);
    let is_tried = lanes.are_tried && network.ends[first.unwrap()].dialled.is_some();
    match (*proof, remote.unwrap()) {
        (Proof::Untried, _) if is_tried => {
            let due = network.soon();
            network.ends[end].proof = Proof::Due(due);
            network.wake_at(end, due);
            return Joined::Trying;
        }
        (Proof::Due(due), _) if network.now < due => return Joined::Trying,
        (Proof::Due(_), remote) => {
            if network.has_ended(remote) || lanes.sure != Some(lane) && network.rng.f32() < lanes.failure {
                network.note(Seen::TrialFailed);
                return Joined::No;
            }
            network.note(Seen::TrialPassed);
        }
        _ => {}
    }
    network.ends[end].proof = Proof::Given;
    Joined::Yes
}

// SAFETY: frames are vectors of the right length. Views, loans and transfers are checked against live buffers.
unsafe impl Link for SimLink {
    fn describe(&self, contact: &mut Contact) {
        (contact.links, contact.lid) = (Contact::DATAGRAM, (self.node as u16).into());
    }

    fn dial(&mut self, address: &Address, owner: Owner, call: Call) -> Result<Path, Error> {
        let (node, mut network) = (usize::from(address.contact().lid.get()), self.network.borrow_mut());
        match network.rng.u8(..8) {
            0 => return Err(Error::Busy),
            1 if network.is_dead[node] => return Err(Error::Unreachable),
            _ if call == Call::Again => network.note(Seen::Redial),
            _ => {}
        }
        let is_lossy = network.weather.datagrams.is_some_and(|datagrams| {
            call == Call::First || call == Call::ToListener && datagrams.reach_listeners
        });
        // A refusal is news that comes later.
        network.has_news[self.node] = true;
        drop(network);
        let end = self.open(owner, if is_lossy { Kind::Datagram } else { Kind::Socket });
        self.network.borrow_mut().ends[end].dialled = Some(node);
        Ok(Path(end as u32))
    }

    fn bind(&mut self, path: Path, owner: Owner) {
        let (mut network, end) = self.network(path);
        network.ends[end].owner = owner;
    }

    fn offer(&mut self, _: &PathInfo, owner: Owner, _: Side<'_>, opened: &mut dyn FnMut(Path) -> bool) {
        let network = self.network.borrow();
        let first = self.ends.keys().copied().rfind(|&end| network.ends[end].owner == owner);
        let count = network.weather.lanes.count;
        drop(network);
        // The slower lane first, so that the engine has to sort them.
        for lane in (0..count).rev() {
            let end = self.open(owner, Kind::Lane(lane));
            self.network.borrow_mut().ends[end].first = first;
            assert!(opened(Path(end as u32)));
        }
    }

    fn advertise(&self, path: Path, offer: &mut Offer) {
        let (network, end) = self.network(path);
        if let Kind::Lane(lane) = network.ends[end].kind {
            assert!(offer.add(OFFER_KIND + lane as u8, &end.to_ne_bytes()));
        }
    }

    fn join(&mut self, path: Path, theirs: &Offer) -> Joined {
        let (mut network, end) = self.network(path);
        let Kind::Lane(lane) = network.ends[end].kind else { panic!("only offered paths are joined") };
        let Some(record) = theirs.records(OFFER_KIND + lane as u8).next() else { return Joined::No };
        let remote = usize::from_ne_bytes(record.try_into().unwrap());
        assert_eq!(*network.ends[end].remote.get_or_insert(remote), remote, "a lane was joined anew");
        let tickets = [end, remote].map(|end| network.ends[end].tickets.clone());
        let joined = try_lane(&mut network, end, lane);
        drop(network);
        self.ends.insert(end, tickets.into());
        joined
    }

    fn establish(&mut self, path: Path) {
        let (mut network, end) = self.network(path);
        assert_eq!(network.ends[end].proof, Proof::Given, "a lane was used before it was proved");
        network.ends[end].is_established = true;
        self.note_roles(&mut network, end);
    }

    fn close(&mut self, path: Path) {
        let (mut network, end) = self.network(path);
        let End { is_established, frames, .. } = network.ends[end];
        if is_established && frames != 0 && network.weather.unread == Unread::Lingers {
            network.note(Seen::Lingered);
        }
        network.linger(end);
        network.ends[end].is_closed = true;
        network.wake_all();
        drop(network);
        self.ends.remove(&end);
    }

    fn shut(&mut self, path: Path) {
        let (mut network, end) = self.network(path);
        network.ends[end].is_shut = true;
        network.wake_all();
    }

    fn info(&self, path: Path) -> PathInfo {
        let (network, end) = self.network(path);
        let (Weather { socket, lanes, max_frame, .. }, delivery) = (network.weather, network.delivery(end));
        let plain = PathInfo { delivery, ..PathInfo::plain(c"sim", max_frame) };
        match network.ends[end].kind {
            Kind::Datagram => PathInfo { usage: Usage::Setup, ..plain },
            Kind::Socket => PathInfo {
                min_message: socket.min_message,
                usage: socket.usage,
                is_transient: socket.is_transient && network.ends[end].dialled.is_none(),
                is_buffered: true,
                lend_from: socket.lend_from,
                ..plain
            },
            Kind::Lane(lane) => PathInfo {
                min_message: lane * lanes.second_from,
                shortcut: if lane == lanes.count - 1 { lanes.shortcut } else { Shortcut::None },
                shortcut_from: lanes.shortcut_from,
                is_buffered: lanes.are_buffered,
                ..plain
            },
        }
    }

    fn send(&mut self, path: Path, len: usize, post: Post, fill: impl FnOnce(*mut u8)) -> bool {
        let is_busy = self.is_busy(path);
        let (mut network, end) = self.network(path);
        assert!(len <= network.weather.max_frame);
        let End { kind, is_shut, ref batch, .. } = network.ends[end];
        let must_batch = kind == Kind::Socket || is_busy || batch.len() != 0;
        let goes_now = matches!(post, Post::Quick | Post::Now);
        if is_shut
            || network.is_full(end)
            || goes_now && must_batch
            || post == Post::Held && !is_busy
            || matches!(post, Post::Quick | Post::Held) && network.rng.u8(..8) == 0
        {
            return false;
        }
        // Such a send is done at once, but would wait at the peer for a frame that needs another call.
        let first = network.ends[end].first.map(|first| &network.ends[first]);
        let is_ahead = goes_now && first.is_some_and(|first| first.batch.len() != 0);
        assert!(!is_ahead, "a send went ahead of another path's backlog");
        let mut bytes = vec![0xEE; len];
        fill(bytes.as_mut_ptr());
        network.batch(end, Item::Frame(bytes));
        !goes_now || network.ring(end)
    }

    unsafe fn lend(&mut self, path: Path, header: &[u8], payload: *const [u8]) -> bool {
        let (mut network, end) = self.network(path);
        assert!(network.ends[end].kind == Kind::Socket && !payload.is_empty());
        let has_room = !network.ends[end].is_shut && !network.is_full(end);
        if has_room {
            network.batch(end, Item::Lent { header: header.into(), payload, done: 0 });
        }
        has_room
    }

    fn is_busy(&self, path: Path) -> bool {
        let is_buffered = self.info(path).is_buffered;
        let (network, end) = self.network(path);
        is_buffered && network.now < network.ends[end].batch.busy_until
    }

    fn ring(&mut self, path: Path) -> bool {
        let (mut network, end) = self.network(path);
        network.ring(end)
    }

    fn unread(&self, path: Path) -> Option<u32> {
        let (network, end) = self.network(path);
        let End { frames, ref batch, .. } = network.ends[end];
        match network.weather.unread {
            Unread::Unknown => None,
            Unread::Counted => Some((frames + batch.len()) as u32),
            Unread::Lingers => (batch.len() == 0).then_some(0),
        }
    }

    fn poll(&mut self, sink: &mut impl Sink) -> bool {
        let waiting = self.network.borrow().inboxes[self.node].len();
        let budget = self.network.borrow_mut().rng.usize(1..20).min(waiting);
        for _ in 0..budget {
            let news = self.network.borrow_mut().inboxes[self.node].pop_front().unwrap();
            if self.deliver(news, sink) == Flow::Pause {
                return true;
            }
        }
        let mut network = self.network.borrow_mut();
        let unreported = self.ends.keys().filter(|&&end| !network.ends[end].is_reported);
        let down: Vec<_> = unreported.filter_map(|&end| Some((end, network.cause(end)?))).collect();
        let Some((end, (cause, seen))) = network.rng.choice(down) else { return budget != 0 };
        network.ends[end].is_reported = true;
        network.note(seen);
        _ = sink.down(network.ends[end].owner, Path(end as u32), cause);
        true
    }

    fn expose(&mut self, path: Path, start: *mut u8, len: usize, why: Exposure) -> Option<Window> {
        let (mut network, end) = self.network(path);
        let (Exposure::Message(access) | Exposure::Region(access, _)) = why;
        let (name, start) = (network.serial(), start.expose_provenance());
        let opening = Opening {
            end,
            bytes: start..start + len,
            access,
            is_message: matches!(why, Exposure::Message(_)),
        };
        (network.rng.u8(..4) != 0).then(|| {
            network.openings.insert(name, opening);
            Window { name: name.into(), start: 0.into() }
        })
    }

    fn withdraw(&mut self, path: Path, window: Window) {
        assert!(
            self.network(path).0.openings.remove(&window.name.get()).is_some(),
            "a window was withdrawn twice"
        );
    }

    fn view(&mut self, path: Path, window: Window, len: usize, access: Access) -> Option<*mut u8> {
        let (network, end) = self.network(path);
        let is_mapped = network.weather.lanes.shortcut == Shortcut::Mapped && !network.garbles;
        network.locate(end, window.name.get(), window.start.get(), len, access).filter(|_| is_mapped)
    }

    fn ticket(&self, path: Path, direction: Direction, index: u8) -> Option<&Ticket> {
        self.ends[&(path.0 as usize)][usize::from(direction == Direction::Outbound)].get(usize::from(index))
    }

    unsafe fn transfer(&mut self, path: Path, transfer: Transfer) -> Result<Custody, Error> {
        let (mut network, end) = self.network(path);
        if network.is_full(end) {
            return Err(Error::Busy);
        }
        if network.rng.u8(..8) == 0 {
            return Err(Error::System);
        }
        Ok(network.post_transfer(end, transfer))
    }
}
