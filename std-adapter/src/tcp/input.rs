//! Reading a stream, and cutting what has come into frames.

use std::io;
use std::ptr::{null_mut, slice_from_raw_parts_mut};
use std::time::Duration;

use doorbell_core::link::{Flow, Frame, MIN_FRAME, Part, Path, Sink};
use zerocopy::FromBytes;

use super::stream::{BUFFER, HEAD, LENT, Life, MAX_FRAME, Preface, Stream, cause_of};
use crate::ErrorKind;

/// How far a read goes where a lent payload may come next, which is better read into its place. It is also
/// all that a stranger gets.
const SHORT_READ: usize = 512;

/// Reads in one turn.
const READS: usize = 4;

const MAX_HEADER: usize = 64;

/// What a stream did with its turn.
pub(super) enum Turn {
    Idle,
    Delivered(Flow),
    Ended(ErrorKind),
}

/// A lent frame that is on its way in.
#[derive(Debug)]
struct Loan {
    header: [u8; MAX_HEADER],
    header_len: usize,
    done: usize,
    left: usize,
}

impl Loan {
    fn part(&self) -> Part<'_> {
        Part { header: self.header[..self.header_len].into(), done: self.done, left: self.left }
    }
}

#[derive(Debug, Default)]
pub(super) struct Input {
    /// The bytes of the buffer that have been delivered, and that have been read.
    taken: usize,
    filled: usize,
    loan: Option<Loan>,
    follows_loan: bool,
    /// The sink paused, and whole frames may be left.
    is_paused: bool,
}

impl Input {
    pub(super) fn is_empty(&self) -> bool {
        self.filled == 0
    }
}

impl Stream {
    /// Whether it needs another turn that the poller would not ask for.
    pub(super) fn has_input(&self) -> bool {
        self.input.is_paused || self.failure.is_some()
    }

    /// Delivers what is left from the last turn, or else reads.
    #[inline(always)]
    pub(super) fn take_turn(&mut self, path: Path, sink: &mut impl Sink, id: u64) -> Turn {
        if self.life == Life::Reported {
            return Turn::Idle;
        }
        let mut turn = Turn::Idle;
        for _ in 0..READS {
            let (flow, may_have_more) = match self.input.is_paused {
                true => (Flow::Continue, false),
                false => match self.read(path, sink) {
                    Ok(Some(outcome)) => outcome,
                    Ok(None) => return self.failure.map_or(turn, Turn::Ended),
                    Err(cause) => return Turn::Ended(cause),
                },
            };
            let flow = if flow == Flow::Pause { Ok(flow) } else { self.deliver(path, sink, id) };
            let flow = match flow {
                Ok(flow) => flow,
                Err(cause) => return Turn::Ended(cause),
            };
            self.input.is_paused = flow == Flow::Pause && self.input.taken != self.input.filled;
            if self.input.taken == self.input.filled {
                (self.input.taken, self.input.filled) = (0, 0);
            }
            turn = Turn::Delivered(flow);
            if flow == Flow::Pause || !may_have_more {
                break;
            }
        }
        turn
    }

    /// One system call. If anything came: what the sink said of the part that went straight to its place,
    /// and whether the socket may have more.
    #[inline(always)]
    fn read(&mut self, path: Path, sink: &mut impl Sink) -> Result<Option<(Flow, bool)>, ErrorKind> {
        let (buffer, input) = (self.input_buffer(), &mut self.input);
        if input.taken != 0 {
            // SAFETY: both ranges lie in the buffer.
            unsafe { buffer.copy_from(buffer.add(input.taken), input.filled - input.taken) };
            (input.taken, input.filled) = (0, input.filled - input.taken);
        }
        let loan = input.loan.as_ref().filter(|_| input.filled == 0 && self.life == Life::Up);
        let place = loan.and_then(|loan| {
            Some(slice_from_raw_parts_mut(sink.place(self.owner, &loan.part())?, loan.left))
        });
        let is_short = place.is_some()
            || !self.is_established
            || input.follows_loan && input.loan.is_none() && input.filled == 0;
        let room = (BUFFER - input.filled).min(if is_short { SHORT_READ } else { BUFFER });
        let place = place.unwrap_or(slice_from_raw_parts_mut(null_mut(), 0));
        // SAFETY: the sink vouches for the place, and the rest lies in the buffer.
        let len = match unsafe {
            self.socket.receive(place, slice_from_raw_parts_mut(buffer.add(input.filled), room))
        } {
            Ok(0) => return Err(self.failure.unwrap_or(ErrorKind::PeerLost)),
            Ok(len) => len,
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => return Ok(None),
            Err(cause) => return Err(cause_of(&cause)),
        };
        let placed = len.min(place.len());
        input.filled += len - placed;
        self.note_use(self.input.filled);
        let flow = if placed == 0 {
            Flow::Continue
        } else {
            // SAFETY: the kernel has just written these bytes.
            self.deliver_part(path, sink, unsafe { Frame::from_raw(place.cast(), placed) }, placed)
        };
        Ok(Some((flow, len == place.len() + room)))
    }

