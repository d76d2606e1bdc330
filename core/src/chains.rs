//! A hash index over a table, whose chains keep the order of insertion.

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
pub(crate) struct Chains<'m, K> {
    buckets: &'m mut [Id<K>],
    nodes: Table<'m, Node<K>, K>,
    /// A hash shifted right by this is its bucket.
    shift: u32,
    len: u32,
}

impl<'m, K> Chains<'m, K> {
    const fn bucket_count(capacity: u32) -> usize {
        (capacity as usize | 2).next_power_of_two()
    }

    pub(crate) const fn size(capacity: u32) -> usize {
        Memory::size_of::<Id<K>>(Self::bucket_count(capacity)) + Table::<Node<K>, K>::size(capacity)
    }

    pub(crate) fn new(memory: &mut Memory<'m>, capacity: u32) -> Result<Self, Error> {
        let buckets = memory.take(Self::bucket_count(capacity))?;
        Ok(Self { buckets, nodes: Table::new(memory, capacity)?, shift: 31, len: 0 })
    }

    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        self.len == 0
    }

    #[inline(always)]
    pub(crate) fn contains(&self, id: Id<K>) -> bool {
        self.nodes[id].prev != Id::NONE
    }

    /// The earliest inserted entry with this hash that `wanted` accepts.
    #[inline(always)]
    pub(crate) fn find(&self, hash: u32, mut wanted: impl FnMut(Id<K>) -> bool) -> Option<Id<K>> {
        let first = self.buckets[(hash >> self.shift) as usize].get()?;
        let mut id = first;
        while !(self.nodes[id].hash == hash && wanted(id)) {
            id = self.nodes[id].next;
            if id == first {
                return None;
            }
        }
        Some(id)
    }

    #[inline(always)]
    pub(crate) fn insert(&mut self, id: Id<K>, hash: u32) {
        self.len += 1;
        let in_use = (u32::MAX >> self.shift) + 1;
        if self.len > in_use / SPARSENESS && (in_use as usize) < self.buckets.len() {
            self.grow(in_use as usize);
        }
        self.append(id, hash);
    }

    #[inline(always)]
    pub(crate) fn remove(&mut self, id: Id<K>) {
        self.len -= 1;
        let Node { prev, next, hash } = self.nodes[id];
        self.nodes[prev].next = next;
        self.nodes[next].prev = prev;
        self.nodes[id].prev = Id::NONE;
        let bucket = &mut self.buckets[(hash >> self.shift) as usize];
        if *bucket == id {
            *bucket = if next == id { Id::NONE } else { next };
        }
    }

    #[inline(always)]
    fn append(&mut self, id: Id<K>, hash: u32) {
        let bucket = &mut self.buckets[(hash >> self.shift) as usize];
        let Some(first) = bucket.get() else {
            *bucket = id;
            self.nodes[id] = Node { prev: id, next: id, hash };
            return;
        };
        let last = core::mem::replace(&mut self.nodes[first].prev, id);
        self.nodes[last].next = id;
        self.nodes[id] = Node { prev: last, next: first, hash };
    }

    /// Bucket `i` splits into `2i` and `2i + 1`. Going downwards, both have been emptied by then.
    #[cold]
    fn grow(&mut self, in_use: usize) {
        self.shift -= 1;
        for bucket in (0..in_use).rev() {
            let Some(first) = core::mem::take(&mut self.buckets[bucket]).get() else { continue };
            let mut id = first;
            loop {
                let Node { next, hash, .. } = self.nodes[id];
                self.append(id, hash);
                id = next;
                if id == first {
                    break;
                }
            }
        }
    }
}
