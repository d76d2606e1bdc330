//! Endpoints in one process, which one thread drives in turn so that counts are exact.

use std::time::{Duration, Instant};

use doorbell::{Access, Atomic, AtomicOp, Domain, Endpoint, Error, Match, Owned, Peer, Region, Remote};
use doorbell::{Settings, SharedBuffer, Source, Target};

/// No timer runs out on a slow machine, and no probe adds to a count.
const COMMON: &str = "transports=verbs,tcp tcp_interface=lo peer_timeout=1h verbs_connect_timeout=10m";

pub(crate) const MIB: usize = 1 << 20;

/// `choices` are the devices to use, and then any settings as `name=value`.
pub(crate) fn try_open(choices: &str) -> Result<Endpoint, Error> {
    let mut settings = Settings::default();
    for word in format!("{COMMON} verbs_device={choices}").split_whitespace() {
        let (name, value) = word.split_once('=').unwrap();
        settings.set(name, value)?;
    }
    Domain::new(settings)?.endpoint()
}

pub(crate) fn open(choices: &str) -> Endpoint {
    try_open(choices).unwrap()
}

/// Bytes that differ from place to place, and from one length to another.
pub(crate) fn pattern(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(len as u64).fill(&mut bytes);
    bytes
}

pub(crate) fn shared(endpoint: &Endpoint, bytes: &[u8]) -> SharedBuffer {
    let buffer = endpoint.domain().alloc(bytes.len()).unwrap();
    buffer.write(0, bytes);
    buffer
}

/// Repeats `step` until it holds.
#[track_caller]
pub(crate) fn until(mut step: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(30);
    while !step() {
        assert!(Instant::now() < deadline, "it never happens");
        std::thread::yield_now();
    }
}

/// Runs calls that block, while `other` makes progress.
pub(crate) fn serving<T: Send>(other: &mut Endpoint, calls: impl FnOnce() -> T + Send) -> T {
    std::thread::scope(|scope| {
        let caller = scope.spawn(calls);
        other.wait_until(None, || caller.is_finished()).unwrap();
        caller.join().unwrap()
    })
}

/// Makes progress until neither has more to do.
pub(crate) fn settle(a: &mut Endpoint, b: &mut Endpoint) {
    until(|| (0..3).all(|_| !(a.progress().unwrap() | b.progress().unwrap())));
}

/// `a` dials. Returns its handle for `b`, and that of `b` for it.
pub(crate) fn connect(a: &mut Endpoint, b: &mut Endpoint) -> Result<(Peer, Peer), Error> {
    let to_b = a.add_peer(&b.address())?;
    serving(b, || a.wait_connected(to_b))?;
    let to_a = b.add_peer(&a.address())?;
    serving(a, || b.wait_connected(to_a))?;
    settle(a, b);
    Ok((to_b, to_a))
}

/// Sends from one buffer to another, and returns both.
pub(crate) fn carry<S: Owned + Source, T: Owned + Target>(
    (sender, to): (&mut Endpoint, Peer),
    receiver: &mut Endpoint,
    source: S,
    target: T,
) -> (S, T) {
    let (receive, send) = (receiver.post_recv(Match::tag(1), target), sender.post_send(to, 1, source));
    until(|| sender.test(&send) & receiver.test(&receive));
    (sender.wait(send).unwrap().0, receiver.wait(receive).unwrap().0)
}

pub(crate) fn check_message(sender: (&mut Endpoint, Peer), receiver: &mut Endpoint, len: usize) {
    let (sent, received) = carry(sender, receiver, pattern(len), vec![0u8; len]);
    assert!(sent == received, "a message of {len} bytes has changed");
}

/// Two endpoints that are connected.
pub(crate) struct Pair {
    pub(crate) a: Endpoint,
    pub(crate) b: Endpoint,
    pub(crate) to_b: Peer,
    pub(crate) to_a: Peer,
}

impl Pair {
    #[track_caller]
    pub(crate) fn over(paths: &[&str], a_choices: &str, b_choices: &str) -> Self {
        let (mut a, mut b) = (open(a_choices), open(b_choices));
        let (to_b, to_a) = connect(&mut a, &mut b).unwrap();
        assert_eq!(
            [a.paths(to_b).unwrap(), b.paths(to_a).unwrap()],
            [paths; 2],
            "{a_choices} to {b_choices}"
        );
        Self { a, b, to_b, to_a }
    }

    #[track_caller]
    pub(crate) fn new(a_choices: &str, b_choices: &str) -> Self {
        Self::over(&["verbs"], a_choices, b_choices)
    }

    /// A message from `a` to `b`.
    pub(crate) fn send(&mut self, len: usize) {
        check_message((&mut self.a, self.to_b), &mut self.b, len);
    }

    pub(crate) fn ping_pong(&mut self, len: usize) {
        self.send(len);
        check_message((&mut self.b, self.to_a), &mut self.a, len);
    }

    /// A region of `b`, and the handle of `a` for it.
    pub(crate) fn region(&mut self, len: usize) -> (Region, Remote) {
        let region = self.b.domain().region(len, Access::READ_WRITE).unwrap();
        let remote = self.attach(region.key());
        (region, remote)
    }

    pub(crate) fn attach(&mut self, key: u64) -> Remote {
        let remote = serving(&mut self.b, || self.a.attach(self.to_b, key)).unwrap();
        settle(&mut self.a, &mut self.b);
        remote
    }

    /// Messages of every protocol, and then puts, gets and atomics.
    pub(crate) fn check_everything(&mut self) {
        for len in [0, 8, 200, 8192, 8193, 100_000, 3 * MIB + 1] {
            self.ping_pong(len);
        }
        let bytes = pattern(MIB);
        let (source, target) = (shared(&self.a, &bytes), self.b.domain().alloc(MIB).unwrap());
        assert!(carry((&mut self.a, self.to_b), &mut self.b, source, target).1.to_vec() == bytes);

        let (region, remote) = self.region(MIB + 8);
        serving(&mut self.b, || {
            for len in [1, 200, 100_000, MIB] {
                let (bytes, mut back) = (pattern(len), vec![0u8; len]);
                self.a.put(&remote, 8, &bytes).and_then(|()| self.a.flush(self.to_b)).unwrap();
                self.a.get(&remote, 8, &mut back).unwrap();
                assert!(region[8..8 + len].to_vec() == bytes && back == bytes, "{len} bytes have changed");
            }
            let add = Atomic::u64(AtomicOp::Add, 5);
            assert_eq!([(); 2].map(|()| self.a.fetch(&remote, 0, add).unwrap()), [0, 5]);
        });
        assert_eq!(region.load::<u64>(0), 10);
    }
}
