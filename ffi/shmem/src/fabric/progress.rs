//! The thread that moves the endpoint while the program computes.
//!
//! It usually shares a CPU with the program. So while the program uses the endpoint itself, the thread only
//! naps, and no packet wakes it. Once a whole nap has passed with no use, it sleeps until a peer has news. The next
//! use wakes it, since polling undoes the arrangement with the peers. Hence work that the program leaves behind
//! waits for one nap at most.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, MutexGuard};
use std::time::Duration;

use doorbell_sys::{Poller, process};

use super::{Fabric, GRACE, State, explain};
use crate::ending;

const SHORTEST_NAP: Duration = Duration::from_micros(50);
const LONGEST_NAP: Duration = Duration::from_micros(800);

/// After a nap with so many uses, the next is longer.
const BUSY: u32 = 8;

/// The poller's tokens.
const ENDPOINT: u64 = 0;
const ALARM: u64 = 1;
const LIFELINE: u64 = 2;

enum Next {
    Work,
    Nap { is_busy: bool },
    Sleep(Option<Duration>),
    Stop,
}

impl Fabric {
    pub(super) fn start_thread(self: &Arc<Self>) -> io::Result<()> {
        let (poller, fabric, mut state) = (Poller::new()?, self.clone(), self.glance());
        poller.add(state.driver().as_fd(), ENDPOINT)?;
        poller.add(&self.alarm, ALARM)?;
        let lifeline = ending::with_launcher(|launcher| launcher.lifeline()).map_err(io::Error::other)?;
        lifeline.iter().try_for_each(|lifeline| poller.add(lifeline, LIFELINE))?;
        let builder = std::thread::Builder::new().name("doorbell".into());
        let thread = process::without_signals(|| builder.spawn(move || fabric.run(&poller, lifeline)))?;
        self.thread.get_or_init(|| thread.thread().clone());
        state.thread = Some(thread);
        Ok(())
    }

    pub(super) fn stop_thread(&self) {
        let thread = self.engage().thread.take();
        self.end_nap();
        thread.map(std::thread::JoinHandle::join);
    }

    pub(super) fn end_nap(&self) {
        self.thread.get().into_iter().for_each(std::thread::Thread::unpark);
    }

    #[inline]
    pub(super) fn note_use<'a>(&self, mut state: MutexGuard<'a, State>) -> MutexGuard<'a, State> {
        state.uses = state.uses.saturating_add(1);
        if state.is_asleep {
            state.is_asleep = false;
            self.alarm.ring();
        }
        state
    }

    fn run(&self, poller: &Poller, _lifeline: Option<OwnedFd>) {
        let mut nap = SHORTEST_NAP;
        loop {
            match self.state.try_lock().map_or(Next::Nap { is_busy: true }, |mut state| state.take_turn()) {
                Next::Work => {
                    self.news.1.notify_all();
                    continue;
                }
                Next::Nap { is_busy } => {
                    nap = if is_busy { LONGEST_NAP.min(2 * nap) } else { SHORTEST_NAP };
                    std::thread::park_timeout(nap);
                }
                Next::Sleep(timeout) => {
                    nap = SHORTEST_NAP;
                    poller.sleep(timeout).unwrap_or_else(|_| std::thread::park_timeout(LONGEST_NAP));
                }
                Next::Stop => return,
            }
            for token in poller.ready() {
                match token {
                    ALARM => self.alarm.silence(),
                    LIFELINE => ending::die("the launcher has gone"),
                    _ => {}
                }
            }
        }
    }
}

impl State {
    fn take_turn(&mut self) -> Next {
        self.is_asleep = false;
        if self.thread.is_none() {
            return Next::Stop;
        }
        self.heed_exit();
        let grace_left = self.loss.map(|(pe, cause, since)| {
            let left = GRACE.checked_sub(process::now() - since);
            left.unwrap_or_else(|| ending::abort(format_args!("{}", explain(pe, cause))))
        });
        if self.serve() {
            return Next::Work;
        } else if self.uses != 0 {
            return Next::Nap { is_busy: std::mem::take(&mut self.uses) >= BUSY };
        }
        let timeout = self.driver().prepare_to_sleep();
        if self.reap() || timeout == Some(Duration::ZERO) {
            return Next::Work;
        }
        self.is_asleep = true;
        Next::Sleep(timeout.into_iter().chain(grace_left).min())
    }
}
