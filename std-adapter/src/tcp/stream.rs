//! One socket with its buffers, and how frames are written to it.
//!
//! Each side first sends a [`Preface`]. Then come records, each behind a 32-bit head:
//!
//! | Head | What follows |
//! |---|---|
//! | 0 | nothing: the path is closed on purpose |
//! | the length | a frame |
//! | [`LENT`], the payload's length from bit 8, and the header's length | a header and a payload |

use std::io;
use std::ptr::slice_from_raw_parts;
use std::time::Duration;

use doorbell_core::link::Owner;
use doorbell_sys::tcp::Socket;
use doorbell_sys::{Mapping, Poller};
use zerocopy::little_endian::{U16, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::calls::Dial;
use super::input::Input;
use crate::ErrorKind;
use crate::pace::Pace;

pub(super) const MAX_FRAME: usize = 64 << 10;

/// The size of each direction's buffer. Only what traffic has touched is memory.
pub(super) const BUFFER: usize = 128 << 10;

pub(super) const HEAD: usize = size_of::<u32>();
pub(super) const LENT: u32 = 1 << 31;

const NO_LOAN: *const [u8] = slice_from_raw_parts(std::ptr::null(), 0);

/// The first bytes in each direction, the same in every version.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Preface {
    pub(super) magic: [u8; 5],
    pub(super) version: u8,
    /// The sender's `peer_timeout` in seconds. The other side shows signs of life often enough for it.
    pub(super) patience: U16,
    /// The endpoint that listens, or that the dialler hopes does.
    pub(super) listener: U64,
}

impl Preface {
    pub(super) const MAGIC: [u8; 5] = *b"dbtcp";

