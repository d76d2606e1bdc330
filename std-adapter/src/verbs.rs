//! The link over InfiniBand and RoCE.
//!
//! A [`Rail`] is a port, with the queues and buffers that its connections share. A [`Lane`] is a reliable
//! queue pair on one, and is a path. A connection has a lane on each of up to two rails.
//!
//! | Module | Job |
//! |---|---|
//! | `ports`, `gid`, `tuning` | which ports and addresses are used |
//! | `pairing`, `datagram`, `manager` | connecting lanes, and the two first paths that are not a socket |
//! | `posting`, `completions` | packets of frames, with their credit and signalling |
//! | `transfers`, `registry` | RDMA, and the memory that it needs registered |
//! | `endings`, `chores` | closing, failing, liveness and sleep |

mod chores;
mod completions;
mod datagram;
mod endings;
mod gid;
mod lane;
mod manager;
mod pairing;
mod ports;
mod posting;
mod rail;
mod registry;
mod transfers;
mod tuning;

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;
use std::{fmt, io};

use doorbell_core::link::{
    Call, Custody, Delivery, Exposure, Flow, Joined, Link, MIN_FRAME, Offer, Owner, Path,
};
use doorbell_core::link::{PathInfo, Post, Shortcut, Side, Sink, Transfer, Usage, Window};
use doorbell_core::{Address, Contact};
use doorbell_sys::Poller;
pub use ports::{RdmaGid, RdmaPort, Verdict};
use zerocopy::IntoBytes;

use self::chores::Source;
use self::datagram::{DATAGRAM, Datagrams};
use self::lane::Lane;
use self::manager::Manager;
use self::rail::Rail;
use self::registry::Registry;
use self::transfers::Transfers;
use self::tuning::{Tuning, Way};
use crate::settings::Key;
use crate::slots::Slots;
use crate::{Domain, Error, ErrorKind, notice};

/// As [`Error::system`]. Queues and registrations are locked memory, and a lack of it has no error of its own.
fn explain(what: impl fmt::Display, cause: &io::Error) -> Error {
    let error = Error::system(what, cause);
    let may_be_locked_memory = matches!(cause.kind(), io::ErrorKind::OutOfMemory | io::ErrorKind::WouldBlock)
        || cause.raw_os_error() == Some(1);
    match doorbell_sys::verbs::locked_memory_limit().filter(|_| may_be_locked_memory) {
        Some(limit) => {
            let message = format!(
                "{error}; the limit on locked memory (RLIMIT_MEMLOCK) is {} KiB: raise it with `ulimit -l`",
                limit >> 10
            );
            Error::explained(ErrorKind::System, message)
        }
        None => error,
    }
}

/// The verbs link.
#[derive(Debug)]
pub struct Verbs {
    /// There are lanes or errands.
    is_active: bool,
    /// Something is to be done at the next poll, besides fetching completions.
    has_errands: bool,
    polls: u32,
    /// The queue pairs are declared before all that they use.
    lanes: Slots<Lane>,
    datagrams: Option<Datagrams>,
    manager: Option<Manager>,
    transfers: Transfers,
    registry: Registry,
    rails: Vec<Rail>,
    /// The rail that is polled first.
    turn: usize,
    /// Lanes that have debts, that have drained and are not reported, and whose goodbye is on its way.
    debtors: Vec<u32>,
    drained: Vec<u32>,
    lingering: Vec<u32>,
    /// Lanes from the connection manager that the engine has not bound, oldest first.
    strangers: Vec<u32>,
    /// The lane that was established last.
    newest: u32,
    id: u64,
    tuning: Tuning,
    poller: Poller,
    next_review: Option<Duration>,
    next_probe: Duration,
    trouble: notice::Once,
    pinning: notice::Once,
}

impl Verbs {
    /// A link with no port, which leads nowhere.
    pub(crate) fn new(id: u64, domain: &Domain) -> io::Result<Self> {
        Ok(Self {
            is_active: false,
            has_errands: false,
            polls: 0,
            lanes: Slots::default(),
            datagrams: None,
            manager: None,
            transfers: Transfers::default(),
            registry: Registry::new(id, domain),
            rails: Vec::new(),
            turn: 0,
            debtors: Vec::new(),
            drained: Vec::new(),
            lingering: Vec::new(),
            strangers: Vec::new(),
            newest: u32::MAX,
            id,
            tuning: Tuning::of(domain.settings()),
            poller: Poller::new()?,
            next_review: None,
            next_probe: Duration::ZERO,
            trouble: notice::Once::default(),
            pinning: notice::Once::default(),
        })
    }

