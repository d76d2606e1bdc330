//! The one endpoint through which a PE reaches the others, and is reached.
//!
//! The standard promises that an access completes while its target computes, so the program's threads share
//! the endpoint with a thread that keeps it moving: see `progress`. Accesses to mapped PEs never come here, and
//! take no lock.

mod access;
mod exit;
mod messages;
mod progress;
mod waiting;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock};
use std::thread::{JoinHandle, Thread};
use std::time::Duration;

pub(crate) use access::{Completion, Far, Reply, Stream, Transfer, Way};
use doorbell::raw::{Driver, Engine, Patience, Started, Status, print_notice};
use doorbell::{Address, Domain, Endpoint, ErrorKind, Peer, Remote};
use doorbell_sys::{Alarm, Mapping, process};

use self::access::Window;
use crate::call::Call;
use crate::lock;

/// How long the loss of a PE goes unreported. A launcher that sees it die knows better why, and ends the job first.
const GRACE: Duration = Duration::from_secs(2);

pub(crate) struct Fabric {
    state: Mutex<State>,
    /// Wakes the progress thread.
    alarm: Alarm,
    thread: OnceLock<Thread>,
    /// Tells threads that nap in a wait that the progress thread has found work.
    news: (Mutex<()>, Condvar),
    patience: Patience,
    /// What replaces it once it is known that PEs share CPUs.
    haste: OnceLock<Patience>,
    /// Some PE is on another host, so a word may depend on the endpoint.
    is_networked: AtomicBool,
}

struct State {
    endpoint: Endpoint,
    me: u32,
    routes: Vec<Route>,
    /// The parts of other PEs' segments that have been attached, by PE and key.
    parts: BTreeMap<(u32, u64), Remote>,
    mappings: Vec<Arc<Mapping>>,
    window: Window,
    /// The first connection to end that should not have: its PE, the cause and the time.
    loss: Option<(u32, ErrorKind, Duration)>,
    expects_departures: bool,
    /// How often the program has used the endpoint since the progress thread last looked.
    uses: u32,
    /// The progress thread sleeps until a peer or the alarm wakes it.
    is_asleep: bool,
    /// Taken to stop the thread.
    thread: Option<JoinHandle<()>>,
}

#[derive(Clone, Copy, Default)]
struct Route {
    address: Option<Address>,
    peer: Option<Peer>,
}

/// What an entry of the completion queue is about.
#[derive(Clone, Copy)]
enum Event {
    /// The access in this slot of the window.
    Access(u32),
    /// The end of the connection to this PE.
    Departure(u32),
}

impl Event {
    fn bits(self) -> u64 {
        match self {
            Self::Access(slot) => slot.into(),
            Self::Departure(pe) => 1 << 32 | u64::from(pe),
        }
    }

    fn of(bits: u64) -> Self {
        if bits >> 32 == 0 { Self::Access(bits as u32) } else { Self::Departure(bits as u32) }
    }
}

impl Fabric {
    pub(crate) fn start(domain: &Domain, me: u32, size: u32) -> Result<Arc<Self>, String> {
        let state = State {
            endpoint: domain.endpoint().map_err(|cause| cause.to_string())?,
            me,
            routes: vec![Route::default(); size as usize],
            parts: BTreeMap::new(),
            mappings: Vec::new(),
            window: Window::new(),
            loss: None,
            expects_departures: false,
            uses: 0,
            is_asleep: false,
            thread: None,
        };
        let start = || {
            let fabric = Arc::new(Self {
                state: Mutex::new(state),
                alarm: Alarm::new()?,
                thread: OnceLock::new(),
                news: Default::default(),
                patience: Patience::new(domain.settings()),
                haste: OnceLock::new(),
                is_networked: false.into(),
            });
            fabric.start_thread().map(|()| fabric)
        };
        start().map_err(|cause: std::io::Error| format!("cannot start the progress thread: {cause}"))
    }

    /// The state, for a look that leaves the progress thread as it is.
    fn glance(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    /// The state, for using the endpoint.
    #[inline]
    fn engage(&self) -> MutexGuard<'_, State> {
        self.note_use(self.glance())
    }

    pub(crate) fn address(&self) -> Address {
        self.glance().endpoint.address()
    }

    pub(crate) fn learn(&self, pe: u32, address: Address) {
        self.glance().routes[pe as usize].address = Some(address);
    }