    pub(super) fn new(listener: u64, patience: Duration) -> Self {
        let (patience, listener) = ((patience.as_secs() as u16).into(), listener.into());
        Self { magic: Self::MAGIC, version: doorbell_core::WIRE_VERSION, patience, listener }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Life {
    /// The peer's preface has not come.
    Greeting,
    Up,
    /// The engine has been told that it is down.
    Reported,
    /// The engine has closed it.
    Lingering,
}

#[derive(Debug)]
pub(super) struct Stream {
    pub(super) socket: Socket,
    pub(super) owner: Owner,
    pub(super) life: Life,
    /// Why nothing more can be written. What has arrived is still read.
    pub(super) failure: Option<ErrorKind>,
    pub(super) is_ready: bool,
    /// The socket is full, and the poller will tell when it is not.
    pub(super) is_blocked: bool,
    pub(super) is_established: bool,
    pub(super) was_accepted: bool,
    pub(super) may_carry_data: bool,
    pub(super) pace: Pace,
    /// The input buffer, and then the output buffer.
    memory: Mapping,
    pub(super) input: Input,
    /// The output that is in the socket, and all of it. A borrowed payload follows it.
    written: usize,
    filled: usize,
    loan: *const [u8],
    /// Until the right endpoint has answered: where else to try.
    pub(super) dial: Option<Dial>,
    pub(super) patience: Duration,
    /// The kernel's count of segments received, and since when it has stood there.
    pub(super) silence: (Option<u32>, Duration),
    /// More than the first page of a buffer has been used, and whether that was since the last review.
    pub(super) is_swollen: bool,
    pub(super) was_busy: bool,
}

// SAFETY: the loan is of a buffer that was lent to the endpoint, whichever thread that moves to.
unsafe impl Send for Stream {}

impl Stream {
    pub(super) fn new(socket: Socket, preface: Preface, now: Duration) -> io::Result<Self> {
        let mut stream = Self {
            socket,
            owner: Owner::NOBODY,
            life: Life::Greeting,
            failure: None,
            is_ready: false,
            is_blocked: false,
            is_established: false,
            was_accepted: false,
            may_carry_data: false,
            pace: Pace::default(),
            memory: Mapping::private(2 * BUFFER)?,
            input: Input::default(),
            written: 0,
            filled: 0,
            loan: NO_LOAN,
            dial: None,
            patience: Duration::from_secs(preface.patience.get().into()),
            silence: (None, now),
            is_swollen: false,
            was_busy: false,
        };
        stream.keep_alive(stream.patience)?;
        stream.put(preface.as_bytes());
        Ok(stream)
    }

    /// Probes often enough for the less patient side. The kernel gives up no sooner than we would.
    pub(super) fn keep_alive(&self, theirs: Duration) -> io::Result<()> {
        let seconds = (self.patience.min(theirs).as_secs() / 4).max(1);
        self.socket
            .keep_alive(Duration::from_secs(seconds), (self.patience.as_secs() / seconds).min(127) as u32)
    }

    /// Starts over on another socket, with all that was written to this one.
    pub(super) fn restart(&mut self, socket: Socket, poller: &Poller, path: u32) -> io::Result<()> {
        self.leave_poller(poller);
        (self.socket, self.written, self.input) = (socket, 0, Input::default());
        (self.failure, self.is_blocked) = (None, false);
        self.keep_alive(self.patience)?;
        self.join_poller(poller, path)
    }

    pub(super) fn join_poller(&self, poller: &Poller, path: u32) -> io::Result<()> {
        poller.add(&self.socket, path.into())
    }

    /// Has the poller report room for as long as the socket is full. Returns false if the stream has failed.
    pub(super) fn watch_room(&mut self, poller: &Poller, path: u32) -> bool {
        poller.watch_room(&self.socket, path.into(), self.is_blocked).is_ok() || self.fail(ErrorKind::System)
    }

    pub(super) fn leave_poller(&self, poller: &Poller) {
        poller.remove(&self.socket);
    }

    #[inline(always)]
    pub(super) fn input_buffer(&self) -> *mut u8 {
        self.memory.start().as_ptr()
    }

    #[inline(always)]
    fn output_at(&self, offset: usize) -> *mut u8 {
        self.input_buffer().wrapping_add(BUFFER + offset)
    }

    #[inline(always)]
    pub(super) fn has_output(&self) -> bool {
        self.written != self.filled || !self.loan.is_empty()
    }

    pub(super) fn has_connected(&self) -> bool {
        self.written != 0 || self.life != Life::Greeting
    }

    /// A full socket takes no more, so that its batch can end. But a request may wait for its connection.
    #[inline(always)]
    pub(super) fn takes_frames(&self) -> bool {
        self.failure.is_none() && (!self.is_blocked || self.life == Life::Greeting)
    }

    /// Room for the goodbye is kept back.
    #[inline(always)]
    pub(super) fn has_room(&self, len: usize) -> bool {
        len <= MAX_FRAME && self.filled + 2 * HEAD + len <= BUFFER
    }

    fn put(&mut self, bytes: &[u8]) {
        assert!(self.filled + bytes.len() <= BUFFER);
        // SAFETY: just checked.
        unsafe { self.output_at(self.filled).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        self.filled += bytes.len();
    }

    /// Where a frame of `len` bytes goes, if there is room.
    #[inline(always)]
    pub(super) fn append(&mut self, len: usize) -> Option<*mut u8> {
        let record = self.has_room(len).then(|| self.output_at(self.filled))?;
        // SAFETY: just checked.
        unsafe { record.cast::<u32>().write_unaligned((len as u32).to_le()) };
        self.filled += HEAD + len;
        Some(record.wrapping_add(HEAD))
    }

    /// # Safety
    /// The payload is readable until it has been written, or the stream has failed or said goodbye.
    pub(super) unsafe fn borrow(&mut self, header: &[u8], payload: *const [u8]) {
        assert!(header.len() < 1 << 8 && payload.len() < 1 << 23 && self.loan.is_empty());
        self.put(&(LENT | (payload.len() << 8 | header.len()) as u32).to_le_bytes());
        self.put(header);
        self.loan = payload;
    }

    /// Writes as much as the socket takes. Returns false if it has failed.
    pub(super) fn write(&mut self, polls: u32) -> bool {
        let buffered = slice_from_raw_parts(self.output_at(self.written), self.filled - self.written);
        // SAFETY: the first lies in the buffer, and the second is as `borrow` was promised.
        let sent = match self.pace.time(polls, || unsafe { self.socket.send(buffered, self.loan) }) {
            Ok(sent) => sent,
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => 0,
            Err(cause) => return self.fail(cause_of(&cause)),
        };
        let repaid = sent.saturating_sub(buffered.len());
        self.loan =
            slice_from_raw_parts(self.loan.cast::<u8>().wrapping_add(repaid), self.loan.len() - repaid);
        self.written += sent - repaid;
        self.note_use(self.filled);
        let is_blocked = self.has_output();
        if !is_blocked && self.dial.is_none() {
            (self.written, self.filled) = (0, 0);
        }
        if !is_blocked && self.life == Life::Lingering {
            self.socket.finish_sending();
        }
        self.is_blocked = is_blocked;
        true
    }

    /// Gives up writing. Returns false, for [`Self::write`].
    pub(super) fn fail(&mut self, cause: ErrorKind) -> bool {
        self.failure.get_or_insert(cause);
        self.loan = NO_LOAN;
        if self.dial.is_none() {
            (self.written, self.filled) = (0, 0);
        }
        false
    }

    /// Ends the output. A frame whose payload was borrowed is cut short, which its peer sees as a loss.
    /// Returns whether the rest may still arrive.
    pub(super) fn say_goodbye(&mut self) -> bool {
        if std::mem::replace(&mut self.loan, NO_LOAN).is_empty() && self.failure.is_none() {
            self.put(&[0; HEAD]);
        }
        (self.life, self.dial) = (Life::Lingering, None);
        if !self.has_output() {
            self.socket.finish_sending();
        }
        self.failure.is_none()
    }

    /// Whether the peer's kernel has all but the goodbye and the end of the stream, which counts as a byte.
    pub(super) fn is_acknowledged(&self) -> bool {
        !self.has_output() && !self.socket.unacknowledged().is_ok_and(|bytes| bytes > HEAD + 1)
    }

    #[inline(always)]
    pub(super) fn note_use(&mut self, bytes: usize) {
        if bytes > 4096 {
            (self.is_swollen, self.was_busy) = (true, true);
        }
    }

    /// Gives the buffers' memory back if they have been large, and have not been since the last call.
    pub(super) fn trim(&mut self) {
        if !std::mem::take(&mut self.was_busy)
            && self.is_swollen
            && self.filled == 0
            && self.input.is_empty()
            && let Ok(fresh) = Mapping::private(2 * BUFFER)
        {
            (self.memory, self.is_swollen) = (fresh, false);
        }
    }
}

pub(super) fn cause_of(error: &io::Error) -> ErrorKind {
    use io::ErrorKind::{HostUnreachable, NetworkUnreachable, TimedOut};
    match error.kind() {
        TimedOut | HostUnreachable | NetworkUnreachable => ErrorKind::TimedOut,
        _ => ErrorKind::PeerLost,
    }
}
