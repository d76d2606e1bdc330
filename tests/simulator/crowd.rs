//! Thousands of endpoints that connect at once, over a network that is cut down to what that needs.
//!
//! Time passes in rounds. A connection starts on a datagram path, and has one ordered lane for its data.

use std::cell::RefCell;
use std::collections::{HashSet, VecDeque};
use std::mem::MaybeUninit;
use std::time::Duration;

use doorbell_core::link::{Call, Delivery, Flow, Joined, Link, MIN_FRAME, Offer, Owner, Path, PathInfo};
use doorbell_core::link::{Post, Side, Sink, Usage};
use doorbell_core::{Address, Buffer, Capacity, Config, Contact, Counter, Counters, Endpoint, Error, Label};
use doorbell_core::{Match, Memory, Peer, Regions, Request, Started, Status};

const NODES: usize = 4096;
const PEERS: usize = 64;
const LOSS: f32 = 0.1;
const DOUBLING: f32 = 0.05;

const ROUND: Duration = Duration::from_millis(1);
/// A datagram takes up to this many rounds, so a retry can overtake it.
const MAX_ROUNDS: usize = 6;
/// The nodes start, and later close, within this many rounds.
const STAGGER: usize = 12;

const OFFER_KIND: u8 = 1;

struct End {
    node: usize,
    owner: Owner,
    remote: Option<usize>,
    /// The node that a dialler's datagrams go to.
    dialled: Option<usize>,
    is_lane: bool,
    is_open: bool,
    /// The round in which the newest of its frames to arrive was sent.
    newest: usize,
}

struct Packet {
    from: usize,
    to_node: usize,
    round: usize,
    /// A lane's last has none, and takes its other end down.
    bytes: Option<Vec<u8>>,
}

#[derive(Clone, Copy, Default)]
struct Faults {
    datagrams: usize,
    lost: usize,
    doubled: usize,
    overtaken: usize,
    crossed: usize,
}

struct Network {
    rng: fastrand::Rng,
    round: usize,
    ends: Vec<End>,
    /// What arrives in each of the next rounds.
    on_the_way: VecDeque<Vec<Packet>>,
    inboxes: Vec<VecDeque<Packet>>,
    dials: HashSet<(usize, usize)>,
    faults: Faults,
}

impl Network {
    fn open(&mut self, node: usize, owner: Owner, dialled: Option<usize>, is_lane: bool) -> usize {
        self.ends.push(End { node, owner, remote: None, dialled, is_lane, is_open: true, newest: 0 });
        self.ends.len() - 1
    }

    fn end(&mut self, path: Path) -> &mut End {
        let end = &mut self.ends[path.0 as usize];
        assert!(end.is_open, "a closed path was used");
        end
    }

    fn post(&mut self, from: usize, bytes: Option<Vec<u8>>) {
        let End { remote, dialled, is_lane, .. } = self.ends[from];
        let Some(to_node) = dialled.or(remote.map(|remote| self.ends[remote].node)) else { return };
        let round = self.round;
        if is_lane {
            return self.on_the_way[0].push(Packet { from, to_node, round, bytes });
        }
        let copies = if self.rng.f32() < LOSS { 0 } else { 1 + usize::from(self.rng.f32() < DOUBLING) };
        self.faults.datagrams += 1;
        self.faults.lost += usize::from(copies == 0);
        self.faults.doubled += usize::from(copies == 2);
        for bytes in std::iter::repeat_n(bytes, copies) {
            self.on_the_way[self.rng.usize(..MAX_ROUNDS)].push(Packet { from, to_node, round, bytes });
        }
    }

    fn next_round(&mut self) {
        self.round += 1;
        self.on_the_way.push_back(Vec::new());
        for packet in self.on_the_way.pop_front().unwrap() {
            self.inboxes[packet.to_node].push_back(packet);
        }
    }

    /// The end that takes a packet. A dialler's datagram gets a new one if there is none.
    fn end_for(&mut self, packet: &Packet) -> Option<usize> {
        let End { remote, dialled, ref mut newest, .. } = self.ends[packet.from];
        self.faults.overtaken += usize::from(packet.round < *newest);
        *newest = packet.round.max(*newest);
        remote.filter(|&end| self.ends[end].is_open).or_else(|| {
            let end = self.open(dialled?, Owner::NOBODY, None, false);
            (self.ends[end].remote, self.ends[packet.from].remote) = (Some(packet.from), Some(end));
            Some(end)
        })
    }
}

struct LeanLink<'a> {
    network: &'a RefCell<Network>,
    node: usize,
}

