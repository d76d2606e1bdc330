//! The nodes of one run, and the loop that drives them.

use std::cell::RefCell;
use std::mem::MaybeUninit;
use std::rc::Rc;
use std::time::Duration;

use doorbell_core::link::{Both, Loopback};
use doorbell_core::{Buffer, Capacity, Config, Counter, Counters, Endpoint, Error, Memory, Peer, Piece};
use doorbell_core::{RegionSlot, Regions, Request, Started, Status};

use crate::link::SimLink;
use crate::network::Network;
use crate::weather::MAX_DELAY;

/// No scenario takes this many steps unless it is stuck.
const MAX_STEPS: usize = 2_000_000;

pub(crate) const EMPTY: Buffer = Buffer::contiguous(std::ptr::null_mut(), 0);

/// What an endpoint borrows.
struct Storage {
    memory: Vec<MaybeUninit<u8>>,
    loopback: Vec<u8>,
    slots: [RegionSlot; 4],
    regions: Option<Regions<'static>>,
    counters: Counters,
}

pub(crate) struct Node {
    pub(crate) endpoint: Endpoint<'static, Both<SimLink, Loopback<'static>>>,
    pub(crate) regions: &'static Regions<'static>,
    counters: &'static Counters,
    storage: *mut Storage,
    /// Its last progress call found work, or it has been called since.
    is_awake: bool,
}

impl Node {
    fn new(number: usize, network: &Rc<RefCell<Network>>, rng: &mut fastrand::Rng) -> Self {
        let roomy = rng.bool();
        let capacity = Capacity {
            peers: 16,
            requests: rng.u32(8..300),
            unexpected_messages: rng.u32(16..if roomy { 3000 } else { 40 }),
            unexpected_bytes: rng.usize(..if roomy { 1 << 20 } else { 4096 }),
            early: 1 << rng.u32(..7),
            listeners: 2,
        };
        let config = Config {
            eager_limit: rng.u32(..20_000),
            first_retry: MAX_DELAY / 4,
            max_retry: MAX_DELAY * 100,
            first_number: u32::MAX - rng.u32(..40),
            ..Config::new(rng.u64(..), rng.u128(..).to_le_bytes(), capacity)
        };
        let storage = Box::into_raw(Box::new(Storage {
            memory: vec![MaybeUninit::uninit(); capacity.memory_size()],
            loopback: vec![0; rng.usize(Loopback::MIN_BUFFER..8000)],
            slots: [RegionSlot::EMPTY; 4],
            regions: None,
            counters: Counters::default(),
        }));
        // SAFETY: the storage is freed only when the node is dropped.
        let Storage { memory, loopback, slots, regions, counters } = unsafe { &mut *storage };
        let regions = &*regions.insert(Regions::new(slots));
        let link = Both::new(SimLink::new(network.clone(), number), Loopback::new(loopback).unwrap());
        let endpoint = Endpoint::new(config, Memory::new(memory), link, regions, counters).unwrap();
        Self { endpoint, regions, counters, storage, is_awake: false }
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        // SAFETY: it came from a box, and dropping the endpoint touches none of it.
        drop(unsafe { Box::from_raw(self.storage) });
    }
}

/// Bytes that an operation borrows, in one of the three shapes that a buffer can have.
pub(crate) struct Loan {
    pub(crate) bytes: Vec<u8>,
    pieces: Vec<Piece>,
}

impl Loan {
    pub(crate) fn new(bytes: Vec<u8>) -> Self {
        Self { bytes, pieces: Vec::new() }
    }

