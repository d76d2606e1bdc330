//! Storage for the payload of messages that came before their receive.
//!
//! A payload is a chain of equal blocks, so the store cannot fragment, and credit counted in blocks is a
//! promise that can be kept. Neighbouring blocks are copied as one run.

use zerocopy::FromZeros;

use crate::table::{Id, Table};
use crate::{Error, Memory};

/// The bytes in a block.
pub(crate) const BLOCK: usize = 128;

/// A payload of up to this many bytes is kept with its envelope and needs no block.
pub(crate) const INLINE: usize = 16;

/// The blocks that a payload needs.
#[inline(always)]
pub(crate) const fn blocks_for(len: usize) -> usize {
    if len <= INLINE { 0 } else { (len - 1) / BLOCK + 1 }
}

#[derive(FromZeros)]
pub(crate) struct Block([u8; BLOCK]);

/// The blocks of one payload.
#[derive(Clone, Copy, FromZeros)]
pub(crate) struct Chain {
    first: Id<Block>,
    last: Id<Block>,
    blocks: u32,
}

impl Chain {
    pub(crate) fn start(self) -> Cursor {
        Cursor { block: self.first, within: 0 }
    }
}

/// A position in a chain.
#[derive(Clone, Copy, FromZeros)]
pub(crate) struct Cursor {
    block: Id<Block>,
    within: u32,
}

impl Cursor {
    pub(crate) const NOWHERE: Self = Self { block: Id::NONE, within: 0 };
}

pub(crate) struct Blocks<'m> {
    bytes: Table<'m, Block>,
    next: Table<'m, Id<Block>, Block>,
    free: Id<Block>,
    /// Blocks beyond this have not been used since the store was last empty.
    touched: u32,
    used: u32,
}

impl<'m> Blocks<'m> {
    /// What one block takes of the lent memory.
    pub(crate) const FOOTPRINT: usize = BLOCK + size_of::<Id<Block>>();

    pub(crate) const fn size(capacity: u32) -> usize {
        Table::<Block>::size(capacity).saturating_add(Table::<Id<Block>>::size(capacity))
    }

    pub(crate) fn new(memory: &mut Memory<'m>, capacity: u32) -> Result<Self, Error> {
        let (bytes, next) = (Table::new(memory, capacity)?, Table::new(memory, capacity)?);
        Ok(Self { bytes, next, free: Id::NONE, touched: 0, used: 0 })
    }

    pub(crate) fn available(&self) -> u32 {
        self.bytes.capacity() - self.used
    }

    /// A chain of `blocks` blocks, which must be at least one.
    pub(crate) fn allocate(&mut self, blocks: usize) -> Option<Chain> {
        let blocks = u32::try_from(blocks).ok().filter(|&blocks| blocks <= self.available())?;
        self.used += blocks;
        // The sentinel's link collects the first block.
        let mut last = Id::NONE;
        for _ in 0..blocks {
            let block = match self.free.get() {
                Some(block) => core::mem::replace(&mut self.free, self.next[block]),
                None => self.bytes.check(self.touched + 1).inspect(|_| self.touched += 1)?,
            };
            self.next[last] = block;
            last = block;
        }
        self.next[last] = Id::NONE;
        Some(Chain { first: self.next[Id::NONE], last, blocks })
    }

    pub(crate) fn free(&mut self, chain: Chain) {
        self.next[chain.last] = core::mem::replace(&mut self.free, chain.first);
        self.used -= chain.blocks;
        if self.used == 0 {
            (self.free, self.touched) = (Id::NONE, 0);
        }
    }

    /// The next contiguous run of at most `len` bytes, all of which the chain must still have.
    pub(crate) fn run(&mut self, cursor: &mut Cursor, len: usize) -> (*mut u8, usize) {
        let start = self.bytes.slots_from(cursor.block).cast::<u8>().wrapping_add(cursor.within as usize);
        let mut run = 0;
        loop {
            let step = (BLOCK - cursor.within as usize).min(len - run);
            run += step;
            cursor.within += step as u32;
            if (cursor.within as usize) < BLOCK {
                return (start, run);
            }
            let (block, next) = (cursor.block, self.next[cursor.block]);
            *cursor = Cursor { block: next, within: 0 };
            if next.index() != block.index() + 1 {
                return (start, run);
            }
        }
    }
}
