//! A hash index over a table, whose chains keep the order of insertion.

#![allow(unsafe_code)]

use zerocopy::FromZeros;

use crate::table::{Id, Table};
use crate::{Error, Memory};

/// Buckets for each entry, while the lent memory lasts. Sparse buckets keep the branches predictable.
const SPARSENESS: u32 = 4;

/// Fibonacci hashing: the top bits, which choose the bucket, depend on every bit of the input.
#[inline(always)]
pub(crate) fn hash(value: u64) -> u32 {
    (value.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 32) as u32
}

/// A place in a circular chain. `prev` is `NONE` outside the index.
#[derive(FromZeros)]
struct Node<K> {
    prev: Id<K>,
    next: Id<K>,
    hash: u32,
}

/// The buckets in use double as entries arrive, so that a small index stays in a few cache lines.
///
/// Its user counts the entries, and calls [`Self::reserve`] as they become more.
pub(crate) struct Chains<'m, K> {
    buckets: &'m mut [Id<K>],
    nodes: Table<'m, Node<K>, K>,
    /// A hash shifted right by this is its bucket, which is always within `buckets`.
    shift: u32,
    /// More entries than this call for more buckets.
    comfortable: u32,
}

impl<'m, K> Chains<'m, K> {
    const fn bucket_count(capacity: u32) -> usize {
        (capacity as usize | 2).next_power_of_two()
    }

    pub(crate) const fn size(capacity: u32) -> usize {
        Memory::size_of::<Id<K>>(Self::bucket_count(capacity))
            .saturating_add(Table::<Node<K>, K>::size(capacity))
    }

    pub(crate) fn new(memory: &mut Memory<'m>, capacity: u32) -> Result<Self, Error> {
        let buckets = memory.take(Self::bucket_count(capacity))?;
        Ok(Self { buckets, nodes: Table::new(memory, capacity)?, shift: 31, comfortable: 0 })
    }

    /// The same index by value, for a loop that does not [`Self::reserve`]. See [`Table::reborrow`].
    #[inline(always)]
    pub(crate) fn reborrow(&mut self) -> Chains<'_, K> {
        Chains {
            buckets: self.buckets,
            nodes: self.nodes.reborrow(),
            shift: self.shift,
            comfortable: u32::MAX,
        }
    }

    #[inline(always)]
    fn bucket(&mut self, hash: u32) -> &mut Id<K> {
        // SAFETY: there are at least two buckets, and `grow` lowers the shift only while they suffice.
        unsafe { self.buckets.get_unchecked_mut((hash >> self.shift) as usize) }
    }

    #[inline(always)]
    pub(crate) fn contains(&self, id: Id<K>) -> bool {
        self.nodes[id].prev != Id::NONE
    }

    /// The earliest inserted entry that may have this hash and that `wanted` accepts.
    #[inline(always)]
    pub(crate) fn find(&mut self, hash: u32, mut wanted: impl FnMut(Id<K>) -> bool) -> Option<Id<K>> {
        let first = self.bucket(hash).get()?;
        let mut id = first;
        while !wanted(id) {
            id = self.nodes[id].next;
            if id == first {
                return None;
            }
        }
        Some(id)
    }

    #[inline(always)]
    pub(crate) fn insert(&mut self, id: Id<K>, hash: u32) {
        let Some(first) = self.bucket(hash).get() else {
            *self.bucket(hash) = id;
            self.nodes[id] = Node { prev: id, next: id, hash };
            return;
        };
        let last = core::mem::replace(&mut self.nodes[first].prev, id);
        self.nodes[last].next = id;
        self.nodes[id] = Node { prev: last, next: first, hash };
    }

    #[inline(always)]
    pub(crate) fn remove(&mut self, id: Id<K>) {
        let Node { prev, next, hash } = self.nodes[id];
        self.nodes[id].prev = Id::NONE;
        if next == id {
            *self.bucket(hash) = Id::NONE;
            return;
        }
        self.nodes[prev].next = next;
        self.nodes[next].prev = prev;
        if *self.bucket(hash) == id {
            *self.bucket(hash) = next;
        }
    }

    /// Makes sure that there are enough buckets for this many entries.
    #[inline(always)]
    pub(crate) fn reserve(&mut self, entries: u32) {
        while entries > self.comfortable {
            self.grow();
        }
    }

    /// Bucket `i` splits into `2i` and `2i + 1`. Going downwards, both have been emptied by then.
    #[cold]
    fn grow(&mut self) {
        let in_use = (u32::MAX >> self.shift) as usize + 1;
        if in_use >= self.buckets.len() {
            self.comfortable = u32::MAX;
            return;
        }
        (self.shift, self.comfortable) = (self.shift - 1, 2 * in_use as u32 / SPARSENESS);
        for bucket in (0..in_use).rev() {
            let Some(first) = core::mem::take(&mut self.buckets[bucket]).get() else { continue };
            let mut id = first;
            loop {
                let Node { next, hash, .. } = self.nodes[id];
                self.insert(id, hash);
                id = next;
                if id == first {
                    break;
                }
            }
        }
    }
}
