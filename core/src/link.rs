//! What the engine needs from a transport: a way to move frames, and optional shortcuts to a peer's memory.
//!
//! A link opens *paths*. The first to a peer comes from [`Link::dial`], or appears when a peer's frame
//! arrives on it; it sets the connection up, and its [`Usage`] says whether it then carries data. More data
//! paths come from [`Link::offer`] and [`Link::join`].

#![allow(unsafe_code)]

mod both;
mod frame;
mod loopback;
mod offer;

pub use both::Both;
pub use frame::{Frame, Part};
pub use loopback::Loopback;
pub use offer::{Joined, Offer, Side};
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::ticket::Ticket;
use crate::{Access, Address, Contact, Error};

/// Every path carries frames of this many bytes.
pub const MIN_FRAME: usize = 320;

/// The most data paths that one connection uses.
pub const MAX_PATHS: usize = 4;

/// A link's name for one path. A link may reuse it once the path is closed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromZeros)]
pub struct Path(pub u32);

/// The engine's name for the connection that a path serves. The link hands it back with each event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Owner(pub(crate) u32);

impl Owner {
    /// The owner of a path that a peer has opened, until the engine binds it.
    pub const NOBODY: Self = Self(0);
}

/// What a path guarantees about its frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Delivery {
    /// They may be lost, doubled or reordered. Only connection frames travel so.
    Lossy,
    /// Each arrives once, in any order.
    Reliable,
    /// Each arrives once, in order.
    Ordered,
}

/// What becomes of a connection's first path once the connection is made.
///
/// One that carries no data stays open as a witness, whose end shows that the peer has died, unless it is
/// [transient](PathInfo::is_transient).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Usage {
    /// It carries data.
    Data,
    /// It carries data only if no other path does.
    LastResort,
    /// It carries none. A lossy path is always so.
    Setup,
}

/// Why a peer is dialled, which rules some ways out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Call {
    /// For the connection that its address stands for.
    First,
    /// For a listener, whose owner may take any time to answer.
    ToListener,
    /// An earlier path has gone down. This one must be able to tell a busy peer from an absent one.
    Again,
}

/// A path's shortcut to the peer's memory. The engine uses frames wherever it is absent or refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromZeros)]
#[repr(u8)]
pub enum Shortcut {
    /// There is none.
    None = 0,
    /// [`Link::view`] maps it. The path must be ordered, and its connection's quickest.
    Mapped,
    /// [`Link::transfer`] has a device read and write it.
    Device,
}

/// The fixed properties of a path.
#[derive(Clone, Copy, Debug)]
pub struct PathInfo {
    /// The link's name, for people.
    pub link: &'static core::ffi::CStr,
    /// What it guarantees.
    pub delivery: Delivery,
    /// The longest frame that it always accepts, at least [`MIN_FRAME`].
    pub max_frame: usize,
    /// Shorter messages keep to quicker paths, where the connection has any.
    pub min_message: usize,
    /// Its way to the peer's memory.
    pub shortcut: Shortcut,
    /// The length from which a message is better off with the shortcut than with frames.
    pub shortcut_from: usize,
    /// For a first path: whether it carries data.
    pub usage: Usage,
    /// For a first path that a peer opened: it is not worth keeping as a witness.
    pub is_transient: bool,
    /// A batched frame is on its way only once [`Link::ring`] has said so.
    pub is_buffered: bool,
    /// The length from which a payload is better off with [`Link::lend`]. The path must be buffered.
    pub lend_from: usize,
}

impl PathInfo {
    /// An ordered data path with no further ability.
    pub const fn plain(link: &'static core::ffi::CStr, max_frame: usize) -> Self {
        Self {
            link,
            delivery: Delivery::Ordered,
            max_frame,
            min_message: 0,
            shortcut: Shortcut::None,
            shortcut_from: usize::MAX,
            usage: Usage::Data,
            is_transient: false,
            is_buffered: false,
            lend_from: usize::MAX,
        }
    }
}

/// Memory opened to a peer, in terms that only the link understands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Window {
    /// A segment or a remote key. Zero means that there is no window.
    pub name: U64,
    /// An offset or an address. The engine adds to it to reach further in.
    pub start: U64,
}

impl Window {
    pub(crate) const NONE: Self = Self { name: U64::ZERO, start: U64::ZERO };

    #[inline(always)]
    pub(crate) fn get(self) -> Option<Self> {
        (self.name != U64::ZERO).then_some(self)
    }

