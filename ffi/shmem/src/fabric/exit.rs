//! `shmem_global_exit`: every PE flushes its output before any exits, since a launcher kills the rest after one.
//!
//! The caller tells PE 0. The notice goes down a binomial tree, acknowledgements come up, and a last word goes
//! down. The progress thread takes part, and holds the endpoint until the process ends.

use std::ptr::null_mut;

use doorbell::raw::{Buffer, Started};
use doorbell::{ErrorKind, Label, Match, Until};

use super::{Fabric, State};
use crate::ending::{self, EXIT_PATIENCE};

const EMPTY: Buffer = Buffer::contiguous(null_mut(), 0);

/// No group has it.
const TAG: u64 = u64::MAX >> 1;

fn notice(status: i32) -> Label {
    Label::untagged().with_data(status as u64)
}

impl Fabric {
    /// Returns whether the notice is on its way.
    pub(crate) fn announce_exit(&self, status: i32) -> bool {
        // SAFETY: the buffer is empty.
        let is_sent = self
            .engage()
            .start(0, |engine, peer| unsafe { engine.send(peer, notice(status), EMPTY) })
            .is_ok();
        self.end_nap();
        is_sent
    }
}

impl State {
    /// A posted receive for the notice would stand in the way of every collective's.
    pub(super) fn heed_exit(&mut self) {
        if let Ok(Some(notice)) = self.driver().engine().probe(Match::untagged()) {
            self.join_exit(notice.data.unwrap_or(1) as i32);
        }
    }

    fn join_exit(&mut self, status: i32) -> ! {
        let (me, size) = (self.me, self.routes.len() as u32);
        let children =
            (0..me.trailing_zeros().min(31)).map(|power| me + (1 << power)).take_while(|&pe| pe < size);
        let mut agree = || {
            children.clone().try_for_each(|child| self.tell(child, notice(status)))?;
            ending::wait_for_handlers();
            ending::flush_output();
            children.clone().try_for_each(|child| self.hear(child))?;
            if let Some(parent) = me.checked_sub(1).map(|before| me & before) {
                self.tell(parent, Label::tag(TAG))?;
                self.hear(parent)?;
            }
            Ok::<_, ErrorKind>(())
        };
        if agree().is_err() {
            ending::end_job(status);
        }
        // A child may be gone before it has acknowledged this.
        children.for_each(|child| _ = self.tell(child, Label::tag(TAG).until(Until::Delivered)));
        ending::exit_in_concert(status)
    }

    fn tell(&mut self, pe: u32, label: Label) -> Result<(), ErrorKind> {
        // SAFETY: the buffer is empty.
        let started = self.start(pe, |engine, peer| unsafe { engine.send(peer, label, EMPTY) });
        self.see_through(started?)
    }

    fn hear(&mut self, pe: u32) -> Result<(), ErrorKind> {
        // SAFETY: the buffer is empty.
        let started =
            self.start(pe, |engine, peer| unsafe { engine.receive(Match::tag(TAG).from(peer), EMPTY) });
        self.see_through(started?)
    }

    fn see_through<T>(&mut self, started: Started<T>) -> Result<(), ErrorKind> {
        let Started::Pending(request) = started else { return Ok(()) };
        self.driver().look(Some(EXIT_PATIENCE), |engine| engine.take(request))?.outcome.result()
    }
}
