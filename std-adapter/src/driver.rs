//! Keeps an engine running: it supplies the memory and the time, and waits.
//!
//! A wait spins, then yields, then sleeps. Every so often, idle or not, it does the chores that need the
//! kernel: new connections, dead peers and timers.

use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use doorbell_core::link::Loopback;
use doorbell_core::{Config, Counters, Memory, Remote, Request, Status};
use doorbell_sys::{ForkLocal, Mapping, Poller, process};

use crate::links::{self, Each, Links};
use crate::orphans::Guardian;
use crate::patience::{Patience, SPINS};
use crate::settings::Key;
use crate::{Domain, Error, ErrorKind, Stall, notice};

/// The engine over this crate's links.
pub type Engine = doorbell_core::Endpoint<'static, Links>;

const LOOPBACK_SIZE: usize = 128 << 10;

const CHORES_INTERVAL: Duration = Duration::from_micros(200);

const ACCESSES_PER_PROGRESS: u32 = 64;

/// A stall is reported when a wait has been idle this long.
const STALL_PATIENCE: Duration = Duration::from_secs(1);

/// What a wait depends on.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Awaited {
    /// Only on frames and timers, so it can sleep until it is woken.
    Engine,
    /// Also on memory that a peer changes in silence.
    Memory,
}

/// How one wait is going.
struct Wait {
    awaited: Awaited,
    timeout: Option<Duration>,
    /// Something has happened since the last look at the clock.
    worked: bool,
    /// When the wait began and when it last saw work, from the first look at the clock on.
    since: Option<(Duration, Duration)>,
}

fn each_link(engine: &mut Engine) -> Each<'_> {
    // SAFETY: only the links' own methods are called through this.
    Each::of(unsafe { engine.link_mut() })
}

/// An engine with what it needs to run.
pub struct Driver {
    /// Polls left until the next look at the clock. It carries over from wait to wait.
    spins: u32,
    /// Remote accesses left until the next progress call.
    accesses: u32,
    coarse_tick: u64,
    engine: Engine,
    next_chores: Duration,
    patience: Patience,
    poller: Poller,
    stall_notice: notice::Once,
    sleep_notice: notice::Once,
    guardian: ManuallyDrop<Guardian>,
    /// The engine borrows these two and the domain, which is why it is declared before them.
    _memory: Mapping,
    counters: Arc<Counters>,
    domain: Domain,
}

impl Driver {
    /// A new engine in `domain`, where a forked child cannot reach it. Call [`Self::close`] before it is
    /// dropped.
    ///
    /// # Errors
    /// As for [`Domain::endpoint`].
    ///
    /// # Safety
    /// Neither the driver nor its engine is moved out, since the engine borrows from the driver.
    pub unsafe fn open(domain: &Domain) -> Result<ForkLocal<Self>, Error> {
        ForkLocal::new(Self::new(domain)?).map_err(|cause| Error::system("map an endpoint", &cause))
    }