    #[inline(always)]
    pub(crate) fn plus(self, offset: u64) -> Self {
        Self { start: self.start.get().wrapping_add(offset).into(), ..self }
    }
}

/// Why memory is opened to a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exposure {
    /// For one message, until [`Link::withdraw`].
    Message(Access),
    /// For as long as the region with this key stays registered. A link that cannot close the window then
    /// must refuse.
    Region(Access, u64),
}

/// Whether the device may wait for more frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Post {
    /// The frame goes now, unless finding room would take any work. The engine follows a refusal with
    /// another attempt, so that its shortest path has no call in it.
    Quick,
    /// The frame goes now. A buffered path refuses unless it is sure of that.
    Now,
    /// As [`Self::Batched`], but only if the path [is busy](Link::is_busy) and finding room takes no work.
    Held,
    /// [`Link::ring`] follows: before the engine returns to its caller or, if the path
    /// [is busy](Link::is_busy), in its next progress call.
    Batched,
}

/// Whether a poll goes on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Flow {
    /// Deliver more.
    Continue,
    /// Deliver nothing more in this poll. The next one should start with another path.
    Pause,
}

/// Which side of a message a [`Ticket`] is asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// This side receives.
    Inbound,
    /// This side sends.
    Outbound,
}

/// The engine's name for a device transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TransferId(pub(crate) u64);

/// A copy between local memory and a peer's window, for a device to make.
#[derive(Clone, Copy, Debug)]
pub struct Transfer {
    /// Handed back on completion.
    pub id: TransferId,
    /// `READ` fills the local memory from the window, and `WRITE` does the reverse.
    pub access: Access,
    /// The peer's side.
    pub window: Window,
    /// This side. It is the device's until the transfer completes.
    pub local: *mut u8,
    /// The length.
    pub len: usize,
}

/// Who has a transfer's local memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Custody {
    /// The device, until the transfer is reported.
    Device,
    /// Its owner: the link has taken a copy of what it is to write.
    Owner,
}

/// Where a poll delivers. The engine is the only implementation that matters.
pub trait Sink {
    /// Frames have arrived. Each is the link's again when the next is asked for or this returns. Unless it
    /// pauses, the sink takes all.
    fn frames<'a>(&mut self, owner: Owner, path: Path, frames: impl Iterator<Item = Frame<'a>>) -> Flow;

    /// Where the rest of a lent frame's payload belongs, if the link may write it there. The place is good
    /// until [`Self::part`], which the link calls next.
    fn place(&mut self, owner: Owner, part: &Part<'_>) -> Option<*mut u8>;

    /// The next bytes of a lent frame's payload have arrived, in their place or anywhere else.
    fn part(&mut self, owner: Owner, path: Path, part: &Part<'_>, bytes: Frame<'_>) -> Flow;

    /// The path is dead, every frame that came on it has been delivered, and its peer has stopped using
    /// our memory. It is reported once, and stays valid until the engine closes it.
    ///
    /// | Cause | The link knows that |
    /// |---|---|
    /// | [`Error::Disconnected`] | the peer has closed the path |
    /// | [`Error::PeerLost`] | the peer was there, and has closed it or gone |
    /// | [`Error::TimedOut`] | this way has fallen silent, and another may do |
    /// | any other | dialling again is of no use |
    fn down(&mut self, owner: Owner, path: Path, cause: Error) -> Flow;

    /// A transfer has ended. What it wrote is visible to the CPU on the side that it was written to.
    fn transferred(&mut self, id: TransferId, result: Result<(), Error>);
}

/// A transport. It moves frames and knows nothing of what is in them.
///
/// # Safety
/// [`Self::send`] and [`Self::view`] give out only memory that is valid as they describe. A transfer's
/// local memory is not touched once it is reported, nor a lent payload once its path is rung or closed, nor
/// either once the link is dropped.
pub unsafe trait Link {
    /// Writes how peers first reach this link.
    fn describe(&self, contact: &mut Contact);

    /// Opens the first path to an address, without waiting for the peer.
    ///
    /// # Errors
    /// [`Error::Unreachable`] if this link does not lead there, [`Error::Busy`] to be asked again later.
    fn dial(&mut self, address: &Address, owner: Owner, call: Call) -> Result<Path, Error>;

    /// Opens an ordered path whose frames come back on the same path.
    ///
    /// # Errors
    /// [`Error::Unreachable`] if this link has none. [`Loopback`] adds one to any link.
    fn dial_self(&mut self, _owner: Owner) -> Result<Path, Error> {
        Err(Error::Unreachable)
    }

