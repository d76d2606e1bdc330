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

impl Rank {
    fn class(self) -> usize {
        self.0 as usize % CLASSES
    }
}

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

/// What a run of messages can match without a call: see [`Posted::quickly`].
pub(crate) enum Quick<'a, R> {
    /// No receive is posted.
    Empty,
    /// None is indexed. This is the oldest, and the others follow through their `next` links.
    Fresh(Id<R>),
    /// All that are indexed have one mask.
    Indexed(SoleClass<'a, R>),
    /// They have several.
    No,
}

/// The index, while all its receives are of one class.
pub(crate) struct SoleClass<'a, R> {
    index: Chains<'a, R>,
    class: Class,
}

impl<R: Receive> SoleClass<'_, R> {
    /// Takes the oldest receive that accepts `key`, if it is indexed and `suits`.
    #[inline(always)]
    pub(crate) fn take(
        &mut self,
        receives: &Table<R>,
        key: Key,
        suits: impl Fn(&R) -> bool,
    ) -> Option<Id<R>> {
        let id = self.find(receives, key)?;
        suits(&receives[id]).then(|| {
            self.index.remove(id);
            self.class.members -= 1;
            id
        })
    }

    #[inline(always)]
    pub(crate) fn has_receive_for(&mut self, receives: &Table<R>, key: Key) -> bool {
        self.find(receives, key).is_some()
    }

    #[inline(always)]
    fn find(&mut self, receives: &Table<R>, key: Key) -> Option<Id<R>> {
        self.index.find(self.class.mask.hash(key), |id| receives[id].pattern().accepts(key))
    }

    /// How many receives are left in it, for [`Posted::end_run`].
    #[inline(always)]
    pub(crate) fn members(&self) -> u32 {
        self.class.members
    }
}

impl<'m, R: Receive> Posted<'m, R> {
    pub(crate) const fn size(capacity: u32) -> usize {
        Chains::<R>::size(capacity).saturating_add(Table::<Rank>::size(capacity))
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
    pub(crate) fn has_fresh(&self) -> bool {
        self.last_fresh != Id::NONE
    }

    #[inline(always)]
    pub(crate) fn push(&mut self, receives: &mut Table<R>, id: Id<R>) {
        let mut receives = receives.reborrow();
        receives[id].links().next = Id::NONE;
        receives[core::mem::replace(&mut self.last_fresh, id)].links().next = id;
    }

    /// The shape of the queue, for a loop that takes many receives and keeps its state in registers. It
    /// ends with [`Self::skip_fresh`] or [`Self::end_run`].
    #[inline(always)]
    pub(crate) fn quickly(&mut self, receives: &mut Table<R>) -> Quick<'_, R> {
        match self.active {
            0 => receives[Id::NONE].links().next.get().map_or(Quick::Empty, Quick::Fresh),
            active if active.is_power_of_two() => Quick::Indexed(SoleClass {
                class: self.classes[self.sole_class()],
                index: self.index.reborrow(),
            }),
            _ => Quick::No,
        }
    }

    #[inline(always)]
    fn sole_class(&self) -> usize {
        self.active.trailing_zeros() as usize % CLASSES
    }

    /// Records what a [`SoleClass`] has left.
    #[inline(always)]
    pub(crate) fn end_run(&mut self, members: u32) {
        self.set_members(self.sole_class(), members);
    }

    #[inline(always)]
    fn set_members(&mut self, class: usize, members: u32) {
        self.classes[class].members = members;
        self.active = self.active & !(1 << class) | u32::from(members != 0) << class;
    }

    /// Removes the fresh receives before `next`, or all of them if that is none.
    #[inline(always)]
    pub(crate) fn skip_fresh(&mut self, receives: &mut Table<R>, next: Id<R>) {
        receives[Id::NONE].links().next = next;
        if next == Id::NONE {
            self.last_fresh = Id::NONE;
        }
    }