// SAFETY: frames are vectors of the right length, and the link holds no other memory.
unsafe impl Link for LeanLink<'_> {
    fn describe(&self, contact: &mut Contact) {
        (contact.links, contact.lid) = (Contact::DATAGRAM, (self.node as u16).into());
    }

    fn dial(&mut self, address: &Address, owner: Owner, _: Call) -> Result<Path, Error> {
        let (network, node) = (&mut *self.network.borrow_mut(), usize::from(address.contact().lid.get()));
        assert!(network.dials.insert((self.node, node)), "a peer was dialled twice");
        network.faults.crossed += usize::from(network.dials.contains(&(node, self.node)));
        Ok(Path(network.open(self.node, owner, Some(node), false) as u32))
    }

    fn bind(&mut self, path: Path, owner: Owner) {
        self.network.borrow_mut().end(path).owner = owner;
    }

    fn offer(&mut self, _: &PathInfo, owner: Owner, _: Side<'_>, opened: &mut dyn FnMut(Path) -> bool) {
        let lane = self.network.borrow_mut().open(self.node, owner, None, true);
        assert!(opened(Path(lane as u32)));
    }

    fn advertise(&self, path: Path, offer: &mut Offer) {
        assert!(offer.add(OFFER_KIND, &path.0.to_ne_bytes()));
    }

    fn join(&mut self, path: Path, theirs: &Offer) -> Joined {
        let record = theirs.records(OFFER_KIND).next().expect("every offer has a lane");
        self.network.borrow_mut().end(path).remote =
            Some(u32::from_ne_bytes(record.try_into().unwrap()) as usize);
        Joined::Yes
    }

    fn close(&mut self, path: Path) {
        let mut network = self.network.borrow_mut();
        if network.end(path).is_lane {
            network.post(path.0 as usize, None);
        }
        network.end(path).is_open = false;
    }

    fn info(&self, path: Path) -> PathInfo {
        let lane = PathInfo::plain(c"lean", MIN_FRAME);
        let datagram = PathInfo { delivery: Delivery::Lossy, usage: Usage::Setup, ..lane };
        if self.network.borrow_mut().end(path).is_lane { lane } else { datagram }
    }

    fn send(&mut self, path: Path, len: usize, _: Post, fill: impl FnOnce(*mut u8)) -> bool {
        let (mut network, mut bytes) = (self.network.borrow_mut(), vec![0; len]);
        assert!(len <= MIN_FRAME && network.end(path).is_open);
        fill(bytes.as_mut_ptr());
        network.post(path.0 as usize, Some(bytes));
        true
    }

    fn poll(&mut self, sink: &mut impl Sink) -> bool {
        let mut network = self.network.borrow_mut();
        let has_news = !network.inboxes[self.node].is_empty();
        while let Some(packet) = network.inboxes[self.node].pop_front() {
            let Some(end) = network.end_for(&packet) else { continue };
            let (owner, path) = (network.ends[end].owner, Path(end as u32));
            let flow = match packet.bytes {
                Some(bytes) => sink.frames(owner, path, std::iter::once(bytes[..].into())),
                None => sink.down(owner, path, Error::Disconnected),
            };
            if flow == Flow::Pause {
                break;
            }
        }
        has_news
    }
}

type Message = [u8; 40];

fn message(from: usize, to: usize) -> Message {
    let mut message = [0; _];
    fastrand::Rng::with_seed((from * NODES + to) as u64).fill(&mut message);
    message
}

/// A node's dealings with one of its peers.
struct Exchange {
    other: usize,
    peer: Option<Peer>,
    sent: Message,
    received: Message,
}

struct Node<'a> {
    number: usize,
    endpoint: Endpoint<'a, LeanLink<'a>>,
    /// It never grows, as the endpoint borrows its messages.
    exchanges: Vec<Exchange>,
    /// Each with the exchange that it is the receive of, if it is one.
    requests: Vec<(Request, Option<usize>)>,
}

impl Node<'_> {
    fn start(&mut self, addresses: &[Address]) {
        for index in 0..PEERS {
            let Exchange { other, peer, sent, received } = &mut self.exchanges[index];
            let peer = *peer.insert(self.endpoint.add_peer(&addresses[*other]).unwrap());
            let [from, into] =
                [sent, received].map(|bytes| Buffer::contiguous(bytes.as_mut_ptr(), bytes.len()));
            // SAFETY: the exchange stays where it is, and is left alone until both are complete.
            let (send, receive) = unsafe {
                (
                    self.endpoint.send(peer, Label::tag(self.number as u64), from),
                    self.endpoint.receive(Match::tag(*other as u64), into),
                )
            };
            if let Started::Pending(request) = send.unwrap() {
                self.requests.push((request, None));
            }
            match receive.unwrap() {
                Started::Pending(request) => self.requests.push((request, Some(index))),
                Started::Done(status) => self.check(index, &status),
            }
        }
    }

    fn check(&self, index: usize, status: &Status) {
        let Exchange { other, peer, received, .. } = self.exchanges[index];
        assert_eq!((status.outcome.result(), status.peer), (Ok(()), peer));
        assert_eq!((status.length, received), (received.len() as u64, message(other, self.number)));
    }

    fn watch_ends(&mut self) {
        for exchange in &self.exchanges {
            let Ok(Started::Pending(request)) = self.endpoint.ended(exchange.peer.unwrap()) else {
                panic!("a connection ended early")
            };
            self.requests.push((request, None));
        }
    }

    fn run(&mut self, now: Duration) {
        self.endpoint.tick(now);
        while self.endpoint.progress() {}
        for (request, receive) in std::mem::take(&mut self.requests) {
            match (self.endpoint.take(request).unwrap(), receive) {
                (None, _) => self.requests.push((request, receive)),
                (Some(status), Some(index)) => self.check(index, &status),
                (Some(status), None) => assert_eq!(status.outcome.result(), Ok(())),
            }
        }
    }
}