    /// Opens the best ports. Returns what is worth saying about those that it could not.
    pub(crate) fn open(&mut self, domain: &Domain) -> Result<Vec<String>, Error> {
        let settings = domain.settings();
        let (ports, rails) = match ports::open_best(settings, &self.tuning) {
            // Most hosts have neither devices nor the library.
            Err(_)
                if std::fs::read_dir("/sys/class/infiniband")
                    .map_or(true, |mut devices| devices.next().is_none()) =>
            {
                return Ok(Vec::new());
            }
            opened => opened?,
        };
        let problem = |port: &RdmaPort| match &port.verdict {
            Verdict::Unusable(why) => Some(format!("{} is not used: {why}", port.name())),
            // Many adapters have a second port with no cable.
            Verdict::Inactive(why) if rails.is_empty() => Some(format!("{} is not used: {why}", port.name())),
            _ => None,
        };
        let mut problems: Vec<_> = ports.iter().filter_map(problem).collect();
        if rails.is_empty() && problems.is_empty() && !ports.is_empty() {
            let (names, device, port) = (
                ports.iter().map(RdmaPort::name),
                settings.quote(Key::VerbsDevice),
                settings.quote(Key::VerbsPort),
            );
            problems.push(format!(
                "{device} and {port} name no RDMA port; there are: {}",
                names.collect::<Vec<_>>().join(", ")
            ));
        }
        if !rails.is_empty() {
            self.use_rails(rails).map_err(|cause| {
                explain(format_args!("use {}", settings.quote(Key::VerbsConnect)), &cause)
            })?;
        }
        Ok(problems)
    }

    fn use_rails(&mut self, rails: Vec<Rail>) -> io::Result<()> {
        for (index, rail) in rails.iter().enumerate() {
            self.poller.add(&*rail.cq, Source::Completions(index).token())?;
            if index == 0 || !std::sync::Arc::ptr_eq(&rail.port.context, &rails[0].port.context) {
                self.poller.add(&*rail.port.context, Source::Device(index).token())?;
            }
        }
        (self.rails, self.transfers) = (rails, Transfers::new());
        self.registry.reserve();
        match self.tuning.way {
            Way::Socket => Ok(()),
            Way::Datagram => {
                let datagrams =
                    self.datagrams.insert(Datagrams::open(self.id, &self.rails[0], &self.tuning)?);
                self.poller.add(&*datagrams.cq, Source::Datagrams.token())
            }
            Way::Manager => {
                let manager = self.manager.insert(Manager::open(&self.rails[0], &self.tuning)?);
                self.poller.add(&*manager.channel, Source::Manager.token())
            }
        }
    }

    pub(crate) fn has_ports(&self) -> bool {
        !self.rails.is_empty()
    }

    #[inline(always)]
    fn call_for_errands(&mut self) {
        (self.has_errands, self.is_active) = (true, true);
    }

    /// Returns what the sink said, if anything has happened that the engine could care about.
    #[inline(never)]
    fn run_errands(&mut self, sink: &mut impl Sink) -> Option<Flow> {
        let mut outcome = self.feed_transfers(sink).then_some(Flow::Continue);
        let mut unpaid = 0;
        for index in (0..self.debtors.len()).rev() {
            if self.pay(self.debtors[index]) {
                unpaid += 1;
            } else {
                let path = self.debtors.swap_remove(index);
                self.lanes.get_mut(path).into_iter().for_each(|lane| lane.is_debtor = false);
            }
        }
        if let Some(path) = self.drained.pop() {
            outcome = Some(self.report_drained(path, sink));
        } else if let Some(datagrams) = self.datagrams.as_mut().filter(|datagrams| datagrams.has_news) {
            outcome = Some(datagrams.poll(&self.rails[0], sink));
        } else {
            // What is left waits for a completion, which calls for errands again.
            self.has_errands = self.debtors.len() > unpaid;
            self.is_active = self.rails.iter().any(|rail| !rail.lanes.is_empty());
        }
        outcome
    }

    #[inline(always)]
    fn poll_rails(&mut self, sink: &mut impl Sink) -> bool {
        self.polls = self.polls.wrapping_add(1);
        let errands = if self.has_errands { self.run_errands(sink) } else { None };
        if errands == Some(Flow::Pause) {
            return true;
        }
        let (mut worked, mut rail) = (errands.is_some(), self.turn);
        loop {
            let flow = self.poll_rail(rail, sink);
            worked |= flow.is_some();
            rail = if rail + 1 < self.rails.len() { rail + 1 } else { 0 };
            if flow == Some(Flow::Pause) || rail == self.turn {
                self.turn = rail;
                return worked;
            }
        }
    }
}

// SAFETY: frames lie in a rail's buffers or on the stack. A transfer is reported when its last chunk has
// completed or its lane has drained, and the lanes are destroyed first when the link is dropped.
unsafe impl Link for Verbs {
    fn describe(&self, contact: &mut Contact) {
        let Some(rail) = self.rails.first() else { return };
        (contact.links, contact.service_level) = (contact.links | Contact::VERBS, self.tuning.service_level);
        self.datagrams.iter().for_each(|datagrams| datagrams.describe(rail, contact));
        self.manager.iter().for_each(|manager| manager.describe(contact));
    }

