//! The buffers of requests that were dropped unfinished.
//!
//! A request cannot reach its endpoint, which may be in another thread. So it leaves its buffer in a mailbox
//! of the process, where the endpoint collects it, to drop it when the operation ends.

use std::collections::{BTreeMap, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicPtr, AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use doorbell_core::Request;

type Orphan = (Request, Box<dyn Send>);

struct Mailboxes {
    process: u32,
    /// How many orphans wait, so that endpoints need no lock to learn that none does.
    waiting: AtomicUsize,
    /// By the id of each endpoint that may still touch a buffer.
    by_endpoint: Mutex<BTreeMap<u64, Vec<Orphan>>>,
}

impl Mailboxes {
    /// A forked child makes its own, since a thread that it lacks may hold the lock of its parent's.
    fn of_this_process() -> &'static Self {
        static CURRENT: AtomicPtr<Mailboxes> = AtomicPtr::new(std::ptr::null_mut());
        loop {
            let (current, process) = (CURRENT.load(Ordering::Acquire), std::process::id());
            // SAFETY: the pointer is null or a leaked box.
            if let Some(ours) = unsafe { current.as_ref() }.filter(|mailboxes| mailboxes.process == process) {
                return ours;
            }
            let new = Box::leak(Box::new(Self {
                process,
                waiting: AtomicUsize::new(0),
                by_endpoint: Mutex::default(),
            }));
            _ = CURRENT.compare_exchange(current, new, Ordering::Release, Ordering::Relaxed);
        }
    }

    fn lock(&self) -> MutexGuard<'_, BTreeMap<u64, Vec<Orphan>>> {
        self.by_endpoint.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Hands a buffer to its endpoint, or drops it if that has gone.
pub(crate) fn leave(endpoint: u64, request: Request, buffer: Box<dyn Send>) {
    let mailboxes = Mailboxes::of_this_process();
    if let Some(mailbox) = mailboxes.lock().get_mut(&endpoint) {
        mailbox.push((request, buffer));
        mailboxes.waiting.fetch_add(1, Ordering::Relaxed);
    }
}

/// An endpoint's orphans. Drop it only when the endpoint touches no buffer any more.
pub(crate) struct Guardian {
    endpoint: u64,
    mailboxes: &'static Mailboxes,
    collected: VecDeque<Orphan>,
}

impl Guardian {
    pub(crate) fn new(endpoint: u64) -> Self {
        let mailboxes = Mailboxes::of_this_process();
        mailboxes.lock().insert(endpoint, Vec::new());
        Self { endpoint, mailboxes, collected: VecDeque::new() }
    }

    /// Drops the buffers of some of the orphans that are `finished`.
    pub(crate) fn reap(&mut self, mut finished: impl FnMut(Request) -> bool) {
        /// However many never finish, a call looks at no more than this.
        const BATCH: usize = 256;
        if self.mailboxes.waiting.load(Ordering::Relaxed) != 0 {
            let mail = self.mailboxes.lock().get_mut(&self.endpoint).map(std::mem::take);
            self.collect(mail);
        }
        for _ in 0..BATCH.min(self.collected.len()) {
            match self.collected.pop_front() {
                Some(orphan) if finished(orphan.0) => release(orphan),
                unfinished => self.collected.extend(unfinished),
            }
        }
    }

    fn collect(&mut self, mail: Option<Vec<Orphan>>) {
        let mail = mail.unwrap_or_default();
        self.mailboxes.waiting.fetch_sub(mail.len(), Ordering::Relaxed);
        self.collected.extend(mail);
    }
}

impl Drop for Guardian {
    fn drop(&mut self) {
        let mail = self.mailboxes.lock().remove(&self.endpoint);
        self.collect(mail);
        self.collected.drain(..).for_each(release);
    }
}

/// A buffer's destructor must not unwind through a blocking call that has lent out a borrowed one. Nor must
/// that of its panic's payload.
fn release(orphan: Orphan) {
    std::mem::forget(catch_unwind(AssertUnwindSafe(|| drop(orphan))));
}
