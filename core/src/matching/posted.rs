//! Receives that wait for a message.

use zerocopy::FromZeros;

use super::{Key, Mask, Match};
use crate::chains::Chains;
use crate::table::{Id, Linked, Table};
use crate::{Error, Memory};

/// Class 0 has the empty mask: one chain, for the receives whose masks found no class of their own.
const CLASSES: usize = 8;

/// A slot that can wait in [`Posted`].
pub(crate) trait Receive: Linked + Sized {
    fn pattern(&self) -> &Match;
}

#[derive(Clone, Copy, Default)]
struct Class {
    mask: Mask,
    members: u32,
}

/// An indexed receive's turn and class, as `turn * CLASSES + class`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, FromZeros)]
struct Rank(u64);

/// The older receives are in a hash index and the newer, *fresh* ones in a plain queue.
///
/// The fresh queue is singly linked from the sentinel slot.
pub(crate) struct Posted<'m, R> {
    last_fresh: Id<R>,
    /// A bit for each class that has members.
    active: u32,
    classes: [Class; CLASSES],
    index: Chains<'m, R>,
    ranks: Table<'m, Rank, R>,
    turn: u64,
}

impl<'m, R: Receive> Posted<'m, R> {
    pub(crate) const fn size(capacity: u32) -> usize {
        Chains::<R>::size(capacity) + Table::<Rank>::size(capacity)
    }

    pub(crate) fn new(memory: &mut Memory<'m>, capacity: u32) -> Result<Self, Error> {
        let (index, ranks) = (Chains::new(memory, capacity)?, Table::new(memory, capacity)?);
        Ok(Self { last_fresh: Id::NONE, active: 0, classes: Default::default(), index, ranks, turn: 0 })
    }

    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        self.last_fresh.index() | self.active == 0
    }

    #[inline(always)]
    pub(crate) fn push(&mut self, receives: &mut Table<R>, id: Id<R>) {
        receives[id].links().next = Id::NONE;
        receives[core::mem::replace(&mut self.last_fresh, id)].links().next = id;
    }

    /// The oldest receive, if none is indexed. [`Self::pop_fresh`] removes it.
    #[inline(always)]
    pub(crate) fn head(&self, receives: &mut Table<R>) -> Option<Id<R>> {
        if self.active == 0 { receives[Id::NONE].links().next.get() } else { None }
    }

    /// Removes `head`, the oldest fresh receive.
    #[inline(always)]
    pub(crate) fn pop_fresh(&mut self, receives: &mut Table<R>, head: Id<R>) {
        let next = receives[head].links().next;
        receives[Id::NONE].links().next = next;
        if next == Id::NONE {
            self.last_fresh = Id::NONE;
        }
    }

    /// The oldest receive that accepts `key`. It stays queued until [`Self::remove`].
    #[inline(always)]
    pub(crate) fn find(&mut self, receives: &mut Table<R>, key: Key) -> Option<Id<R>> {
        let mut oldest: Option<Id<R>> = None;
        let mut classes = self.active;
        while classes != 0 {
            let hash = self.classes[classes.trailing_zeros() as usize % CLASSES].mask.hash(key);
            classes &= classes - 1;
            if let Some(found) = self.index.find(hash, |id| receives[id].pattern().accepts(key))
                && oldest.is_none_or(|oldest| self.ranks[found] < self.ranks[oldest])
            {
                oldest = Some(found);
            }
        }
        if oldest.is_some() {
            return oldest;
        }
        self.index_until(receives, |_, receive| receive.pattern().accepts(key))
    }

    #[inline(always)]
    pub(crate) fn remove(&mut self, receives: &mut Table<R>, id: Id<R>) {
        if receives[Id::NONE].links().next == id || !self.index.contains(id) {
            self.index_until(receives, |fresh, _| fresh == id);
            return self.pop_fresh(receives, id);
        }
        self.index.remove(id);
        let class = self.ranks[id].0 as usize % CLASSES;
        self.classes[class].members -= 1;
        if self.classes[class].members == 0 {
            self.active &= !(1 << class);
        }
    }

    /// Moves fresh receives to the index until the one at the head is `wanted`.
    #[inline(always)]
    fn index_until(&mut self, receives: &mut Table<R>, wanted: impl Fn(Id<R>, &R) -> bool) -> Option<Id<R>> {
        loop {
            let head = receives[Id::NONE].links().next.get()?;
            if wanted(head, &receives[head]) {
                return Some(head);
            }
            self.index_head(receives, head);
        }
    }

    #[inline(never)]
    fn index_head(&mut self, receives: &mut Table<R>, head: Id<R>) {
        self.pop_fresh(receives, head);
        let pattern = receives[head].pattern();
        let class = self.class_for(pattern.mask()) % CLASSES;
        self.classes[class].members += 1;
        self.active |= 1 << class;
        self.turn += CLASSES as u64;
        self.ranks[head] = Rank(self.turn + class as u64);
        self.index.insert(head, self.classes[class].mask.hash(pattern.key()));
    }

    #[inline(always)]
    fn class_for(&mut self, mask: Mask) -> usize {
        if let Some(class) = (1..CLASSES).find(|&class| self.classes[class].mask == mask) {
            return class;
        }
        let vacant = (1..CLASSES).find(|&class| self.classes[class].members == 0);
        vacant.inspect(|&class| self.classes[class].mask = mask).unwrap_or(0)
    }
}
