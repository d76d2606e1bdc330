//! The link from an endpoint to itself.

use super::{Call, Link, MIN_FRAME, Owner, Path, PathInfo, Post, Sink};
use crate::{Address, Contact, Error};

const LENGTH: usize = size_of::<u32>();

/// Carries an endpoint's frames back to it, so that it needs no special case to talk to itself.
#[derive(Debug)]
pub struct Loopback<'m> {
    /// Frames, each behind its length. The buffer starts over whenever it has been read to the end.
    buffer: &'m mut [u8],
    read: usize,
    written: usize,
    owner: Owner,
}

impl<'m> Loopback<'m> {
    /// The least that the buffer must hold.
    pub const MIN_BUFFER: usize = MIN_FRAME + LENGTH;

    /// A link whose frames are up to a quarter of the buffer, or [`MIN_FRAME`].
    ///
    /// # Errors
    /// [`Error::MemoryTooSmall`] for a buffer below [`Self::MIN_BUFFER`].
    pub fn new(buffer: &'m mut [u8]) -> Result<Self, Error> {
        if buffer.len() < Self::MIN_BUFFER {
            return Err(Error::MemoryTooSmall);
        }
        Ok(Self { buffer, read: 0, written: 0, owner: Owner::NOBODY })
    }

    #[inline(never)]
    fn drain(&mut self, sink: &mut impl Sink) {
        let frames = core::iter::from_fn(|| {
            let (len, rest) = self.buffer.get(self.read..self.written)?.split_first_chunk()?;
            let frame = rest.get(..u32::from_ne_bytes(*len) as usize)?;
            self.read += LENGTH + frame.len();
            Some(frame.into())
        });
        _ = sink.frames(self.owner, Path(0), frames);
        if self.read == self.written {
            (self.read, self.written) = (0, 0);
        }
    }
}

// SAFETY: `send` lends a part of the buffer, and there is no shortcut.
unsafe impl Link for Loopback<'_> {
    fn describe(&self, _: &mut Contact) {}

    fn dial(&mut self, _: &Address, _: Owner, _: Call) -> Result<Path, Error> {
        Err(Error::Unreachable)
    }

    fn dial_self(&mut self, owner: Owner) -> Result<Path, Error> {
        self.owner = owner;
        Ok(Path(0))
    }

    fn bind(&mut self, _: Path, _: Owner) {}

    fn close(&mut self, _: Path) {
        (self.read, self.written) = (0, 0);
    }

    fn info(&self, _: Path) -> PathInfo {
        PathInfo::plain(c"self", (self.buffer.len() / 4).clamp(MIN_FRAME, 1 << 20))
    }

    #[inline(always)]
    fn send(&mut self, _: Path, len: usize, post: Post, fill: impl FnOnce(*mut u8)) -> bool {
        // It stays out of the shortest path, which is for the links to other endpoints.
        if matches!(post, Post::Quick | Post::Held) {
            return false;
        }
        let end = self.written + LENGTH + len;
        let room = self.buffer.get_mut(self.written..end).and_then(<[u8]>::split_first_chunk_mut);
        let Some((length, bytes)) = room else { return false };
        *length = (len as u32).to_ne_bytes();
        fill(bytes.as_mut_ptr());
        self.written = end;
        true
    }

    #[inline(always)]
    fn is_quiet(&self) -> bool {
        self.written == 0
    }

    #[inline(always)]
    fn poll(&mut self, sink: &mut impl Sink) -> bool {
        let any = self.written != 0;
        if any {
            self.drain(sink);
        }
        any
    }
}