    fn dial(&mut self, address: &Address, owner: Owner, call: Call) -> Result<Path, ErrorKind> {
        let links = if self.rails.first().is_some_and(Rail::is_usable) { address.contact().links } else { 0 };
        let path = match (call, &mut self.datagrams) {
            (Call::First, Some(datagrams)) if links & Contact::DATAGRAM != 0 => {
                datagrams.dial(&self.rails[0], address, owner, &self.tuning)
            }
            (Call::First | Call::ToListener, _) if links & Contact::RDMACM != 0 => {
                self.dial_manager(address, owner).map(Path)
            }
            _ => None,
        };
        path.ok_or(ErrorKind::Unreachable)
    }

    fn bind(&mut self, path: Path, owner: Owner) {
        self.datagrams.iter_mut().for_each(|datagrams| datagrams.bind(path, owner));
        self.strangers.retain(|&stranger| stranger != path.0);
        if let Some(lane) = self.lanes.get_mut(path.0) {
            (lane.owner, lane.deadline) = (owner, lane.deadline.filter(|_| lane.ending.is_some()));
        }
    }

    /// A first path that carries data is either a lane on the first rail, or better than any.
    fn offer(
        &mut self,
        first: &PathInfo,
        owner: Owner,
        side: Side<'_>,
        opened: &mut dyn FnMut(Path) -> bool,
    ) {
        let first_rail = match (first.usage, first.shortcut) {
            (Usage::Data, Shortcut::Device) => 1,
            (Usage::Data, _) => return,
            _ => 0,
        };
        for path in self.open_lanes(first_rail, owner, side) {
            match self.lanes.get_mut(path) {
                Some(lane) if opened(Path(path)) => lane.has_fallback = first.usage != Usage::Setup,
                _ => self.close_lane(path),
            }
        }
    }

    fn advertise(&self, path: Path, offer: &mut Offer) {
        if let Some(lane) = self.lanes.get(path.0).filter(|lane| lane.id.is_none()) {
            offer.add(pairing::KIND, lane.record.as_bytes());
        }
    }

    fn join(&mut self, path: Path, theirs: &Offer) -> Joined {
        self.join_lane(path.0, theirs).unwrap_or(Joined::No)
    }

    fn establish(&mut self, path: Path) {
        self.establish_lane(path.0);
    }

    fn close(&mut self, path: Path) {
        match &mut self.datagrams {
            Some(datagrams) if path.0 & DATAGRAM != 0 => datagrams.close(path),
            _ => self.close_lane(path.0),
        }
    }

    fn shut(&mut self, path: Path) {
        self.shut_lane(path.0);
    }

    fn info(&self, path: Path) -> PathInfo {
        let Some(lane) = self.lanes.get(path.0) else {
            return PathInfo {
                delivery: Delivery::Lossy,
                usage: Usage::Setup,
                ..PathInfo::plain(c"verbs", MIN_FRAME)
            };
        };
        PathInfo {
            min_message: if lane.record.order == 0 { 0 } else { self.tuning.stripe_from },
            shortcut: Shortcut::Device,
            shortcut_from: self.tuning.direct_from,
            is_buffered: true,
            ..PathInfo::plain(c"verbs", posting::MAX_FRAME)
        }
    }

    #[inline(always)]
    fn send(&mut self, path: Path, len: usize, post: Post, fill: impl FnOnce(*mut u8)) -> bool {
        match (post, &mut self.datagrams) {
            (Post::Quick, _) => false,
            (Post::Held, _) => self.append_if_busy(path.0, len).map(fill).is_some(),
            (Post::Now, _) => self.send_now(path.0, len, fill),
            (Post::Batched, Some(datagrams)) if path.0 & DATAGRAM != 0 => datagrams.send(path, len, fill),
            (Post::Batched, _) => self.append(path.0, len).map(fill).is_some(),
        }
    }

    #[inline(always)]
    fn is_busy(&self, path: Path) -> bool {
        self.lanes.get(path.0).is_some_and(|lane| lane.pace.is_busy(self.polls))
    }

    #[inline(never)]
    fn ring(&mut self, path: Path) -> bool {
        self.ring_lane(path.0)
    }

    /// A closed lane lingers until the peer's device has everything.
    fn unread(&self, path: Path) -> Option<u32> {
        self.lanes.get(path.0).map(|_| 0)
    }

    #[inline(always)]
    fn is_quiet(&self) -> bool {
        !self.is_active
    }

    #[inline(always)]
    fn poll(&mut self, sink: &mut impl Sink) -> bool {
        self.is_active && self.poll_rails(sink)
    }

    fn expose(&mut self, path: Path, start: *mut u8, len: usize, why: Exposure) -> Option<Window> {
        self.open_window(path.0, start, len, why)
    }

    fn withdraw(&mut self, _: Path, window: Window) {
        self.registry.withdraw(window);
    }

    unsafe fn transfer(&mut self, path: Path, transfer: Transfer) -> Result<Custody, ErrorKind> {
        self.start_transfer(path.0, transfer)
    }
}

impl AsFd for Verbs {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }
}
