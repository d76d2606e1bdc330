//! Two links as one, with static dispatch.

use super::{Call, Custody, Direction, Exposure, Flow, Frame, Joined, Link, Offer, Owner, Part, Path};
use super::{PathInfo, Post, Side, Sink, Transfer, TransferId, Window};
use crate::ticket::Ticket;
use crate::{Access, Address, Contact, Error};

/// Two links in one endpoint. Nest it for more.
///
/// A peer is dialled on the first link that leads to it, and both may add paths to the connection.
#[derive(Debug)]
pub struct Both<A, B> {
    /// The preferred link.
    pub first: A,
    /// The other.
    pub second: B,
    /// The second link ended the last poll, so this one leaves it out.
    first_is_owed: bool,
}

impl<A, B> Both<A, B> {
    /// Joins two links.
    pub const fn new(first: A, second: B) -> Self {
        Self { first, second, first_is_owed: false }
    }
}

impl<A: Link, B: Link> Both<A, B> {
    /// Returns whether the poll goes on, if there were any events. It is kept out of the first link's loop.
    #[inline(never)]
    fn poll_second(&mut self, sink: &mut impl Sink) -> Option<Flow> {
        let mut second = Labelling::<_, 1> { sink, flow: Flow::Continue };
        // A link that was left out may have more, so such a poll never reports that all is quiet.
        let worked = self.first_is_owed || self.second.poll(&mut second);
        self.first_is_owed = second.flow == Flow::Pause && !self.first.is_quiet();
        worked.then_some(second.flow)
    }
}

/// A path's lowest bit says whose it is.
#[inline(always)]
fn label(path: Path, side: u32) -> Path {
    Path(path.0 << 1 | side)
}

fn either(first: Result<Path, Error>, second: impl FnOnce() -> Result<Path, Error>) -> Result<Path, Error> {
    match first {
        Err(Error::Unreachable) => second().map(|path| label(path, 1)),
        result => result.map(|path| label(path, 0)),
    }
}

/// Calls a method on the link that a path belongs to.
macro_rules! route {
    ($both:ident.$method:ident($path:ident $(, $argument:expr)*)) => {
        if $path.0 & 1 == 0 {
            $both.first.$method(Path($path.0 >> 1) $(, $argument)*)
        } else {
            $both.second.$method(Path($path.0 >> 1) $(, $argument)*)
        }
    };
}

/// Labels the paths in one link's events, and remembers whether the engine paused.
struct Labelling<'a, S, const SIDE: u32> {
    sink: &'a mut S,
    flow: Flow,
}

impl<S: Sink, const SIDE: u32> Sink for Labelling<'_, S, SIDE> {
    #[inline(always)]
    fn frames<'a>(&mut self, owner: Owner, path: Path, frames: impl Iterator<Item = Frame<'a>>) -> Flow {
        self.flow = self.sink.frames(owner, label(path, SIDE), frames);
        self.flow
    }

    fn place(&mut self, owner: Owner, part: &Part<'_>) -> Option<*mut u8> {
        self.sink.place(owner, part)
    }

    fn part(&mut self, owner: Owner, path: Path, part: &Part<'_>, bytes: Frame<'_>) -> Flow {
        self.flow = self.sink.part(owner, label(path, SIDE), part, bytes);
        self.flow
    }

    fn down(&mut self, owner: Owner, path: Path, cause: Error) -> Flow {
        self.flow = self.sink.down(owner, label(path, SIDE), cause);
        self.flow
    }

    fn transferred(&mut self, id: TransferId, result: Result<(), Error>) {
        self.sink.transferred(id, result);
    }
}

// SAFETY: every call goes to the link that the path came from.
unsafe impl<A: Link, B: Link> Link for Both<A, B> {
    fn describe(&self, contact: &mut Contact) {
        self.first.describe(contact);
        self.second.describe(contact);
    }

    fn dial(&mut self, address: &Address, owner: Owner, call: Call) -> Result<Path, Error> {
        either(self.first.dial(address, owner, call), || self.second.dial(address, owner, call))
    }

    fn dial_self(&mut self, owner: Owner) -> Result<Path, Error> {
        either(self.first.dial_self(owner), || self.second.dial_self(owner))
    }

    fn bind(&mut self, path: Path, owner: Owner) {
        route!(self.bind(path, owner));
    }

    fn offer(
        &mut self,
        first: &PathInfo,
        owner: Owner,
        side: Side<'_>,
        opened: &mut dyn FnMut(Path) -> bool,
    ) {
        self.first.offer(first, owner, side, &mut |path| opened(label(path, 0)));
        self.second.offer(first, owner, side, &mut |path| opened(label(path, 1)));
    }

    fn advertise(&self, path: Path, offer: &mut Offer) {
        route!(self.advertise(path, offer));
    }

    fn join(&mut self, path: Path, theirs: &Offer) -> Joined {
        route!(self.join(path, theirs))
    }

    fn establish(&mut self, path: Path) {
        route!(self.establish(path));
    }

    fn close(&mut self, path: Path) {
        route!(self.close(path));
    }

    fn shut(&mut self, path: Path) {
        route!(self.shut(path));
    }

    fn info(&self, path: Path) -> PathInfo {
        route!(self.info(path))
    }

    fn bulk_frame(&self, path: Path) -> usize {
        route!(self.bulk_frame(path))
    }

    #[inline(always)]
    fn send(&mut self, path: Path, len: usize, post: Post, fill: impl FnOnce(*mut u8)) -> bool {
        route!(self.send(path, len, post, fill))
    }

    unsafe fn lend(&mut self, path: Path, header: &[u8], payload: *const [u8]) -> bool {
        // SAFETY: the caller's promise is passed on.
        unsafe { route!(self.lend(path, header, payload)) }
    }

    #[inline(always)]
    fn is_busy(&self, path: Path) -> bool {
        route!(self.is_busy(path))
    }

    #[inline(always)]
    fn ring(&mut self, path: Path) -> bool {
        route!(self.ring(path))
    }

    fn unread(&self, path: Path) -> Option<u32> {
        route!(self.unread(path))
    }

    #[inline(always)]
    fn is_quiet(&self) -> bool {
        self.first.is_quiet() && self.second.is_quiet()
    }

    #[inline(always)]
    fn poll(&mut self, sink: &mut impl Sink) -> bool {
        match if self.second.is_quiet() { None } else { self.poll_second(sink) } {
            Some(Flow::Pause) => true,
            worked => {
                self.first.poll(&mut Labelling::<_, 0> { sink, flow: Flow::Continue }) | worked.is_some()
            }
        }
    }

    fn expose(&mut self, path: Path, start: *mut u8, len: usize, why: Exposure) -> Option<Window> {
        route!(self.expose(path, start, len, why))
    }

    fn withdraw(&mut self, path: Path, window: Window) {
        route!(self.withdraw(path, window));
    }

    #[inline(always)]
    fn view(&mut self, path: Path, window: Window, len: usize, access: Access) -> Option<*mut u8> {
        route!(self.view(path, window, len, access))
    }

    fn ticket(&self, path: Path, direction: Direction, index: u8) -> Option<&Ticket> {
        route!(self.ticket(path, direction, index))
    }

    unsafe fn transfer(&mut self, path: Path, transfer: Transfer) -> Result<Custody, Error> {
        // SAFETY: the caller's promise is passed on.
        unsafe { route!(self.transfer(path, transfer)) }
    }
}
