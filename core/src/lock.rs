//! A fair lock among parties that reach each other's memory by atomics: the queue of Mellor-Crummey and Scott.
//!
//! One word, the *tail*, names the last party in the queue. Each party has a *node*, the only word that it
//! waits on. Its successor writes its own name there, and its predecessor grants the lock there. All words
//! are zero while the lock is free. A party that stalls in the queue holds up those behind it.

use crate::sync::{AtomicU32, Edge, Relaxed};
use crate::{Atomic, AtomicOp};

/// The most parties.
pub const MAX_PARTIES: u32 = SUCCESSOR;

/// In a node: the successor's number plus one.
const SUCCESSOR: u32 = (1 << 30) - 1;
const GRANTED: u32 = 1 << 30;
/// The node's owner holds the lock or is in the queue.
const QUEUED: u32 = 1 << 31;

/// One of a lock's words.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Word {
    /// The tail.
    Tail,
    /// The node of the party with this number.
    Node(u32),
}

/// One party's access to one lock.
pub trait Lock {
    /// The party's number, below [`MAX_PARTIES`].
    fn party(&self) -> u32;

    /// Its own node.
    fn node(&self) -> &AtomicU32;

    /// Carries out an atomic that acquires and releases, and returns the word's old value.
    fn fetch(&self, word: Word, atomic: Atomic) -> u32;

    /// As [`Self::fetch`], but it may return as soon as the atomic is sure to happen.
    fn update(&self, word: Word, atomic: Atomic);

    /// Returns once `done` holds.
    fn wait(&self, done: impl FnMut() -> bool);

    /// Whether this party holds the lock or waits for it.
    fn is_queued(&self) -> bool {
        self.node().load(Relaxed) & QUEUED != 0
    }

    /// Takes the lock after all who asked before. The party must not be [queued](Self::is_queued).
    fn acquire(&self) {
        let name = self.party() + 1;
        self.node().store(QUEUED, Relaxed);
        if let Some(predecessor) = self.fetch(Word::Tail, Atomic::u32(AtomicOp::Swap, name)).checked_sub(1) {
            self.update(Word::Node(predecessor), Atomic::u32(AtomicOp::Or, name));
            self.wait(|| self.node().load(Edge::LockGranted.acquire()) & GRANTED != 0);
        }
    }

    /// Takes the lock if it is free. The party must not be [queued](Self::is_queued).
    fn try_acquire(&self) -> bool {
        self.node().store(QUEUED, Relaxed);
        let is_ours = self.fetch(Word::Tail, Atomic::u32(AtomicOp::CompareSwap, self.party() + 1)) == 0;
        if !is_ours {
            self.node().store(0, Relaxed);
        }
        is_ours
    }

    /// Hands the lock, which this party holds, to the next.
    fn release(&self) {
        let successor = || (self.node().load(Edge::LockRequested.acquire()) & SUCCESSOR).checked_sub(1);
        let name = self.party() + 1;
        let leave = Atomic::u32(AtomicOp::CompareSwap, 0).expecting(name.into());
        if successor().is_none() && self.fetch(Word::Tail, leave) != name {
            self.wait(|| successor().is_some());
        }
        let next = successor();
        self.node().store(0, Relaxed);
        if let Some(next) = next {
            self.update(Word::Node(next), Atomic::u32(AtomicOp::Or, GRANTED));
        }
    }
}