    /// Lends the first `len` bytes, until [`World::take_back`].
    pub(crate) fn lend(&mut self, world: &mut World, len: usize, is_source: bool) -> Buffer {
        unsafe extern "C" fn pack(bytes: *mut std::ffi::c_void, offset: usize, to: *mut u8, len: usize) {
            // SAFETY: the context is the loan's bytes, and the engine stays within the length given.
            unsafe { bytes.cast::<u8>().add(offset).copy_to(to, len) };
        }
        unsafe extern "C" fn unpack(bytes: *mut std::ffi::c_void, offset: usize, from: *mut u8, len: usize) {
            // SAFETY: as in `pack`.
            unsafe { bytes.cast::<u8>().add(offset).copy_from(from, len) };
        }
        self.bytes.reserve(1);
        let start = self.bytes.as_mut_ptr();
        world.network.borrow_mut().lent.insert(start.addr(), len);
        match world.rng.u8(..8) {
            0 => Buffer::packed(if is_source { pack } else { unpack }, start.cast(), len),
            1 => {
                let mut cuts: Vec<_> =
                    (0..world.rng.usize(..5)).map(|_| world.rng.usize(..=len)).chain([0, len]).collect();
                cuts.sort_unstable();
                self.pieces = cuts
                    .windows(2)
                    .map(|cut| Piece { start: start.wrapping_add(cut[0]), len: cut[1] - cut[0] })
                    .collect();
                Buffer::scattered(&self.pieces).unwrap()
            }
            _ => Buffer::contiguous(start, len),
        }
    }
}

pub(crate) struct World {
    seed: u64,
    pub(crate) rng: fastrand::Rng,
    pub(crate) network: Rc<RefCell<Network>>,
    pub(crate) nodes: Vec<Node>,
    /// An error that any operation may end with from now on.
    pub(crate) excuse: Option<Error>,
    /// A node that makes no call, and until when.
    busy: Option<(usize, Duration)>,
}