/// Has each node `act` in a round of its own, and runs until all is over and nothing is on its way.
fn run_phase(network: &RefCell<Network>, nodes: &mut [Node<'_>], act: impl Fn(&mut Node<'_>)) {
    let turns: Vec<_> = nodes.iter().map(|_| network.borrow_mut().rng.usize(..STAGGER)).collect();
    for round in 0..1000 {
        let now = ROUND * network.borrow().round as u32;
        for (node, &turn) in nodes.iter_mut().zip(&turns) {
            if turn == round {
                act(node);
            }
            node.run(now);
        }
        let mut network = network.borrow_mut();
        let is_quiet = network.on_the_way.iter().all(Vec::is_empty);
        if round >= STAGGER && is_quiet && nodes.iter().all(|node| node.requests.is_empty()) {
            return;
        }
        network.next_round();
    }
    panic!("some requests never completed");
}

fn config(rng: &mut fastrand::Rng) -> Config {
    // With room for no further peer, a second connection to one could not go unnoticed.
    let capacity = Capacity {
        peers: PEERS as u32,
        requests: 2 * PEERS as u32,
        unexpected_messages: 2 * PEERS as u32,
        unexpected_bytes: 32 << 10,
        early: 1,
        listeners: 0,
    };
    let config = Config::new(rng.u64(..), rng.u128(..).to_le_bytes(), capacity);
    Config { eager_limit: 128, first_retry: 4 * ROUND, max_retry: 16 * ROUND, ..config }
}

/// A node's peers lie at the same distances on either side of it, so each is a peer of its peers.
fn exchanges(number: usize) -> Vec<Exchange> {
    let distances = (1..=PEERS / 2).map(|step| step * step);
    let others = distances.flat_map(|distance| [number + distance, number + NODES - distance]);
    others
        .map(|other| other % NODES)
        .map(|other| Exchange { other, peer: None, sent: message(number, other), received: [0; _] })
        .collect()
}

#[test]
fn thousands_of_endpoints_connect_once_to_each_peer_despite_loss() {
    let mut rng = fastrand::Rng::with_seed(1);
    let network = RefCell::new(Network {
        rng: rng.fork(),
        round: 1,
        ends: Vec::new(),
        on_the_way: (0..MAX_ROUNDS).map(|_| Vec::new()).collect(),
        inboxes: (0..NODES).map(|_| VecDeque::new()).collect(),
        dials: HashSet::new(),
        faults: Faults::default(),
    });
    let size = config(&mut rng).capacity.memory_size();
    let mut storage: Vec<Box<[MaybeUninit<u8>]>> = (0..NODES).map(|_| Box::new_uninit_slice(size)).collect();
    let counters: Vec<_> = (0..NODES).map(|_| Counters::default()).collect();
    let regions = Regions::new(&[]);
    let mut nodes: Vec<_> = (storage.iter_mut().zip(&counters).enumerate())
        .map(|(number, (memory, counters))| {
            let link = LeanLink { network: &network, node: number };
            let endpoint = Endpoint::new(config(&mut rng), Memory::new(memory), link, &regions, counters);
            Node { number, endpoint: endpoint.unwrap(), exchanges: exchanges(number), requests: Vec::new() }
        })
        .collect();
    let addresses: Vec<_> = nodes.iter().map(|node| node.endpoint.address()).collect();

    run_phase(&network, &mut nodes, |node| node.start(&addresses));
    let open_ends = || network.borrow().ends.iter().filter(|end| end.is_open).count();
    assert_eq!(open_ends(), NODES * PEERS, "each connection keeps its lane and nothing else");
    nodes.iter_mut().for_each(Node::watch_ends);
    run_phase(&network, &mut nodes, |node| node.endpoint.close());
    assert!(nodes.iter().all(|node| node.endpoint.is_closed()) && open_ends() == 0);

    for counters in &counters {
        use Counter::*;
        let counts =
            [Connections, MessagesReceived, PeersLost, BadFrames].map(|counter| counters.get(counter));
        assert_eq!(counts, [PEERS as u64, PEERS as u64, 0, 0]);
    }
    let retries: u64 = counters.iter().map(|counters| counters.get(Counter::Retries)).sum();
    let (Faults { datagrams, lost, doubled, overtaken, crossed }, pairs) =
        (network.borrow().faults, NODES * PEERS / 2);
    assert!((9.5..10.5).contains(&(100.0 * lost as f64 / datagrams as f64)));
    assert!(retries as usize > pairs / 10 && doubled > pairs / 10 && overtaken > pairs / 100);
    assert!((pairs / 10..pairs * 9 / 10).contains(&crossed), "{crossed} requests crossed");
}
