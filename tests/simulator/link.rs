//! A node's link to the simulated network. It behaves like a device: what is posted stays its own until it
//! lands, room is scarce, and batched frames wait for the doorbell. It also checks how the engine uses it.

use std::cell::{RefCell, RefMut};
use std::collections::BTreeMap;
use std::rc::Rc;

use doorbell_core::link::{Call, Custody, Delivery, Direction, Exposure, Flow, Joined, Link, Offer, Owner};
use doorbell_core::link::{Path, PathInfo, Post, Shortcut, Side, Sink, Transfer, Usage, Window};
use doorbell_core::ticket::{TICKETS, Ticket};
use doorbell_core::{Access, Address, Contact, Error};

use crate::network::{Network, News, Opening};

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

    pub(crate) fn assert_rung(&self) {
        assert!(
            self.ends.keys().all(|&end| self.network.borrow().ends[end].batched.is_empty()),
            "a batch was not rung for"
        );
    }

    fn open(&mut self, owner: Owner, lane: Option<usize>) -> usize {
        let end = self.network.borrow_mut().open_end(self.node, owner, lane);
        self.ends.insert(end, Vec::new());
        end
    }

    fn network(&self, path: Path) -> (RefMut<'_, Network>, usize) {
        assert!(self.ends.contains_key(&(path.0 as usize)), "a closed path was used");
        (self.network.borrow_mut(), path.0 as usize)
    }

    /// The end of ours that takes a frame. A dialler's gets a new one if there is none, as with datagrams.
    fn end_for(&mut self, from: usize) -> Option<usize> {
        let (remote, dialled) = self.network.borrow().ends.get(from).map(|end| (end.remote, end.dialled))?;
        if let Some(end) = remote.filter(|end| self.ends.contains_key(end)) {
            return (!self.network.borrow().ends[end].is_reported).then_some(end);
        }
        let end = dialled.map(|_| self.open(Owner::NOBODY, None))?;
        let ends = &mut self.network.borrow_mut().ends;
        (ends[end].remote, ends[from].remote) = (Some(from), Some(end));
        Some(end)
    }

    fn deliver(&mut self, news: News, sink: &mut impl Sink) -> Flow {
        let (News::Frame { from, .. } | News::Transferred { from, .. }) = news;
        self.network.borrow_mut().ends[from].in_flight -= 1;
        self.network.borrow_mut().wake_all();
        match news {
            News::Transferred { id, result, .. } => sink.transferred(id, result),
            News::Frame { bytes, .. } => {
                if let Some(end) = self.end_for(from) {
                    let owner = self.network.borrow().ends[end].owner;
                    return sink.frames(owner, Path(end as u32), std::iter::once(bytes[..].into()));
                }
            }
        }
        Flow::Continue
    }
}

// SAFETY: frames are vectors of the right length, and views and transfers are checked against live buffers.
unsafe impl Link for SimLink {
    fn describe(&self, contact: &mut Contact) {
        (contact.links, contact.lid) = (Contact::DATAGRAM, (self.node as u16).into());
    }

    fn dial(&mut self, address: &Address, owner: Owner, _: Call) -> Result<Path, Error> {
        let node = usize::from(address.contact().lid.get());
        if self.network.borrow().is_dead[node] {
            return Err(Error::Unreachable);
        }
        if self.network.borrow_mut().rng.u8(..8) == 0 {
            return Err(Error::Busy);
        }
        let end = self.open(owner, None);
        self.network.borrow_mut().ends[end].dialled = Some(node);
        Ok(Path(end as u32))
    }

    fn bind(&mut self, path: Path, owner: Owner) {
        let (mut network, end) = self.network(path);
        network.ends[end].owner = owner;
    }

    fn offer(&mut self, _: &PathInfo, owner: Owner, _: Side<'_>, opened: &mut dyn FnMut(Path) -> bool) {
        let lanes = self.network.borrow().weather.paths;
        // The slower lane first, so that the engine has to sort them.
        assert!((0..lanes).rev().all(|lane| opened(Path(self.open(owner, Some(lane)) as u32))));
    }

    fn advertise(&self, path: Path, offer: &mut Offer) {
        let (network, end) = self.network(path);
        assert!(offer.add(OFFER_KIND + network.ends[end].lane.unwrap() as u8, &end.to_ne_bytes()));
    }

    fn join(&mut self, path: Path, theirs: &Offer) -> Joined {
        let (mut network, end) = self.network(path);
        let lane = network.ends[end].lane.expect("only data paths are joined");
        let Some(record) = theirs.records(OFFER_KIND + lane as u8).next() else { return Joined::No };
        let remote = usize::from_ne_bytes(record.try_into().unwrap());
        network.ends[end].remote = Some(remote);
        let tickets = [end, remote].map(|end| network.ends[end].tickets.clone());
        drop(network);
        self.ends.insert(end, tickets.into());
        Joined::Yes
    }

    fn close(&mut self, path: Path) {
        _ = self.ring(path);
        let (mut network, end) = self.network(path);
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
        let (weather, lane) = (network.weather, network.ends[end].lane);
        PathInfo {
            delivery: lane.map_or(Delivery::Lossy, |_| weather.delivery),
            min_message: lane.unwrap_or(0) * weather.second_path_from,
            shortcut: if lane == Some(weather.paths - 1) { weather.shortcut } else { Shortcut::None },
            shortcut_from: weather.shortcut_from,
            usage: lane.map_or(Usage::Setup, |_| Usage::Data),
            ..PathInfo::plain(c"sim", weather.max_frame)
        }
    }

    fn send(&mut self, path: Path, len: usize, post: Post, fill: impl FnOnce(*mut u8)) -> bool {
        let (mut network, end) = self.network(path);
        assert!(len <= network.weather.max_frame);
        let is_full = network.ends[end].in_flight + network.ends[end].batched.len() >= network.weather.depth;
        if is_full && network.ends[end].lane.is_some() || post == Post::Quick && network.rng.u8(..8) == 0 {
            return false;
        }
        let mut bytes = vec![0xEE; len];
        fill(bytes.as_mut_ptr());
        network.ends[end].batched.push(bytes);
        drop(network);
        if post != Post::Batched {
            _ = self.ring(path);
        }
        true
    }

    fn ring(&mut self, path: Path) -> bool {
        let (mut network, end) = self.network(path);
        std::mem::take(&mut network.ends[end].batched)
            .into_iter()
            .for_each(|bytes| network.post_frame(end, bytes));
        true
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
        let Some(&end) =
            self.ends.keys().find(|&&end| !network.ends[end].is_reported && network.is_down(end))
        else {
            return budget != 0;
        };
        network.ends[end].is_reported = true;
        _ = sink.down(network.ends[end].owner, Path(end as u32), Error::PeerLost);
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
        let is_mapped = network.weather.shortcut == Shortcut::Mapped && !network.garbles;
        network.locate(end, window.name.get(), window.start.get(), len, access).filter(|_| is_mapped)
    }

    fn ticket(&self, path: Path, direction: Direction, index: u8) -> Option<&Ticket> {
        self.ends[&(path.0 as usize)][usize::from(direction == Direction::Outbound)].get(usize::from(index))
    }

    unsafe fn transfer(&mut self, path: Path, transfer: Transfer) -> Result<Custody, Error> {
        let (mut network, end) = self.network(path);
        if network.ends[end].in_flight >= network.weather.depth {
            return Err(Error::Busy);
        }
        if network.rng.u8(..8) == 0 {
            return Err(Error::System);
        }
        network.post_transfer(end, transfer);
        Ok(Custody::Device)
    }
}