    fn deliver_part(&mut self, path: Path, sink: &mut impl Sink, bytes: Frame<'_>, len: usize) -> Flow {
        let Some(loan) = &mut self.input.loan else { return Flow::Continue };
        let flow = sink.part(self.owner, path, &loan.part(), bytes);
        (loan.done, loan.left) = (loan.done + len, loan.left - len);
        self.input.loan.take_if(|loan| loan.left == 0);
        flow
    }

    /// Delivers the buffer as far as it is whole.
    #[inline(always)]
    fn deliver(&mut self, path: Path, sink: &mut impl Sink, id: u64) -> Result<Flow, ErrorKind> {
        loop {
            // SAFETY: these bytes of the buffer have been read, and nothing writes them before the next read.
            let mut rest = &unsafe { std::slice::from_raw_parts(self.input_buffer(), self.input.filled) }
                [self.input.taken..];
            let mut flow = Flow::Continue;
            match (self.life, &self.input.loan) {
                _ if rest.is_empty() => return Ok(flow),
                (Life::Up, None) => {
                    let before = rest.len();
                    flow = sink.frames(self.owner, path, std::iter::from_fn(|| next_frame(&mut rest)));
                    self.input.follows_loan &= rest.len() == before;
                    if flow == Flow::Continue && !self.start_special(&mut rest)? {
                        self.input.taken = self.input.filled - rest.len();
                        return Ok(flow);
                    }
                }
                (Life::Up, Some(loan)) => {
                    let bytes = rest.split_off(..loan.left.min(rest.len())).unwrap_or_default();
                    flow = self.deliver_part(path, sink, bytes.into(), bytes.len());
                }
                (Life::Greeting, _) => match Preface::read_from_prefix(rest) {
                    Ok((preface, after)) => rest = self.greet(&preface, id).map(|()| after)?,
                    Err(_) => return Ok(flow),
                },
                _ => rest = &[],
            }
            self.input.taken = self.input.filled - rest.len();
            if flow == Flow::Pause {
                return Ok(flow);
            }
        }
    }

    /// Deals with a record that is not a whole frame. Returns false if more must be read first.
    fn start_special(&mut self, rest: &mut &[u8]) -> Result<bool, ErrorKind> {
        let Some((head, after)) = rest.split_first_chunk() else { return Ok(false) };
        let head = u32::from_le_bytes(*head);
        let (header_len, left) = (usize::from(head as u8), ((head & !LENT) >> 8) as usize);
        if head == 0 {
            return Err(ErrorKind::Disconnected);
        } else if head as usize <= if self.is_established { MAX_FRAME } else { MIN_FRAME } {
            return Ok(false);
        } else if head & LENT == 0 || header_len > MAX_HEADER || left == 0 || !self.is_established {
            return Err(ErrorKind::Protocol);
        }
        let Some((header, after)) = after.split_at_checked(header_len) else { return Ok(false) };
        let loan = self.input.loan.insert(Loan { header: [0; MAX_HEADER], header_len, done: 0, left });
        loan.header[..header_len].copy_from_slice(header);
        (*rest, self.input.follows_loan) = (after, true);
        Ok(true)
    }

    /// Checks that the two ends are those that were meant.
    #[cold]
    fn greet(&mut self, theirs: &Preface, id: u64) -> Result<(), ErrorKind> {
        let listener = self.dial.as_ref().map_or(id, |dial| dial.listener);
        if theirs.magic != Preface::MAGIC || theirs.listener.get() != listener {
            return Err(ErrorKind::Unreachable);
        }
        if theirs.version != doorbell_core::WIRE_VERSION {
            return Err(ErrorKind::WrongVersion);
        }
        (self.life, self.dial) = (Life::Up, None);
        self.keep_alive(Duration::from_secs(theirs.patience.get().into())).map_err(|_| ErrorKind::System)
    }
}

#[inline(always)]
fn next_frame<'a>(rest: &mut &'a [u8]) -> Option<Frame<'a>> {
    let (head, after) = rest.split_first_chunk::<HEAD>()?;
    let (frame, after) = after.split_at_checked(u32::from_le_bytes(*head) as usize)?;
    (!frame.is_empty()).then(|| {
        *rest = after;
        frame.into()
    })
}