    /// Gives an owner to a path that the peer opened.
    fn bind(&mut self, path: Path, owner: Owner);

    /// Opens this side of further data paths. Each is shown to `opened`, which returns false if the
    /// connection has no room for it: the link then closes it. `first` describes the path that the
    /// connection already has, which may be another link's.
    fn offer(
        &mut self,
        _first: &PathInfo,
        _owner: Owner,
        _side: Side<'_>,
        _opened: &mut dyn FnMut(Path) -> bool,
    ) {
    }

    /// Describes an offered path to the peer. Every connection frame lists those that are still open.
    fn advertise(&self, _path: Path, _offer: &mut Offer) {}

    /// Connects an offered path to its other end, or says how that is going. It is asked again with each
    /// later offer, until the connection is made.
    fn join(&mut self, _path: Path, _theirs: &Offer) -> Joined {
        Joined::No
    }

    /// The peer has proved itself, and the path will carry its data. Only now may it reach our memory.
    fn establish(&mut self, _path: Path) {}

    /// Ends a path. Frames already sent still arrive, and the peer then sees it go down.
    fn close(&mut self, path: Path);

    /// Sends no more on a path, but keeps it until it is reported down: the peer has a view of our memory,
    /// or frames from it may be waiting.
    fn shut(&mut self, _path: Path) {}

    /// A path's fixed properties.
    fn info(&self, path: Path) -> PathInfo;

    /// The best length for the next frames of a long message, at least [`PathInfo::max_frame`].
    fn bulk_frame(&self, path: Path) -> usize {
        self.info(path).max_frame
    }

    /// Reserves `len` bytes, has `fill` write them in place, and commits them.
    ///
    /// Returns false, without calling `fill`, if there is no room: poll, then try again. A frame that was
    /// committed, and rung for if it was batched, arrives with no further call.
    fn send(&mut self, path: Path, len: usize, post: Post, fill: impl FnOnce(*mut u8)) -> bool;

    /// Batches a frame whose payload stays where it is, and reaches the peer's [`Sink::part`]. Returns false
    /// if there is no room.
    ///
    /// # Safety
    /// The payload is readable until [`Self::ring`] has returned true or the path is closed.
    unsafe fn lend(&mut self, _path: Path, _header: &[u8], _payload: *const [u8]) -> bool {
        false
    }

    /// Whether a buffered path has sent so lately that a frame is better off waiting for company.
    fn is_busy(&self, _path: Path) -> bool {
        false
    }

    /// Rings the doorbell for batched frames. A buffered path returns false while some are not yet on
    /// their way: poll, then ring again.
    fn ring(&mut self, _path: Path) -> bool {
        true
    }

    /// How many of the frames sent on a path would be lost if it were closed now, if the link can tell.
    fn unread(&self, _path: Path) -> Option<u32> {
        None
    }

    /// Whether a poll would do nothing, if that takes only a glance.
    fn is_quiet(&self) -> bool {
        false
    }

    /// Delivers a bounded number of events. Returns whether there were any.
    fn poll(&mut self, sink: &mut impl Sink) -> bool;

    /// Opens local memory to the peer, if the path's shortcut can reach it.
    fn expose(&mut self, _path: Path, _start: *mut u8, _len: usize, _why: Exposure) -> Option<Window> {
        None
    }

    /// Closes a message's window on a [`Shortcut::Device`] path. Later transfers through it fail, unless
    /// the link keeps the memory registered: then they may not, until the path is shut.
    fn withdraw(&mut self, _path: Path, _window: Window) {}

    /// `len` bytes of a peer's window, valid until the link is next polled or the path is closed.
    ///
    /// Asked again after a read, it refuses if the peer may have taken the memory back meanwhile.
    fn view(&mut self, _path: Path, _window: Window, _len: usize, _access: Access) -> Option<*mut u8> {
        None
    }

    /// One of the [`crate::ticket::TICKETS`] words that a [`Shortcut::Mapped`] path shares in each direction.
    fn ticket(&self, _path: Path, _direction: Direction, _index: u8) -> Option<&Ticket> {
        None
    }

    /// Starts a transfer. It is reported exactly once, even if the path is closed first.
    ///
    /// # Safety
    /// The local memory is valid for the access until then.
    ///
    /// # Errors
    /// [`Error::Busy`] to be asked again after a poll. Any other error makes the engine use frames.
    unsafe fn transfer(&mut self, _path: Path, _transfer: Transfer) -> Result<Custody, Error> {
        Err(Error::Unreachable)
    }
}
