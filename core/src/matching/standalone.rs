//! The two queues without an endpoint around them, for tests and benchmarks.

use zerocopy::FromZeros;

use super::{Key, Match, Posted, Receive, Stored, Unexpected};
use crate::table::{Id, Linked, Links, Pool, Table};
use crate::{Error, Memory, Peer};

#[derive(FromZeros)]
struct Entry {
    pattern: Match,
    links: Links<Entry>,
    name: u32,
    posted: bool,
}

impl Linked for Entry {
    fn links(&mut self) -> &mut Links<Self> {
        &mut self.links
    }
}

impl Receive for Entry {
    fn pattern(&self) -> &Match {
        &self.pattern
    }
}

impl Stored for Entry {
    fn key(&self) -> Key {
        self.pattern.key()
    }
}

/// Matches named receives with named messages.
pub struct Matcher<'m> {
    entries: Pool<'m, Entry>,
    posted: Posted<'m, Entry>,
    unexpected: Unexpected<'m, Entry>,
}

impl<'m> Matcher<'m> {
    /// The memory needed for `capacity` waiting receives and messages together.
    pub const fn size(capacity: u32) -> usize {
        Table::<Entry>::size(capacity) + Posted::<Entry>::size(capacity) + Unexpected::<Entry>::size(capacity)
    }

    /// An empty matcher.
    ///
    /// # Errors
    /// [`Error::MemoryTooSmall`].
    pub fn new(mut memory: Memory<'m>, capacity: u32) -> Result<Self, Error> {
        Ok(Self {
            entries: Pool::new(&mut memory, capacity)?,
            posted: Posted::new(&mut memory, capacity)?,
            unexpected: Unexpected::new(&mut memory, capacity)?,
        })
    }

    /// Posts a receive. Returns the name of the message that it takes, if one is waiting.
    ///
    /// # Errors
    /// [`Error::TooManyRequests`].
    #[inline]
    pub fn post(&mut self, name: u32, pattern: Match) -> Result<Option<u32>, Error> {
        if let Some(message) = self.unexpected.find(&mut self.entries, &pattern, |_| true) {
            self.unexpected.remove(&mut self.entries, message);
            return Ok(Some(self.release(message)));
        }
        let id = self.allocate(name, pattern, true)?;
        self.posted.push(&mut self.entries, id);
        Ok(None)
    }

    /// Delivers a message. Returns the name of the receive that takes it, if one is waiting.
    ///
    /// # Errors
    /// [`Error::TooManyRequests`].
    #[inline]
    pub fn arrive(&mut self, name: u32, source: Peer, tag: u64) -> Result<Option<u32>, Error> {
        let key = Key { tag, source: source.bits() };
        if let Some(receive) = self.posted.find(&mut self.entries, key) {
            self.posted.remove(&mut self.entries, receive);
            return Ok(Some(self.release(receive)));
        }
        let id = self.allocate(name, Match::exactly(key), false)?;
        self.unexpected.push(&mut self.entries, id);
        Ok(None)
    }

    /// Cancels a waiting receive, which it looks for by name. Returns whether there was one.
    pub fn cancel(&mut self, name: u32) -> bool {
        let found =
            self.entries.touched().find(|&id| self.entries[id].posted && self.entries[id].name == name);
        if let Some(receive) = found {
            self.posted.remove(&mut self.entries, receive);
            self.release(receive);
        }
        found.is_some()
    }

    fn allocate(&mut self, name: u32, pattern: Match, posted: bool) -> Result<Id<Entry>, Error> {
        let id = self.entries.allocate().ok_or(Error::TooManyRequests)?;
        self.entries[id] = Entry { pattern, name, posted, links: Links::new_zeroed() };
        Ok(id)
    }

    fn release(&mut self, id: Id<Entry>) -> u32 {
        self.entries[id].posted = false;
        self.entries.free(id);
        self.entries[id].name
    }
}