impl World {
    pub(crate) fn new(seed: u64) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        let count = rng.usize(2..5);
        let network = Rc::new(RefCell::new(Network::new(rng.fork(), count)));
        let nodes = (0..count).map(|number| Node::new(number, &network, &mut rng)).collect();
        Self { seed, rng, network, nodes, excuse: None, busy: None }
    }

    /// A node's endpoint, for a call by its owner.
    pub(crate) fn at(&mut self, node: usize) -> &mut Endpoint<'static, Both<SimLink, Loopback<'static>>> {
        self.nodes[node].is_awake = true;
        &mut self.nodes[node].endpoint
    }

    pub(crate) fn link(&self, node: usize) -> &SimLink {
        &self.nodes[node].endpoint.link().first
    }

    /// The handle that `node` has for `other`. Addresses are added as late as possible.
    pub(crate) fn peer(&mut self, node: usize, other: usize) -> Peer {
        let address = self.nodes[other].endpoint.address();
        self.nodes[node].endpoint.add_peer(&address).unwrap()
    }

    pub(crate) fn is_dead(&self, node: usize) -> bool {
        self.network.borrow().is_dead[node]
    }

    pub(crate) fn is_garbling(&self) -> bool {
        self.network.borrow().garbles
    }

    pub(crate) fn live_nodes(&self) -> Vec<usize> {
        (0..self.nodes.len()).filter(|&node| !self.is_dead(node)).collect()
    }

    pub(crate) fn random_live_node(&mut self) -> usize {
        let live = self.live_nodes();
        self.rng.choice(live).unwrap()
    }

    pub(crate) fn random_length(&mut self) -> usize {
        let longest = self.rng.choice([17, 17, 17, 100, 700, 700, 10_000, 70_000]).unwrap();
        self.rng.usize(..longest)
    }

    pub(crate) fn kill(&mut self, node: usize) {
        let mut network = self.network.borrow_mut();
        network.is_dead[node] = true;
        network.wake_all();
    }

    pub(crate) fn count(&self, counter: Counter) -> u64 {
        self.nodes.iter().map(|node| node.counters.get(counter)).fold(0, u64::saturating_add)
    }

    /// An operation towards `other` may fail only if that is dead.
    pub(crate) fn assert_excused(&self, error: Error, other: usize) {
        let is_lost = self.is_dead(other) && matches!(error, Error::PeerLost | Error::Unreachable);
        let is_closing = self.excuse.is_some()
            && matches!(error, Error::Disconnected | Error::Cancelled | Error::PeerLost);
        assert!(
            is_lost || is_closing || self.is_garbling(),
            "an operation towards node {other} failed: {error:?}"
        );
    }

    /// The status of a request if it is complete, which it must be only once.
    pub(crate) fn take(&mut self, node: usize, request: Request) -> Option<Status> {
        let endpoint = &mut self.nodes[node].endpoint;
        endpoint
            .take(request)
            .unwrap()
            .inspect(|_| assert_eq!(endpoint.take(request), Err(Error::UnknownRequest)))
    }

    pub(crate) fn wait(&mut self, node: usize, request: Request) -> Status {
        self.run_until("a request completes", |world| !world.nodes[node].endpoint.is_pending(request));
        self.take(node, request).unwrap()
    }

    pub(crate) fn finish(&mut self, node: usize, started: Result<Started, Error>) -> Result<(), Error> {
        let Started::Pending(request) = started? else { return Ok(()) };
        self.wait(node, request).outcome.result()
    }

    pub(crate) fn take_back(&mut self, loan: &Loan) {
        assert!(self.network.borrow_mut().lent.remove(&loan.bytes.as_ptr().addr()).is_some());
    }

    /// Lets one node make progress, or time pass. As a sleeper would be, a node is left alone while it has
    /// neither news nor a timer due, so work that its engine forgot shows up as a hang.
    /// Returns false if nothing will ever happen again.
    pub(crate) fn step(&mut self) -> bool {
        let (mut live, now) = (self.live_nodes(), self.network.borrow().now);
        live.retain(|&node| self.busy.is_none_or(|(busy, _)| node != busy));
        let deadline = |node: usize| self.nodes[node].endpoint.next_deadline();
        let is_due = |&node: &usize| {
            self.nodes[node].is_awake
                || self.network.borrow().has_news[node]
                || deadline(node).is_some_and(|due| due <= now)
        };
        let due: Vec<_> = live.iter().copied().filter(is_due).collect();
        let timers = live.iter().filter_map(|&node| deadline(node)).chain(self.busy.map(|(_, until)| until));
        let next = timers.chain(self.network.borrow().next_arrival()).min();
        let Some(number) = self.rng.choice(due) else {
            return next.inspect(|&next| self.network.borrow_mut().advance_to(next)).is_some();
        };
        self.network.borrow_mut().has_news[number] = false;
        let node = &mut self.nodes[number];
        node.is_awake = node.endpoint.tick(now) | node.endpoint.progress();
        node.endpoint.link().first.assert_rung();
        self.network.borrow_mut().advance_to(now + Duration::from_micros(self.rng.u64(..3)));
        true
    }

    /// Runs the other nodes alone for this long.
    pub(crate) fn keep_busy(&mut self, node: usize, time: Duration) {
        let until = self.network.borrow().now + time;
        self.busy = Some((node, until));
        while self.network.borrow().now < until && self.step() {}
        self.busy = None;
    }

    /// Steps until `done`, which may itself make calls.
    pub(crate) fn run_until(&mut self, what: &str, mut done: impl FnMut(&mut Self) -> bool) {
        for _ in 0..MAX_STEPS {
            if done(self) {
                return;
            }
            let moved = (0..self.rng.usize(1..8)).filter(|_| self.step()).count();
            assert!(moved != 0 || done(self) || self.step(), "stuck before {what}");
        }
        panic!("still busy before {what}");
    }

    /// Steps until all is quiet, or for long enough that it never will be.
    pub(crate) fn settle(&mut self) {
        _ = (0..20_000).take_while(|_| self.step()).count();
    }

    /// Closes the endpoints at different moments, and checks that nothing is left open.
    pub(crate) fn close_all(&mut self) {
        for node in self.live_nodes() {
            self.at(node).close();
            (0..self.rng.usize(..30)).for_each(|_| _ = self.step());
        }
        self.run_until("all have closed", |world| {
            world.live_nodes().iter().all(|&node| world.nodes[node].endpoint.is_closed())
        });
        self.abort_all();
    }

    pub(crate) fn abort_all(&mut self) {
        self.live_nodes().into_iter().for_each(|node| self.at(node).abort());
        self.settle();
        for node in self.live_nodes() {
            let endpoint = &self.nodes[node].endpoint;
            assert!(
                endpoint.link().first.is_idle() && !endpoint.lends_memory(),
                "node {node} left something open"
            );
        }
    }
}

impl Drop for World {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("SEED={} {:?}", self.seed, self.network.try_borrow().map(|network| network.weather));
        }
    }
}
