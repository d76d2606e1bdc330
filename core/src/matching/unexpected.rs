//! Messages that wait for a receive.

use super::{Key, Mask, Match};
use crate::chains::Chains;
use crate::table::{Id, Linked, List, Table};
use crate::{Error, Memory};

/// Enough for MPI: the source and the tag each given or not. A further mask searches the list.
const CLASSES: usize = 4;

/// A slot that can wait in [`Unexpected`].
pub(crate) trait Stored: Linked + Sized {
    fn key(&self) -> Key;
}

/// The oldest messages, up to and including `last`, hashed under one mask.
struct Class<'m, M> {
    mask: Mask,
    last: Id<M>,
    members: u32,
    index: Chains<'m, M>,
}

impl<M: Stored> Class<'_, M> {
    /// `id` is a member.
    #[inline(always)]
    fn remove(&mut self, messages: &mut Table<M>, id: Id<M>) {
        self.index.remove(id);
        self.members -= 1;
        if self.last == id {
            self.last = messages[id].links().prev;
        }
    }

    /// Indexes messages from `next` on until one `fits`.
    fn extend(
        &mut self,
        messages: &mut Table<M>,
        mut next: Id<M>,
        fits: impl Fn(&M) -> bool,
    ) -> Option<Id<M>> {
        /// Buckets are reserved for this many messages at a time.
        const BATCH: u32 = 64;
        let (mut messages, mask) = (messages.reborrow(), self.mask);
        while next != Id::NONE && !fits(&messages[next]) {
            self.index.reserve(self.members + BATCH);
            let (mut index, mut count) = (self.index.reborrow(), 0);
            self.last = loop {
                let id = next;
                index.insert(id, mask.hash(messages[id].key()));
                (count, next) = (count + 1, messages[id].links().next);
                if next == Id::NONE || count == BATCH || fits(&messages[next]) {
                    break id;
                }
            };
            self.members += count;
        }
        next.get()
    }
}

/// Messages in order of arrival, with an index for each mask that has had to search them.
pub(crate) struct Unexpected<'m, M> {
    arrivals: List<M>,
    /// How many classes, from the first on, may have members.
    in_use: usize,
    classes: [Class<'m, M>; CLASSES],
}

impl<'m, M: Stored> Unexpected<'m, M> {
    pub(crate) const fn size(capacity: u32) -> usize {
        Chains::<M>::size(capacity).saturating_mul(CLASSES)
    }

    pub(crate) fn new(memory: &mut Memory<'m>, capacity: u32) -> Result<Self, Error> {
        let mut class = || {
            Ok(Class {
                mask: Mask::default(),
                last: Id::NONE,
                members: 0,
                index: Chains::new(memory, capacity)?,
            })
        };
        Ok(Self { arrivals: List::EMPTY, in_use: 0, classes: [class()?, class()?, class()?, class()?] })
    }

    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        self.arrivals.is_empty()
    }

    #[inline(always)]
    pub(crate) fn push(&mut self, messages: &mut Table<M>, id: Id<M>) {
        self.arrivals.push(messages, id);
    }

    /// Takes the oldest message that `pattern` accepts, if it `suits` and finding it needs no call: it is
    /// the first of all, or is in the only index. `None` says nothing of whether there is one.
    #[inline(always)]
    pub(crate) fn take_quickly(
        &mut self,
        messages: &mut Table<M>,
        pattern: &Match,
        suits: impl Fn(&M) -> bool,
    ) -> Option<Id<M>> {
        let (mut messages, [class, ..]) = (messages.reborrow(), &mut self.classes);
        let id = match self.in_use {
            0 => self
                .arrivals
                .first()
                .filter(|&id| pattern.accepts(messages[id].key()) && suits(&messages[id]))?,
            1 if class.mask == pattern.mask() => {
                let id = class
                    .index
                    .find(class.mask.hash(pattern.key()), |id| pattern.accepts(messages[id].key()));
                let id = id.filter(|&id| suits(&messages[id]))?;
                class.remove(&mut messages, id);
                if class.members == 0 {
                    self.in_use = 0;
                }
                id
            }
            _ => return None,
        };
        self.arrivals.remove(&mut messages, id);
        Some(id)
    }

    /// The oldest message that `pattern` accepts and that is `wanted`. It stays until [`Self::remove`].
    pub(crate) fn find(
        &mut self,
        messages: &mut Table<M>,
        pattern: &Match,
        wanted: impl Fn(&M) -> bool,
    ) -> Option<Id<M>> {
        let (pattern, mut next) = (*pattern, self.arrivals.first()?);
        let fits = |message: &M| pattern.accepts(message.key()) && wanted(message);
        if fits(&messages[next]) {
            return Some(next);
        }
        let Some(class) = self.class_for(pattern.mask()) else {
            while !fits(&messages[next]) {
                next = messages[next].links().next.get()?;
            }
            return Some(next);
        };
        if let Some(last) = class.last.get() {
            if let Some(found) = class.index.find(class.mask.hash(pattern.key()), |id| fits(&messages[id])) {
                return Some(found);
            }
            next = messages[last].links().next;
        }
        class.extend(messages, next, fits)
    }

    pub(crate) fn remove(&mut self, messages: &mut Table<M>, id: Id<M>) {
        for class in self.classes.iter_mut().take(self.in_use).filter(|class| class.index.contains(id)) {
            class.remove(messages, id);
        }
        self.in_use = self.classes.iter().rposition(|class| class.members != 0).map_or(0, |last| last + 1);
        self.arrivals.remove(messages, id);
    }

    fn class_for(&mut self, mask: Mask) -> Option<&mut Class<'m, M>> {
        let known = self.classes.iter().position(|class| class.members != 0 && class.mask == mask);
        let number = known.or_else(|| self.classes.iter().position(|class| class.members == 0))?;
        self.in_use = self.in_use.max(number + 1);
        self.classes[number].mask = mask;
        Some(&mut self.classes[number])
    }
}