    fn new(domain: &Domain) -> Result<Self, Error> {
        let (settings, regions) = (domain.settings(), domain.regions()?);
        let (id, secret) = process::random()
            .and_then(|id| Ok((u64::from_ne_bytes(id), process::random()?)))
            .map_err(|cause| Error::system("choose a secret", &cause))?;
        let config = Config {
            eager_limit: settings.get(Key::EagerLimit) as u32,
            first_retry: settings.time(Key::ConnectRetry),
            max_retry: settings.time(Key::ConnectRetryMax).max(settings.time(Key::ConnectRetry)),
            ..Config::new(id, secret, settings.capacity())
        };
        let size = config.capacity.memory_size();
        let memory = Mapping::private(size.saturating_add(LOOPBACK_SIZE)).map_err(|cause| {
            Error::system(format_args!("reserve {size} bytes of addresses for an endpoint"), &cause)
        })?;
        let counters = Arc::new(Counters::default());
        // SAFETY: the mapping is zero and holds both parts. It, the counters and the domain's regions have
        // fixed addresses, and are kept beside the engine, which is dropped first.
        let mut engine = unsafe {
            let loopback =
                Loopback::new(std::slice::from_raw_parts_mut(memory.start().as_ptr(), LOOPBACK_SIZE))?;
            let (tables, regions) =
                (Memory::zeroed(memory.start().add(LOOPBACK_SIZE), size), std::ptr::from_ref(regions));
            Engine::new(
                config,
                tables,
                links::open(id, domain, loopback)?,
                &*regions.cast(),
                &*Arc::as_ptr(&counters),
            )?
        };
        let poller =
            each_link(&mut engine).poller().map_err(|cause| Error::system("watch the links", &cause))?;
        Ok(Self {
            spins: 1,
            accesses: 1,
            coarse_tick: 0,
            engine,
            next_chores: Duration::ZERO,
            patience: Patience::new(settings),
            poller,
            stall_notice: notice::Once::default(),
            sleep_notice: notice::Once::default(),
            guardian: ManuallyDrop::new(Guardian::new(id)),
            _memory: memory,
            counters,
            domain: domain.clone(),
        })
    }

    /// The engine.
    #[inline(always)]
    pub fn engine(&mut self) -> &mut Engine {
        &mut self.engine
    }

    /// The engine, for a remote access. Those that are done at once never wait, so a loop of them would not
    /// move other operations on or notice a death, if this did not make progress now and then.
    #[inline(always)]
    pub fn engine_for_access(&mut self) -> &mut Engine {
        self.accesses -= 1;
        if self.accesses == 0 {
            self.progress_between_accesses();
        }
        &mut self.engine
    }

    /// The engine, for a flush, whose success must not rest on old news of the peer.
    #[inline(always)]
    pub fn engine_for_flush(&mut self) -> &mut Engine {
        if process::coarse_tick() != self.coarse_tick {
            self.progress_between_accesses();
        }
        self.engine_for_access()
    }

    #[cold]
    fn progress_between_accesses(&mut self) {
        self.accesses = ACCESSES_PER_PROGRESS;
        self.progress();
    }

    pub(crate) fn engine_ref(&self) -> &Engine {
        &self.engine
    }

    /// The engine's counters.
    pub fn counters(&self) -> &Arc<Counters> {
        &self.counters
    }

    /// The domain that the endpoint belongs to.
    pub fn domain(&self) -> &Domain {
        &self.domain
    }

    /// Where a local peer's region is mapped, with the mapping, which keeps it there whatever becomes of the
    /// peer. A forked child has no such mapping, and must not drop it.
    pub fn map(&mut self, region: &Remote) -> Option<(*mut u8, Arc<Mapping>)> {
        let start = self.engine.view(region)?;
        Some((start, each_link(&mut self.engine).mapping_at(start)?))
    }

    /// Makes progress once, without waiting. Returns whether anything happened.
    #[inline]
    pub fn progress(&mut self) -> bool {
        let mut timed_out = self.heed_coarse_clock();
        self.spins = self.spins.saturating_sub(1);
        if self.spins == 0 {
            self.spins = SPINS;
            timed_out |= self.do_chores_if_due(process::now());
        }
        self.poll() | timed_out
    }

    fn poll(&mut self) -> bool {
        self.engine.progress_outlined()
    }

    /// A caller who polls rarely would take long to count down to the real clock.
    #[inline(always)]
    fn heed_coarse_clock(&mut self) -> bool {
        let tick = process::coarse_tick();
        std::mem::replace(&mut self.coarse_tick, tick) != tick && self.do_chores_if_due(process::now())
    }

    /// Returns whether a timer ran out, which may have completed something.
    #[inline(never)]
    fn do_chores_if_due(&mut self, now: Duration) -> bool {
        if now < self.next_chores {
            return false;
        }
        self.next_chores = now + CHORES_INTERVAL;
        each_link(&mut self.engine).do_chores(now);
        self.guardian.reap(|request| self.engine.take(request) != Ok(None));
        self.engine.tick(now)
    }

