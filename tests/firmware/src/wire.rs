//! A link with one path whose two ends are both this endpoint's, so that it can reach its own listener.

use core::hint::black_box;

use doorbell_core::link::{Call, Flow, Link, MIN_FRAME, Owner, Path, PathInfo, Post, Sink};
use doorbell_core::{Address, Contact, Error};

struct End<'m> {
    /// Room for one frame on its way to this end.
    inbox: &'m mut [u8],
    len: usize,
    owner: Owner,
    is_open: bool,
}

pub(crate) struct Wire<'m>([End<'m>; 2]);

impl<'m> Wire<'m> {
    pub(crate) fn new(inboxes: [&'m mut [u8]; 2]) -> Self {
        Self(inboxes.map(|inbox| End { inbox, len: 0, owner: Owner::NOBODY, is_open: false }))
    }

    fn end(&mut self, path: u32) -> &mut End<'m> {
        &mut self.0[path as usize & 1]
    }
}

// SAFETY: `send` lends a part of an inbox, and there is no shortcut.
unsafe impl Link for Wire<'_> {
    fn describe(&self, _: &mut Contact) {}

    fn dial(&mut self, _: &Address, owner: Owner, _: Call) -> Result<Path, Error> {
        if self.0.iter().any(|end| end.is_open) {
            return Err(Error::Busy);
        }
        for (end, owner) in self.0.iter_mut().zip([owner, Owner::NOBODY]) {
            (end.owner, end.len, end.is_open) = (owner, 0, true);
        }
        Ok(Path(0))
    }

    fn bind(&mut self, path: Path, owner: Owner) {
        self.end(path.0).owner = owner;
    }

    fn close(&mut self, path: Path) {
        self.end(path.0).is_open = false;
    }

    /// Hidden from the compiler, which would otherwise leave out the code for other kinds of path.
    fn info(&self, _: Path) -> PathInfo {
        black_box(PathInfo::plain(c"wire", MIN_FRAME))
    }

    fn send(&mut self, path: Path, len: usize, _: Post, fill: impl FnOnce(*mut u8)) -> bool {
        let other = self.end(path.0 ^ 1);
        let has_room = (other.len == 0 || !other.is_open) && len <= other.inbox.len();
        if has_room {
            fill(other.inbox.as_mut_ptr());
            other.len = len;
        }
        has_room
    }

    fn poll(&mut self, sink: &mut impl Sink) -> bool {
        let mut worked = false;
        for path in [Path(0), Path(1)] {
            let (other_is_open, end) = (self.end(path.0 ^ 1).is_open, self.end(path.0));
            let flow = match (end.is_open, core::mem::take(&mut end.len)) {
                (true, 0) if !other_is_open => sink.down(end.owner, path, Error::PeerLost),
                (true, len @ 1..) => {
                    sink.frames(end.owner, path, end.inbox.get(..len).map(Into::into).into_iter())
                }
                _ => continue,
            };
            worked = true;
            if flow == Flow::Pause {
                break;
            }
        }
        worked
    }
}
