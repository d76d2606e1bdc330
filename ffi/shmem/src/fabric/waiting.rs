//! How the program's threads wait. While they are awake they move the endpoint themselves, which is quickest.

use std::sync::atomic::Ordering;
use std::time::Duration;

use doorbell::ErrorKind;
use doorbell::raw::{Patience, Request, Started, Status};
use doorbell_sys::process;

use super::{Fabric, State, fail};
use crate::call::Call;
use crate::lock;

/// What a wait has found.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Found {
    Nothing,
    /// Something else has happened, so more may come soon.
    Work,
    Goal,
}

impl Found {
    #[inline(always)]
    fn of(is_done: bool, worked: bool) -> Self {
        if is_done {
            Self::Goal
        } else if worked {
            Self::Work
        } else {
            Self::Nothing
        }
    }
}

impl Fabric {
    #[inline]
    fn patience(&self) -> &Patience {
        self.haste.get().unwrap_or(&self.patience)
    }

    /// Makes progress once, unless another thread is at it. Returns whether anything happened.
    #[inline(never)]
    pub(crate) fn poll(&self) -> bool {
        self.state.try_lock().is_ok_and(|state| self.note_use(state).serve())
    }

    /// For a test that has failed, and that the program will probably repeat.
    #[inline]
    pub(crate) fn breathe(&self) {
        if !(self.is_networked.load(Ordering::Relaxed) && self.poll())
            && self.patience().yields(Duration::ZERO)
        {
            self.patience().yield_now();
        }
    }

    /// Returns once `done` holds, which depends on memory that other PEs write.
    #[inline(always)]
    pub(crate) fn watch(&self, mut done: impl FnMut() -> bool) {
        let is_networked = self.is_networked.load(Ordering::Relaxed);
        if !done() {
            self.wait(|is_awake| {
                let worked = is_networked && is_awake && self.poll();
                Found::of(done(), worked)
            });
        }
    }

    /// Returns once `done` holds, which depends on the endpoint.
    #[inline(always)]
    pub(super) fn serve_until(&self, mut done: impl FnMut(&mut State) -> bool) {
        self.wait(|is_awake| {
            let mut state = if is_awake { self.engage() } else { self.glance() };
            let worked = if is_awake { state.serve() } else { state.reap() };
            Found::of(done(&mut state), worked)
        });
    }

    /// Waits for an operation on a PE, which must succeed. Unless it was over at once, returns its status.
    #[inline]
    pub(super) fn finish<T>(
        &self,
        call: Call,
        pe: u32,
        started: Result<Started<T>, ErrorKind>,
    ) -> Option<Status> {
        let Started::Pending(request) = started.unwrap_or_else(|cause| fail(call, pe, cause)) else {
            return None;
        };
        let status = self.take(call, pe, request);
        status.outcome.result().map_or_else(|cause| fail(call, pe, cause), |()| Some(status))
    }

    /// Polls for a request while the lock is held anyway, for as long as a neighbour's answer may take.
    #[inline]
    pub(super) fn take_soon(&self, state: &mut State, request: Request) -> Option<Status> {
        if self.is_networked.load(Ordering::Relaxed) {
            return None;
        }
        let engine = state.driver().engine();
        for _ in 0..self.patience().looks(Duration::ZERO) {
            if engine.progress() && !engine.is_pending(request) {
                return engine.take(request).ok()?;
            }
            std::hint::spin_loop();
        }
        None
    }

    /// Waits for a request, however it ends.
    pub(super) fn take(&self, call: Call, pe: u32, request: Request) -> Status {
        let mut taken = None;
        self.serve_until(|state| {
            taken = state.driver().engine().take(request).transpose();
            taken.is_some()
        });
        taken.unwrap_or(Err(ErrorKind::UnknownRequest)).unwrap_or_else(|cause| fail(call, pe, cause))
    }

    /// Spins, yields and naps. `look` is told whether it is awake, or leaves the endpoint to the progress thread.
    #[inline(always)]
    fn wait(&self, mut look: impl FnMut(bool) -> Found) {
        let (patience, mut idle, mut idle_since) = (self.patience(), Duration::ZERO, None);
        loop {
            let is_awake = !patience.sleeps(idle) || idle_since.is_none();
            for _ in 0..if is_awake { patience.looks(idle) } else { 1 } {
                match look(is_awake) {
                    Found::Goal => return,
                    Found::Work => idle_since = None,
                    Found::Nothing => std::hint::spin_loop(),
                }
            }
            idle = self.back_off(&mut idle_since);
        }
    }

    /// Returns how long the wait has been idle.
    #[inline(never)]
    fn back_off(&self, idle_since: &mut Option<Duration>) -> Duration {
        let (patience, now) = (self.patience(), process::now());
        let idle = now - *idle_since.get_or_insert(now);
        if patience.sleeps(idle) {
            let napped = self.news.1.wait_timeout(lock(&self.news.0), patience.nap(idle));
            if napped.is_ok_and(|(_, result)| !result.timed_out()) {
                *idle_since = None;
                return Duration::ZERO;
            }
        } else if patience.yields(idle) {
            patience.yield_now();
        }
        idle
    }
}