    /// Waits for a request, frees it and returns its status.
    ///
    /// # Errors
    /// [`ErrorKind::UnknownRequest`].
    #[inline(always)]
    pub fn wait(&mut self, request: Request) -> Result<Status, ErrorKind> {
        loop {
            match self.engine.take(request)? {
                Some(status) => return Ok(status),
                None => self.wait_for_completion(request),
            }
        }
    }

    /// Waits until a request can be taken.
    #[inline(never)]
    pub fn wait_for_completion(&mut self, request: Request) {
        self.run(
            Awaited::Engine,
            None,
            |engine| !engine.is_pending(request),
            |driver| driver.engine.progress(),
        );
    }

    /// Makes progress until `done` holds, which must depend on the engine alone. Returns false if the time
    /// runs out first.
    pub fn wait_until(
        &mut self,
        timeout: Option<Duration>,
        mut done: impl FnMut(&mut Engine) -> bool,
    ) -> bool {
        done(&mut self.engine) || self.run_any(Awaited::Engine, timeout, &mut done)
    }

    /// Makes progress until `find` finds something.
    ///
    /// # Errors
    /// [`ErrorKind::TimedOut`], and those of `find`.
    pub fn look<T>(
        &mut self,
        timeout: Option<Duration>,
        mut find: impl FnMut(&mut Engine) -> Result<Option<T>, ErrorKind>,
    ) -> Result<T, ErrorKind> {
        let mut found = None;
        self.wait_until(timeout, |engine| {
            found = find(engine).transpose();
            found.is_some()
        });
        found.unwrap_or(Err(ErrorKind::TimedOut))
    }

    /// As [`Self::wait_until`], for a condition that may also come true in silence, such as a word that a
    /// peer has mapped. It naps where the other would sleep.
    pub fn watch_until(
        &mut self,
        timeout: Option<Duration>,
        mut done: impl FnMut(&mut Engine) -> bool,
    ) -> bool {
        done(&mut self.engine) || self.run_any(Awaited::Memory, timeout, &mut done)
    }

    #[inline(never)]
    fn run_any(
        &mut self,
        awaited: Awaited,
        timeout: Option<Duration>,
        done: &mut dyn FnMut(&mut Engine) -> bool,
    ) -> bool {
        self.run(awaited, timeout, done, Self::poll)
    }

    #[inline(always)]
    fn run(
        &mut self,
        awaited: Awaited,
        timeout: Option<Duration>,
        mut done: impl FnMut(&mut Engine) -> bool,
        progress: impl Fn(&mut Self) -> bool,
    ) -> bool {
        self.heed_coarse_clock();
        let mut wait = Wait { awaited, timeout, worked: false, since: None };
        if timeout == Some(Duration::ZERO) {
            self.spins = 0;
        }
        loop {
            let worked = progress(self);
            if done(&mut self.engine) {
                return true;
            }
            wait.worked |= worked;
            if !worked {
                // A reply is quickest if we leave the shared cache line with the peer while it writes.
                std::hint::spin_loop();
            }
            // A poll that found work may have copied for long, so it counts for more.
            self.spins = self.spins.saturating_sub(if worked { SPINS / 16 } else { 1 });
            if self.spins == 0 && !self.pause(&mut wait) {
                return done(&mut self.engine);
            }
        }
    }

