//! The state of a connection. It does no I/O and has no clock: events go in and steps come out.
//!
//! ```text
//!   active              passive          closing                  closed upon
//!     | ------ REQ ------> |                | ------ DREQ ------> |   once all that was
//!     | <----- REP ------- |                | <----- DREP ------- |   sent has arrived
//!     | ------ RTU ------> |
//! ```
//!
//! Any of these frames may be lost or doubled. `connection/transitions.txt` lists every transition.

use zerocopy::{FromZeros, TryFromBytes};

use crate::queue_pair::{self, Refused};

/// A connection's state.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromZeros)]
#[repr(u8)]
pub enum State {
    /// The peer is known, and has not been used.
    Idle = 0,
    /// Waiting for REP.
    ReqSent,
    /// Waiting for the listener's owner to accept or reject.
    ReqReceived,
    /// Waiting for RTU.
    RepSent,
    /// Carrying data.
    Established,
    /// Finishing its operations before it sends DREQ.
    Draining,
    /// Waiting for DREP.
    DreqSent,
    /// Waiting for data that the peer's DREQ overtook.
    DreqReceived,
    /// Waiting for data that the peer's DREP overtook.
    DrepReceived,
    /// Over, but ready to repeat DREP for a while.
    DrepSent,
    /// Over, but ready to repeat REJ for a while.
    RejSent,
    /// Over.
    Closed,
}

/// The kinds of connection frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes)]
#[repr(u8)]
pub enum Message {
    /// Asks for a connection.
    Req = 1,
    /// Grants it.
    Rep,
    /// Confirms it.
    Rtu,
    /// Refuses it.
    Rej,
    /// Asks to end it.
    Dreq,
    /// Ends it.
    Drep,
}

impl Message {
    pub(crate) fn from_code(code: u8) -> Option<Self> {
        Self::try_read_from_bytes(&[code]).ok()
    }
}

/// What moves a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// The owner wants the peer.
    Connect,
    /// The owner wants its own endpoint.
    ConnectToSelf,
    /// A new REQ from a holder of our secret. It outranks one of ours that it crossed, or its own forerunner.
    Invited,
    /// A new REQ for a listener.
    Asked,
    /// The owner accepts.
    Accept,
    /// The owner rejects.
    Reject,
    /// The owner ends the connection.
    Disconnect,
    /// A frame of this connection has arrived. A REQ is then a duplicate.
    Received(Message),
    /// No operation is left.
    Drained,
    /// All that the peer's DREQ or DREP counted has arrived. Or the endpoint is closing, and the link has
    /// shown that the peer took all that matters.
    Settled,
    /// The timer has run out.
    Timeout,
    /// The path broke during set-up, and the peer can be dialled again.
    Interrupted,
    /// The peer is gone or faulty.
    Lost,
}

/// What an event leads to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Step {
    /// The new state.
    pub next: State,
    /// What to tell the peer.
    pub send: Option<Message>,
    /// What happens to the queue pair, in order.
    pub queue_pair: &'static [queue_pair::Event],
}

impl State {
    /// The step that `event` causes.
    ///
    /// # Errors
    /// If the event means nothing here, as with a stale frame.
    pub const fn on(self, event: Event) -> Result<Step, Refused<Self, Event>> {
        use queue_pair::Event::{Drain, Fail, Init, Receive, Reset, Send};
        use {Event::*, Message::*, State::*};

        let (next, send, queue_pair): (_, _, &[_]) = match (self, event) {
            (Idle, Connect) => (ReqSent, Some(Req), &[Init]),
            (Idle, ConnectToSelf) => (Established, None, &[Init, Receive, Send]),
            (Idle | ReqSent | RepSent | Closed, Invited) => (RepSent, Some(Rep), &[Reset, Init, Receive]),
            (Idle, Asked) => (ReqReceived, None, &[Init]),

            (ReqSent, Timeout) => (ReqSent, Some(Req), &[]),
            (ReqSent | RepSent, Interrupted) => (ReqSent, None, &[Reset, Init]),
            (ReqSent, Received(Rep)) => (Established, Some(Rtu), &[Receive, Send]),
            (ReqSent, Received(Rej)) => (Closed, None, &[Fail]),
            (ReqReceived, Accept) => (RepSent, Some(Rep), &[Receive]),
            (ReqReceived, Reject | Disconnect) => (RejSent, Some(Rej), &[Fail]),
            (RepSent, Timeout | Received(Req)) => (RepSent, Some(Rep), &[]),
            (RepSent, Received(Rtu)) => (Established, None, &[Send]),
            (RepSent, Received(Dreq)) => (DreqReceived, None, &[Send, Drain]),

            (Idle, Disconnect) => (Closed, None, &[Init, Fail]),
            (ReqSent | RepSent, Disconnect) => (Closed, None, &[Fail]),
            (Established, Disconnect) => (Draining, None, &[Drain]),
            (Draining, Drained) | (DreqSent, Timeout) => (DreqSent, Some(Dreq), &[]),
            (Established | Draining | DreqSent, Received(Dreq)) => (DreqReceived, None, &[Drain]),
            (DreqSent, Received(Drep)) => (DrepReceived, None, &[]),
            (DreqReceived, Settled) => (DrepSent, Some(Drep), &[Fail]),
            (DreqSent | DrepReceived, Settled) => (Closed, None, &[Fail]),

            (DrepSent, Received(Dreq)) => (DrepSent, Some(Drep), &[]),
            (RejSent, Received(Req)) => (RejSent, Some(Rej), &[]),
            (DrepSent | RejSent, Timeout | Lost) => (Closed, None, &[]),
            (Idle | Closed, Lost) => return Err(Refused { state: self, event }),
            (_, Lost) => (Closed, None, &[Fail]),
            _ => return Err(Refused { state: self, event }),
        };
        Ok(Step { next, send, queue_pair })
    }

    /// Whether the connection is still being set up.
    pub const fn is_connecting(self) -> bool {
        matches!(self, Self::ReqSent | Self::ReqReceived | Self::RepSent)
    }

    /// Whether operations may send frames. DREQ and DREP count those, so none may follow them.
    pub const fn transmits(self) -> bool {
        matches!(self, Self::Established | Self::Draining)
    }

    /// Whether the two sides have begun to say goodbye.
    pub const fn is_parting(self) -> bool {
        matches!(self, Self::DreqSent | Self::DreqReceived | Self::DrepReceived)
    }

    /// Whether it waits for an answer that a timer must back up.
    pub const fn has_timer(self) -> bool {
        matches!(self, Self::ReqSent | Self::RepSent | Self::DreqSent | Self::DrepSent | Self::RejSent)
    }
}

#[cfg(test)]
mod tests;
