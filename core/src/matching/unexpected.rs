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
    index: Chains<'m, M>,
}

/// Messages in order of arrival, with an index for each mask that has had to search them.
pub(crate) struct Unexpected<'m, M> {
    arrivals: List<M>,
    /// A bit for each class whose index has members.
    active: u32,
    classes: [Class<'m, M>; CLASSES],
}

impl<'m, M: Stored> Unexpected<'m, M> {
    pub(crate) const fn size(capacity: u32) -> usize {
        Chains::<M>::size(capacity).saturating_mul(CLASSES)
    }

    pub(crate) fn new(memory: &mut Memory<'m>, capacity: u32) -> Result<Self, Error> {
        let mut class =
            || Ok(Class { mask: Mask::default(), last: Id::NONE, index: Chains::new(memory, capacity)? });
        Ok(Self { arrivals: List::EMPTY, active: 0, classes: [class()?, class()?, class()?, class()?] })
    }

    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        self.arrivals.is_empty()
    }

    #[inline(always)]
    pub(crate) fn push(&mut self, messages: &mut Table<M>, id: Id<M>) {
        self.arrivals.push(messages, id);
    }

    /// The oldest message that `pattern` accepts and that is `wanted`. It stays until [`Self::remove`].
    #[inline(always)]
    pub(crate) fn find(
        &mut self,
        messages: &mut Table<M>,
        pattern: &Match,
        wanted: impl Fn(&M) -> bool,
    ) -> Option<Id<M>> {
        let fits = |message: &M| pattern.accepts(message.key()) && wanted(message);
        let mut next = self.arrivals.first()?;
        if fits(&messages[next]) {
            return Some(next);
        }
        let mask = pattern.mask();
        let Some(number) = self.class_for(mask) else {
            while !fits(&messages[next]) {
                next = messages[next].links().next.get()?;
            }
            return Some(next);
        };
        let class = &mut self.classes[number];
        if let Some(last) = class.last.get() {
            if let Some(found) = class.index.find(mask.hash(pattern.key()), |id| fits(&messages[id])) {
                return Some(found);
            }
            next = messages[last].links().next.get()?;
        }
        self.active |= 1 << number;
        while !fits(&messages[next]) {
            class.index.insert(next, mask.hash(messages[next].key()));
            class.last = next;
            next = messages[next].links().next.get()?;
        }
        Some(next)
    }

    #[inline(always)]
    pub(crate) fn remove(&mut self, messages: &mut Table<M>, id: Id<M>) {
        let mut classes = self.active;
        while classes != 0 {
            let number = classes.trailing_zeros();
            classes &= classes - 1;
            let class = &mut self.classes[number as usize % CLASSES];
            if class.index.contains(id) {
                class.index.remove(id);
                if class.last == id {
                    class.last = messages[id].links().prev;
                }
                if class.index.is_empty() {
                    self.active &= !(1 << number);
                }
            }
        }
        self.arrivals.remove(messages, id);
    }

    #[inline(always)]
    fn class_for(&mut self, mask: Mask) -> Option<usize> {
        self.classes.iter().position(|class| class.mask == mask).or_else(|| {
            let vacant = self.classes.iter().position(|class| class.index.is_empty())?;
            self.classes[vacant].mask = mask;
            Some(vacant)
        })
    }
}