    /// Looks at the clock, and backs off as far as the wait's idleness calls for. False ends the wait.
    #[inline(never)]
    fn pause(&mut self, wait: &mut Wait) -> bool {
        let now = process::now();
        let (began, last_work) = wait.since.get_or_insert((now, now));
        if std::mem::take(&mut wait.worked) {
            *last_work = now;
        }
        let (idle, left) =
            (now - *last_work, wait.timeout.map(|timeout| timeout.saturating_sub(now - *began)));
        wait.worked = self.do_chores_if_due(now);
        self.spins = self.patience.looks(idle);
        if left == Some(Duration::ZERO) {
            // A caller who only looks must still be shown what the chores have found.
            self.poll();
            return false;
        }
        if self.patience.sleeps(idle) {
            wait.worked |= self.poll();
            if !wait.worked {
                let nap = (wait.awaited == Awaited::Memory).then_some(self.patience.nap(idle));
                let limit = [left, nap, self.report_stall(idle)].into_iter().flatten().min();
                self.sleep(limit);
            }
        } else if self.patience.yields(idle) {
            self.patience.yield_now();
        }
        true
    }

    fn sleep(&mut self, limit: Option<Duration>) {
        let timeout = self.prepare_to_sleep().into_iter().chain(limit).min();
        if timeout != Some(Duration::ZERO)
            && let Err(cause) = self.poller.sleep(timeout)
        {
            self.sleep_notice.print(Error::system("sleep, so waits yield instead", &cause));
            std::thread::yield_now();
        }
        self.do_chores_if_due(process::now());
    }

    /// Asks peers to make the [descriptor](Self::as_fd) readable when they have news, and returns for how
    /// long at most the caller may sleep. Call it right after a [`Self::progress`] that returned false.
    pub fn prepare_to_sleep(&mut self) -> Option<Duration> {
        let now = process::now();
        if self.engine.tick(now) | self.poll() {
            return Some(Duration::ZERO);
        }
        let deadlines = [self.engine.next_deadline(), each_link(&mut self.engine).prepare_to_sleep(now)];
        (self.spins, self.next_chores) = (1, Duration::ZERO);
        deadlines.into_iter().flatten().min().map(|deadline| deadline.saturating_sub(now))
    }

    /// Names the limit behind a lasting stall. Returns when to look again, if it is too early to tell.
    fn report_stall(&mut self, idle: Duration) -> Option<Duration> {
        let stall = self.engine.stall().filter(|_| !self.stall_notice.is_spent())?;
        if idle < STALL_PATIENCE {
            return Some(STALL_PATIENCE - idle);
        }
        self.stall_notice.print(match stall {
            Stall::Receiving(peer) => format!(
                "stalled: messages with no receive have filled {}, so {peer:?} can send no more \
                 until some are received",
                self.domain.settings().quote(Key::UnexpectedLimit)
            ),
            Stall::Sending(peer) => {
                format!(
                    "stalled: sends wait until {peer:?} receives some of the messages that fill its \
                 DOORBELL_UNEXPECTED_LIMIT"
                )
            }
        });
        None
    }

    /// Disconnects from every peer and completes every operation. It waits, for `close_timeout` at most,
    /// until each peer has taken what was sent to it or is lost.
    ///
    /// # Errors
    /// [`ErrorKind::TimedOut`] if some peer did neither.
    pub fn close(&mut self) -> Result<(), Error> {
        self.engine.close();
        let timeout = self.domain.settings().time(Key::CloseTimeout);
        let in_time =
            self.watch_until(Some(timeout), |engine| engine.is_closed() && !links::linger(engine.link()));
        self.engine.abort();
        each_link(&mut self.engine).abort();
        self.wait_until(None, |engine| !links::have_transfers(engine.link()));
        if in_time {
            return Ok(());
        }
        let limit = self.domain.settings().quote(Key::CloseTimeout);
        Err(Error::explained(
            ErrorKind::TimedOut,
            format!("closed before every peer had taken what was sent to it ({limit})"),
        ))
    }
}

impl AsFd for Driver {
    /// A descriptor for `epoll` or `poll`. See [`Self::prepare_to_sleep`].
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        // A peer that was stopped in the middle of a copy could still write, so those buffers stay for ever.
        self.engine.abort();
        if !self.engine.lends_memory() {
            // SAFETY: it is not used again.
            unsafe { ManuallyDrop::drop(&mut self.guardian) };
        }
    }
}
