//! Fixed tables, typed indices into them, and the lists and free pools threaded through them.
//!
//! Slot 0 of every table is a sentinel that is never allocated, so that zeroed memory is a set of empty
//! lists. Indexing is unchecked, under one rule: **an `Id<K>` is made only by a table keyed by `K`, and
//! all tables of one endpoint that are keyed by `K` have the same length.** A number from a caller or a
//! peer becomes an `Id` only through [`Table::check`].

#![allow(unsafe_code)]

use core::marker::PhantomData;
use core::ops::{Deref, DerefMut, Index, IndexMut};

use zerocopy::FromZeros;

use crate::{Error, Memory};

/// The index of a slot in the tables keyed by `K`.
#[derive(FromZeros)]
#[repr(transparent)]
pub(crate) struct Id<K>(u32, PhantomData<fn() -> K>);

impl<K> Id<K> {
    pub(crate) const NONE: Self = Self(0, PhantomData);

    #[inline(always)]
    pub(crate) fn index(self) -> u32 {
        self.0
    }

    #[inline(always)]
    pub(crate) fn get(self) -> Option<Self> {
        (self.0 != 0).then_some(self)
    }
}

impl<K> Clone for Id<K> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<K> Copy for Id<K> {}

impl<K> PartialEq for Id<K> {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}

impl<K> Default for Id<K> {
    fn default() -> Self {
        Self::NONE
    }
}

/// One `T` for each `Id<K>`.
pub(crate) struct Table<'m, T, K = T>(&'m mut [T], PhantomData<fn() -> K>);

impl<'m, T: FromZeros, K> Table<'m, T, K> {
    pub(crate) const fn size(capacity: u32) -> usize {
        Memory::size_of::<T>(capacity as usize + 1)
    }

    pub(crate) fn new(memory: &mut Memory<'m>, capacity: u32) -> Result<Self, Error> {
        Ok(Self(memory.take(capacity as usize + 1)?, PhantomData))
    }
}

impl<T, K> Table<'_, T, K> {
    pub(crate) fn capacity(&self) -> u32 {
        self.0.len() as u32 - 1
    }

    /// The id with this index, which may be the sentinel's.
    #[inline(always)]
    pub(crate) fn check(&self, index: u32) -> Option<Id<K>> {
        ((index as usize) < self.0.len()).then_some(Id(index, PhantomData))
    }

    /// The same table by value, so that a loop need not load its address again after each write.
    #[inline(always)]
    pub(crate) fn reborrow(&mut self) -> Table<'_, T, K> {
        Table(self.0, PhantomData)
    }

    /// The address of a slot, valid for all the slots after it too.
    pub(crate) fn slots_from(&mut self, id: Id<K>) -> *mut T {
        self.0.as_mut_ptr().wrapping_add(id.0 as usize)
    }
}

impl<T, K> Index<Id<K>> for Table<'_, T, K> {
    type Output = T;

    #[inline(always)]
    fn index(&self, id: Id<K>) -> &T {
        // SAFETY: the rule at the top of this module.
        unsafe { self.0.get_unchecked(id.0 as usize) }
    }
}

impl<T, K> IndexMut<Id<K>> for Table<'_, T, K> {
    #[inline(always)]
    fn index_mut(&mut self, id: Id<K>) -> &mut T {
        // SAFETY: the rule at the top of this module.
        unsafe { self.0.get_unchecked_mut(id.0 as usize) }
    }
}

/// A slot's neighbours in the one list that it is on.
#[derive(FromZeros)]
pub(crate) struct Links<K> {
    pub(crate) prev: Id<K>,
    pub(crate) next: Id<K>,
}

/// A slot that can be on a [`List`] or free in a [`Pool`].
pub(crate) trait Linked<K = Self> {
    fn links(&mut self) -> &mut Links<K>;
}

/// A doubly linked queue of slots.
#[derive(FromZeros)]
pub(crate) struct List<K> {
    first: Id<K>,
    last: Id<K>,
}

impl<K> List<K> {
    pub(crate) const EMPTY: Self = Self { first: Id::NONE, last: Id::NONE };

    #[inline(always)]
    pub(crate) fn first(&self) -> Option<Id<K>> {
        self.first.get()
    }

    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        self.first == Id::NONE
    }

    #[inline]
    pub(crate) fn push<T: Linked<K>>(&mut self, table: &mut Table<T, K>, id: Id<K>) {
        let last = core::mem::replace(&mut self.last, id);
        *table[id].links() = Links { prev: last, next: Id::NONE };
        match last.get() {
            Some(last) => table[last].links().next = id,
            None => self.first = id,
        }
    }

    #[inline]
    pub(crate) fn remove<T: Linked<K>>(&mut self, table: &mut Table<T, K>, id: Id<K>) {
        let Links { prev, next } = *table[id].links();
        match prev.get() {
            Some(prev) => table[prev].links().next = next,
            None => self.first = next,
        }
        match next.get() {
            Some(next) => table[next].links().prev = prev,
            None => self.last = prev,
        }
    }
}

/// A table whose slots are allocated: a freed one if there is any, else the first that was never used.
pub(crate) struct Pool<'m, T> {
    table: Table<'m, T>,
    free: Id<T>,
    touched: u32,
}

impl<'m, T: Linked + FromZeros> Pool<'m, T> {
    pub(crate) fn new(memory: &mut Memory<'m>, capacity: u32) -> Result<Self, Error> {
        Ok(Self { table: Table::new(memory, capacity)?, free: Id::NONE, touched: 0 })
    }

    #[inline(always)]
    pub(crate) fn allocate(&mut self) -> Option<Id<T>> {
        if let Some(id) = self.free.get() {
            self.free = self.table[id].links().next;
            return Some(id);
        }
        let id = self.table.check(self.touched + 1)?;
        self.touched += 1;
        Some(id)
    }

    /// Whether [`Self::allocate`] will reuse a slot, which is its shortest way.
    #[inline(always)]
    pub(crate) fn has_freed(&self) -> bool {
        self.free != Id::NONE
    }

    #[inline(always)]
    pub(crate) fn free(&mut self, id: Id<T>) {
        self.table[id].links().next = core::mem::replace(&mut self.free, id);
    }

    /// With every slot free, starts again from the front, so that the next burst is contiguous.
    #[inline]
    pub(crate) fn rewind(&mut self) {
        (self.free, self.touched) = (Id::NONE, 0);
    }

    /// Every slot that may be allocated.
    pub(crate) fn touched(&self) -> impl Iterator<Item = Id<T>> + use<T> {
        (1..self.touched + 1).map(|index| Id(index, PhantomData))
    }
}

impl<'m, T> Deref for Pool<'m, T> {
    type Target = Table<'m, T>;

    #[inline(always)]
    fn deref(&self) -> &Self::Target {
        &self.table
    }
}

impl<T> DerefMut for Pool<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.table
    }
}
