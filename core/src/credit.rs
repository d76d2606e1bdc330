//! Flow control: a sender sends only what the receiver has promised to find room for.
//!
//! There are two currencies. Each numbered frame costs one *message*, and its payload costs *blocks*.
//! Both are granted as cumulative limits, so a grant can be repeated or overtaken. Since all that is on
//! its way has room, a receiver can always drain its links.
//!
//! A sender short of blocks waits for the next grant, unless the last said that memory is tight: then it
//! announces its messages and keeps their payload. A sender out of messages waits.

use zerocopy::FromZeros;

use crate::sequence::Seq;

const FIRST_MESSAGE_WINDOW: u32 = 1024;
const MAX_MESSAGE_WINDOW: u32 = 16384;

/// Block windows, in messages of the eager limit.
const FIRST_BLOCK_WINDOW: u32 = 4;
const MAX_BLOCK_WINDOW: u32 = 64;

/// An amount of both currencies.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromZeros)]
pub(crate) struct Room {
    pub(crate) messages: u32,
    pub(crate) blocks: u32,
}

/// How much a sender may have used, and how much it has. Each side keeps its own copy.
#[derive(Clone, Copy, FromZeros)]
#[repr(C)]
pub(crate) struct Account {
    /// The number of the next frame to be sent, or to be taken in order.
    pub(crate) next: Seq,
    pub(crate) limit: Seq,
    pub(crate) blocks_spent: u32,
    pub(crate) block_limit: u32,
    /// No more blocks are coming soon.
    pub(crate) tight: bool,
    /// No more messages are coming soon.
    pub(crate) exhausted: bool,
}

impl Account {
    /// An account with no credit, whose counts start at `first`.
    pub(crate) fn new(first: u32) -> Self {
        let next = Seq::new(first);
        Self { next, limit: next, blocks_spent: first, block_limit: first, tight: false, exhausted: false }
    }

    #[inline(always)]
    pub(crate) fn has_message(&self) -> bool {
        self.next != self.limit
    }

    #[inline(always)]
    pub(crate) fn blocks(&self) -> u32 {
        self.block_limit.wrapping_sub(self.blocks_spent)
    }

    #[inline(always)]
    pub(crate) fn affords(&self, blocks: usize) -> bool {
        self.has_message() && blocks <= self.blocks() as usize
    }

    #[inline(always)]
    pub(crate) fn spend(&mut self, blocks: usize) {
        self.next = self.next.plus(1);
        self.spend_blocks(blocks);
    }

    #[inline(always)]
    pub(crate) fn spend_blocks(&mut self, blocks: usize) {
        self.blocks_spent = self.blocks_spent.wrapping_add(blocks as u32);
    }

    fn left(&self) -> Room {
        Room { messages: self.limit.since(self.next), blocks: self.blocks() }
    }
}

/// The receiver's side of one connection.
#[derive(Clone, Copy, FromZeros)]
#[repr(C)]
pub(crate) struct Grant {
    /// The frame with this number must take the slow path. It never lies beyond the limit.
    pub(crate) gate: Seq,
    /// A review is due when fewer blocks than this are left.
    pub(crate) low_blocks: u32,
    pub(crate) account: Account,
    /// A review is due when this frame arrives.
    pub(crate) review_at: Seq,
    /// What was left at the last review, which the budget counts as taken.
    promised: Room,
    /// What the last review aimed for. It doubles while the connection is in use.
    window: Room,
}

impl Grant {
    pub(crate) fn new(first: u32) -> Self {
        let account = Account::new(first);
        Self { gate: account.next, review_at: account.next, account, ..Self::new_zeroed() }
    }

    pub(crate) fn is_low(&self) -> bool {
        !self.review_at.has_reached(self.account.next) || self.account.blocks() < self.low_blocks
    }
}

/// The limits that shape one review.
pub(crate) struct Circumstances {
    /// Room in the stores right now.
    pub(crate) free: Room,
    /// Messages from this connection that are stored.
    pub(crate) held: u32,
    /// The most frames that may be on their way.
    pub(crate) max_messages: u32,
}

/// What all connections of an endpoint have been promised.
pub(crate) struct Budget {
    promised: Room,
    connections: u32,
    /// Messages that each peer may have stored or on their way, whatever the others do.
    floor: u32,
    /// The floors of all peer slots together.
    reserve: u32,
    eager_blocks: u32,
}

impl Budget {
    /// `messages` must be at least `peers`.
    pub(crate) fn new(messages: u32, peers: u32, eager_blocks: u32) -> Self {
        let floor = (messages / peers / 4).clamp(1, 16);
        Self { promised: Room::default(), connections: 0, floor, reserve: floor * peers, eager_blocks }
    }

    pub(crate) fn open(&mut self) {
        self.connections += 1;
    }

    /// Takes back what an ended connection had been promised.
    pub(crate) fn close(&mut self, grant: &mut Grant) {
        self.connections -= 1;
        self.forget(grant);
        grant.gate = grant.account.next;
    }

    fn forget(&mut self, grant: &mut Grant) {
        let promised = core::mem::take(&mut grant.promised);
        self.promised.messages -= promised.messages;
        self.promised.blocks -= promised.blocks;
    }

    /// Tops up a connection's credit from its share of the free room. Returns whether to tell the peer.
    pub(crate) fn review(&mut self, grant: &mut Grant, now: &Circumstances) -> bool {
        self.forget(grant);
        let (before, left) = (grant.account, grant.account.left());
        let share = |free: u32, taken: u32| free.saturating_sub(taken).div_ceil(2 * self.connections);
        let window = Room {
            messages: (grant.window.messages * 2).clamp(FIRST_MESSAGE_WINDOW, MAX_MESSAGE_WINDOW),
            blocks: (grant.window.blocks * 2)
                .clamp(FIRST_BLOCK_WINDOW * self.eager_blocks, MAX_BLOCK_WINDOW * self.eager_blocks),
        };
        let messages = share(now.free.messages, self.promised.messages + self.reserve)
            .min(window.messages)
            .max(self.floor.saturating_sub(now.held))
            .min(now.max_messages)
            .max(left.messages);
        let blocks = share(now.free.blocks, self.promised.blocks).min(window.blocks).max(left.blocks);

        let account = &mut grant.account;
        account.limit = account.next.plus(messages);
        account.block_limit = account.blocks_spent.wrapping_add(blocks);
        // Otherwise a sender that cannot afford a message has spent enough to bring on the next review.
        account.tight = blocks / 2 < self.eager_blocks;
        account.exhausted = messages == 0;
        grant.review_at = account.next.plus(messages / 2);
        grant.low_blocks = blocks / 2;
        (grant.window, grant.promised) = (window, Room { messages, blocks });
        self.promised.messages += messages;
        self.promised.blocks += blocks;
        grant.promised != left || (account.tight, account.exhausted) != (before.tight, before.exhausted)
    }
}