    /// The oldest receive that accepts `key`. It stays queued until [`Self::remove`].
    #[inline(always)]
    pub(crate) fn find(&mut self, receives: &mut Table<R>, key: Key) -> Option<Id<R>> {
        if self.active != 0
            && let Some(indexed) = self.find_indexed(receives, key)
        {
            return Some(indexed);
        }
        let head = receives[Id::NONE].links().next.get()?;
        if receives[head].pattern().accepts(key) { Some(head) } else { self.find_fresh(receives, key) }
    }

    #[inline(never)]
    fn find_indexed(&mut self, receives: &Table<R>, key: Key) -> Option<Id<R>> {
        let (mut oldest, mut classes) = (None, self.active);
        while classes != 0 {
            let hash = self.classes[classes.trailing_zeros() as usize % CLASSES].mask.hash(key);
            classes &= classes - 1;
            // A bucket is in order of posting, so whichever class its first fit is of, none there is older.
            if let Some(found) = self.index.find(hash, |id| receives[id].pattern().accepts(key))
                && oldest.is_none_or(|oldest| self.ranks[found] < self.ranks[oldest])
            {
                oldest = Some(found);
            }
        }
        oldest
    }

    #[inline(never)]
    fn find_fresh(&mut self, receives: &mut Table<R>, key: Key) -> Option<Id<R>> {
        self.index_until(receives, |_, receive| receive.pattern().accepts(key))
    }

    #[inline(always)]
    pub(crate) fn remove(&mut self, receives: &mut Table<R>, id: Id<R>) {
        if receives[Id::NONE].links().next != id {
            if self.index.contains(id) {
                self.index.remove(id);
                let class = self.ranks[id].class();
                return self.set_members(class, self.classes[class].members - 1);
            }
            self.bring_to_head(receives, id);
        }
        let next = receives[id].links().next;
        self.skip_fresh(receives, next);
    }

    #[cold]
    fn bring_to_head(&mut self, receives: &mut Table<R>, id: Id<R>) {
        self.index_until(receives, |fresh, _| fresh == id);
    }

    /// Moves fresh receives to the index until the one at the head is `wanted`.
    #[inline(always)]
    fn index_until(&mut self, receives: &mut Table<R>, wanted: impl Fn(Id<R>, &R) -> bool) -> Option<Id<R>> {
        /// Buckets are reserved for this many receives at a time.
        const BATCH: u32 = 64;
        let (mut receives, mut indexed) =
            (receives.reborrow(), self.classes.iter().map(|class| class.members).sum::<u32>());
        let mut head = receives[Id::NONE].links().next;
        while head != Id::NONE && !wanted(head, &receives[head]) {
            let mask = receives[head].pattern().mask();
            let class = self.class_for(mask) % CLASSES;
            self.index.reserve(indexed + BATCH);
            let (mut index, mut ranks, mut count) = (self.index.reborrow(), self.ranks.reborrow(), 0);
            let (hashed, first_rank) = (self.classes[class].mask, self.turn + class as u64);
            loop {
                index.insert(head, hashed.hash(receives[head].pattern().key()));
                ranks[head] = Rank(first_rank + u64::from(count) * CLASSES as u64);
                (count, head) = (count + 1, receives[head].links().next);
                if head == Id::NONE
                    || count == BATCH
                    || receives[head].pattern().mask() != mask
                    || wanted(head, &receives[head])
                {
                    break;
                }
            }
            (indexed, self.turn) = (indexed + count, self.turn + u64::from(count) * CLASSES as u64);
            self.set_members(class, self.classes[class].members + count);
        }
        self.skip_fresh(&mut receives, head);
        head.get()
    }

    fn class_for(&mut self, mask: Mask) -> usize {
        if let Some(class) = (1..CLASSES).find(|&class| self.classes[class].mask == mask) {
            return class;
        }
        let vacant = (1..CLASSES).find(|&class| self.classes[class].members == 0);
        vacant.inspect(|&class| self.classes[class].mask = mask).unwrap_or(0)
    }
}