    pub(crate) fn learn_neighbourhood(&self, is_networked: bool, shares_cpus: bool) {
        self.is_networked.store(is_networked, Ordering::Relaxed);
        if shares_cpus {
            self.haste
                .get_or_init(|| Patience::new(self.glance().endpoint.domain().settings()).without_spinning());
        }
    }

    pub(crate) fn peers_in_use(&self) -> usize {
        self.glance().routes.iter().filter(|route| route.peer.is_some()).count()
    }

    pub(crate) fn connect(&self, call: Call, pe: u32) {
        let started = self.engage().start(pe, Engine::established);
        self.finish(call, pe, started);
    }

    /// Where a region of a PE is mapped, from now until the fabric goes, if it can be.
    pub(crate) fn map(&self, call: Call, pe: u32, key: u64) -> Option<*mut u8> {
        let region = self.attach(call, pe, key);
        let mut state = self.engage();
        let (start, mapping) = state.driver().map(&region)?;
        state.mappings.push(mapping);
        Some(start)
    }

    /// From now on, a PE may close its connection.
    pub(crate) fn expect_departures(&self) {
        self.glance().expects_departures = true;
    }

    /// Stops the progress thread, and closes every connection.
    pub(crate) fn stop(&self) {
        self.stop_thread();
        if let Err(cause) = self.glance().endpoint.close() {
            print_notice(cause);
        }
    }
}

impl State {
    #[inline]
    fn driver(&mut self) -> &mut Driver {
        // SAFETY: it is never moved out, and the endpoint's own methods are blocking, so they leave no request.
        unsafe { self.endpoint.raw() }.expect("a forked child has no world")
    }

    #[inline]
    fn peer(&mut self, pe: u32) -> Result<Peer, ErrorKind> {
        self.routes[pe as usize].peer.map_or_else(|| self.add_peer(pe), Ok)
    }

    /// A PE that waits for a word would never hear of a death, so every connection is watched.
    #[cold]
    fn add_peer(&mut self, pe: u32) -> Result<Peer, ErrorKind> {
        let address = self.routes[pe as usize].address.ok_or(ErrorKind::InvalidAddress)?;
        let engine = self.driver().engine();
        let peer = engine.add_peer(&address)?;
        if let Started::Pending(request) = engine.ended(peer)? {
            engine.notify(request, Event::Departure(pe).bits())?;
        }
        Ok(*self.routes[pe as usize].peer.insert(peer))
    }

    #[inline]
    fn start<T>(
        &mut self,
        pe: u32,
        start: impl FnOnce(&mut Engine, Peer) -> Result<T, ErrorKind>,
    ) -> Result<T, ErrorKind> {
        let peer = self.peer(pe)?;
        start(self.driver().engine(), peer)
    }

    /// Makes progress once. Returns whether anything happened.
    #[inline]
    fn serve(&mut self) -> bool {
        self.driver().progress() | self.reap()
    }

    #[inline]
    fn reap(&mut self) -> bool {
        let mut any = false;
        while let Some(completion) = self.driver().engine().next_completion() {
            self.handle(Event::of(completion.context), &completion.status);
            any = true;
        }
        any
    }

    fn handle(&mut self, event: Event, status: &Status) {
        match (event, status.outcome.result()) {
            (Event::Access(slot), Ok(())) => _ = self.window.end(slot, status.data),
            (Event::Access(slot), Err(cause)) => {
                let (call, pe) = self.window.end(slot, None);
                fail(call, pe, cause);
            }
            (Event::Departure(_), Ok(())) if self.expects_departures => {}
            (Event::Departure(pe), ended) => {
                self.loss.get_or_insert((pe, ended.err().unwrap_or(ErrorKind::Disconnected), process::now()));
            }
        }
    }
}

fn explain(pe: u32, cause: ErrorKind) -> String {
    match cause {
        ErrorKind::PeerLost => format!("PE {pe} has died, or cannot be reached any more"),
        ErrorKind::Disconnected => format!("PE {pe} has finalized or exited, and this one has not"),
        _ => format!("with PE {pe}: {cause}"),
    }
}

/// Ends the job, for an operation on a PE that has failed.
#[cold]
fn fail(call: Call, pe: u32, cause: ErrorKind) -> ! {
    if matches!(cause, ErrorKind::PeerLost | ErrorKind::Disconnected | ErrorKind::Unreachable) {
        std::thread::sleep(GRACE);
    }
    call.fail(explain(pe, cause))
}
